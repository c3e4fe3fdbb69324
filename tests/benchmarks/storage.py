"""Disk usage of a chain of extends of a default `ridge` model, each from one generated image.

    python tests/benchmarks/storage.py [--extends 20]

Hard-linked files count once, as in `du`. Weights are random, which does not change their size.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import csslib
from csslib.runtime.progress import log


def write_dataset(directory, class_name, image_count, rng):
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    (directory / "classes.txt").write_text(f"background\n{class_name}\n")
    mask = np.pad(np.ones((32, 32), np.uint8), 16)
    for index in range(image_count):
        image = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
        image[mask == 1] = rng.integers(256, size=3)
        Image.fromarray(image).save(directory / "images" / f"{index}.png")
        Image.fromarray(mask).save(directory / "masks" / f"{index}.png")
    return directory


def measure_megabytes(directory):
    stats = [path.stat() for path in directory.rglob("*") if path.is_file()]
    return sum({stat.st_ino: stat.st_size for stat in stats}.values()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extends", type=int, default=20)
    count = parser.parse_args().extends
    log.setLevel("ERROR")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        data = Path(name) / "data"
        runs = Path(name) / "runs"
        first_data = write_dataset(data / "0", "class 0", 5, rng)
        run = csslib.train(data=first_data, method="ridge", pretrained=False, out=runs / "0")
        print(f"First run: {measure_megabytes(runs):.0f} MB")
        start_time = time.process_time()
        for index in range(1, count + 1):
            run = csslib.extend(run, write_dataset(data / str(index), f"class {index}", 1, rng), runs / str(index))
        print(f"All {count + 1} runs: {measure_megabytes(runs):.0f} MB")
        print(f"Last run alone: {measure_megabytes(run.path):.0f} MB")
        print(f"Each run on its own, summed: {sum(map(measure_megabytes, runs.iterdir())):.0f} MB")
        print(f"CPU seconds an extend: {(time.process_time() - start_time) / count:.1f}")


if __name__ == "__main__":
    main()
