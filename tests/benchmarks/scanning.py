"""How long a large directory takes to open, and in how much memory: python tests/benchmarks/scanning.py [PAIRS]"""

import io
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from csslib.data.sources import open_dataset
from csslib.readers.samples import MTIME_RESOLUTION_SECONDS

SIZE = (500, 375)  # VOC's usual one
CLASSES = 21
DISTINCT = 50


def measure_reading(pairs: int, directory: Path) -> dict:
    """Writes that many pairs into an empty directory (about 110 kB each), and opens it in a new process."""
    written = write_pairs(pairs, Path(directory))
    time.sleep(MTIME_RESOLUTION_SECONDS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return {"pairs": pairs, "folder_mb": round(written / 1e6)} | pool.submit(time_opening, directory).result()


def write_pairs(pairs: int, directory: Path) -> int:
    rng = np.random.default_rng(0)
    files = [encode_pair(rng) for _ in range(DISTINCT)]
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    (directory / "classes.txt").write_text("\n".join(["background", *(f"class {i}" for i in range(1, CLASSES))]))
    return sum(
        (directory / "images" / f"{i}.jpg").write_bytes(files[i % DISTINCT][0])
        + (directory / "masks" / f"{i}.png").write_bytes(files[i % DISTINCT][1])
        for i in range(pairs)
    )


def encode_pair(rng: np.random.Generator) -> tuple[bytes, bytes]:
    image = Image.fromarray(rng.integers(0, 256, (150, 200, 3), np.uint8)).resize(SIZE)
    mask = Image.new("P", SIZE)
    mask.putpalette(rng.bytes(768))
    for _ in range(3):
        x, y = rng.integers(0, 250, 2).tolist()
        ImageDraw.Draw(mask).ellipse((x, y, x + 200, y + 120), int(rng.integers(1, CLASSES)), outline=255, width=4)
    jpeg, png = io.BytesIO(), io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    mask.save(png, "PNG")
    return jpeg.getvalue(), png.getvalue()


def time_opening(directory: Path) -> dict:
    before, start = get_peak_mb(), time.perf_counter()
    dataset = open_dataset(directory)
    opened, peak = time.perf_counter(), get_peak_mb()
    open_dataset(directory)
    reopened, samples = time.perf_counter(), dataset.train[:500]
    for sample in samples:
        sample.photo(), sample.mask()
    return {
        "seconds": round(opened - start, 2),
        "seconds_again": round(reopened - opened, 2),
        "mb_before": before,
        "peak_mb": peak,
        "decoded_pairs_per_second": round(len(samples) / (time.perf_counter() - reopened)),
    }


def get_peak_mb() -> int:
    """Linux only. getrusage would report the parent process's peak as well."""
    return round(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure_reading(int(sys.argv[1]) if sys.argv[1:] else 10_000, Path(scratch))))
