"""The CPU time and peak memory of `csslib check` on input past each limit: python tests/benchmarks/limits.py"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

COCO_START = (
    '{"images": [{"id": 0, "file_name": "a.png"}], "categories": [{"id": 1, "name": "cat"}], '
    '"annotations": [{"image_id": 0, "category_id": 1, "segmentation": [['
)
ALIASES = "a0: &a0 [x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
CASES = {  # file name; its text as a prefix, a repeated part, the repeat count and a suffix
    "empty class file": ("classes.txt", "", "", 0, ""),
    "JSON nested 1,000 deep": ("classes.json", "[" * 1000, "]", 1000, ""),
    "YAML nested 100,000 deep": ("data.yaml", "names: ", "[", 100_000, ""),
    "YAML aliases": ("data.yaml", ALIASES, "", 0, "names: {cat: *a12}"),
    "YAML of 300,000 values": ("data.yaml", "names: [", "a, ", 300_000, "]"),
    "5,000-digit id": ("classes.txt", "", "9", 5000, ",cat"),
    "49,000 lines of classes": ("classes.txt", "", "1,a\n", 49_000, ""),
    "100 MB class file": ("classes.txt", "", "a" * 999 + "\n", 100_000, ""),
    "COCO polygon of 1,000,000 points": ("a.json", COCO_START, "0.5,0.5,999.5,999.5,", 500_000, "0,0]]}]}"),
    "COCO polygon of 20,000,000 points": ("a.json", COCO_START, "0.5,0.5,9.5,9.5," * 100, 100_000, "0,0]]}]}"),
    "COCO polygon 90,000,000 pixels long": ("a.json", COCO_START, "0,0,999,999,", 45_000, "0,0]]}]}"),
    "YOLO polygon of 1,000,000 points": ("a.txt", "0", " 0.1 0.1 0.9 0.9", 500_000, ""),
}


def measure_rejection(directory: Path, name: str, prefix: str, part: str, count: int, suffix: str) -> dict:
    """Write the file `name` beside an image in `directory`, and check it in a new process. Linux only."""
    Image.new("L", (1000, 1000)).save(directory / "a.png")
    if not name.startswith("a."):
        Image.new("L", (1000, 1000), 1).save(directory / "a_mask.png")
    elif name == "a.txt":
        (directory / "classes.txt").write_text("cat")
    with (directory / name).open("w") as file:  # in parts, since a child inherits its parent's peak memory
        file.write(prefix)
        file.writelines(part for _ in range(count))
        file.write(suffix)
    child = subprocess.Popen([sys.executable, "-m", "csslib", "check", directory, "--json"], stderr=subprocess.PIPE)
    message = child.stderr.read().decode()
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) != 2:
        raise SystemExit(f"{name} was not rejected: {message}")
    return {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
        "error": " ".join(message.replace(str(directory), "").split())[-90:],
    }


if __name__ == "__main__":
    for case, arguments in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            print(json.dumps({"case": case} | measure_rejection(Path(temporary), *arguments)), flush=True)
