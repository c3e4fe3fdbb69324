"""How long `csslib check` takes on a COCO file, and in how much memory: python tests/benchmarks/polygons.py [COUNT]"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

SIZE, POLYGONS_PER_IMAGE, POINTS, CLASSES = (
    (640, 480),
    7,
    30,
    80,
)  # about as in COCO: polygons in an image, points in a polygon


def write_coco(polygons: int, directory: Path) -> None:
    rng, jpeg, image_count = np.random.default_rng(0), io.BytesIO(), -(-polygons // POLYGONS_PER_IMAGE)
    Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8)).resize(SIZE).save(jpeg, "JPEG")
    for i in range(image_count):
        (directory / f"{i}.jpg").write_bytes(jpeg.getvalue() + str(i).encode())
    images = [{"id": i, "file_name": f"{i}.jpg", "width": SIZE[0], "height": SIZE[1]} for i in range(image_count)]
    categories = [{"id": i + 1, "name": f"class {i}"} for i in range(CLASSES)]
    angles = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    with (directory / "labels.json").open("w") as file:  # a piece at a time, since a child inherits its parent's peak
        file.write(json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": [')
        for i in range(polygons):
            points = rng.uniform(100, 380, 2) + ring * rng.uniform(10, 100) * rng.uniform(0.8, 1, (POINTS, 1))
            annotation = {"id": i, "image_id": i // POLYGONS_PER_IMAGE, "category_id": i % CLASSES + 1, "iscrowd": 0}
            file.write("," * (i > 0) + json.dumps(annotation | {"segmentation": [points.round(2).ravel().tolist()]}))
        file.write("]}")


def measure_reading(polygons: int, directory: Path) -> dict:
    """Linux only."""
    write_coco(polygons, directory)
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "csslib", "check", directory, "--json"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("csslib check failed")
    return {
        "polygons": polygons,
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure_reading(int(sys.argv[1]) if sys.argv[1:] else 100_000, Path(scratch))))
