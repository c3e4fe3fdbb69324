"""Each method and tool once on the GPU, with its final score beside the CPU's.

    python tests/benchmarks/against_cpu.py --data $CSSLIB_DATA [--rows ...] [--devices ...] [--json FILE] [--tiny]

A method's score on the CPU is the leaderboard's. What `--json` already holds is not run again, so each device may be
on another machine. It fails if a row raises an error, or if its scores lie further apart than the `--tolerance`.
"""

import argparse
import json
import sys
import tempfile
import time
import traceback
from pathlib import Path

from filelock import FileLock

import csslib
from csslib.methods import METHODS
from csslib.methods.registry import find_method
from csslib.protocol import run_plan
from csslib.results import measured
from csslib.runtime.devices import choose_device

ROWS = {
    **{name: {"data": "underwater", "method": name} for name in METHODS},
    "extend": {"data": "underwater", "last_step": 0},
    "extend ridge": {"data": "underwater", "method": "ridge", "last_step": 0},
    "tiles": {"data": "aerial", "method": "ridge", "tile": 448},
}
TINY = {"backbone": "tiny", "preset": "demo", "size": 16, "crop": 16, "iterations": 2, "holdout": 0.1}


def compute_final_score(name, options, device, root):
    """The mIoU of all classes; after `extend`, of the new one. Runs under one `root` share step 0."""
    settings = ROWS[name] | {"device": device}
    if settings["data"] == "aerial":
        settings["data"] = options.data / "aerial"
    if name == "recall":
        settings["outside"] = options.data / "suim" / "train" / "images"
    if options.tiny:
        used = find_method(settings.get("method"))[1].get_used_settings()
        settings |= {setting: value for setting, value in TINY.items() if setting in used}
    run = run_plan(csslib.plan(**settings), root)
    if name.startswith("extend"):
        return csslib.extend(run, options.data / "exports" / "cvat-sheep", root / name, device=device).steps[-1]["new"]
    return run.steps[-1]["all"]


def complete_row(row, name, options, work):
    """Add the score of each device that the row lacks. Returns whether all agree."""
    if name in METHODS and not options.tiny:
        row["cpu"] = measured("leaderboard_underwater", seed=0, label=name)[0]["steps"][-1]["all"]
    for device in (device for device in options.devices if device not in row):
        started = time.monotonic()
        row[device] = round(compute_final_score(name, options, device, work / device), 2)
        row[f"{device}_seconds"] = round(time.monotonic() - started, 1)
    scores = [row[device] for device in ("cpu", *options.devices) if device in row]
    return max(scores) - min(scores) <= options.tolerance


def read_results(path):
    return json.loads(path.read_text()) if path and path.exists() else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds aerial, suim and exports/cvat-sheep")
    parser.add_argument("--devices", nargs="+", choices=["cuda", "mps", "cpu"], help="by default, the CPU and the GPU")
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--tolerance", type=float, default=3, help="in points of mIoU")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--tiny", action="store_true", help="only see that the rows run: the figures mean nothing")
    options, failed = parser.parse_args(), []
    if not options.devices and choose_device("auto") == "cpu" and not options.tiny:
        print("There is no GPU to compare with the CPU: unmeasured.")
        return 0
    options.devices = options.devices or ["cpu", choose_device("auto")]
    results = read_results(options.json)
    with tempfile.TemporaryDirectory() as work:
        for name in options.rows:
            try:
                agrees = complete_row(results.setdefault(name, {}), name, options, Path(work))
            except Exception:  # the other rows are still worth having
                traceback.print_exc()
                agrees = False
            failed += [] if agrees else [name]
            print(name, results[name], flush=True)
            if options.json:
                with FileLock(Path(tempfile.gettempdir()) / "csslib-against-cpu.lock"):  # other processes add rows
                    merged = read_results(options.json) | {name: results[name]}
                    options.json.write_text(json.dumps(merged, indent=1, sort_keys=True) + "\n")
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
