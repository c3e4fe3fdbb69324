"""The held-out split: its score on a Roboflow-style export against unrelated images, and its cost at 50,000 images.

python tests/benchmarks/splitting.py roboflow [SEED ...]   # needs $CSSLIB_DATA/suim
python tests/benchmarks/splitting.py scaling
"""

import hashlib
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageEnhance

import csslib
from csslib.data.sources import UNDERWATER

SOURCE_COUNT = 100
VARIANT_COUNT = 3


def write_roboflow_export(directory, seed):
    """Write cropped, flipped and brightened variants of SUIM images that are not in `underwater`'s validation split."""
    suim = Path(os.environ["CSSLIB_DATA"]) / "suim" / "train"
    excluded = {path.stem for path in (UNDERWATER / "val" / "images").iterdir()}
    rng = random.Random(seed)
    directory.mkdir(parents=True)
    names = (UNDERWATER / "classes.txt").read_text().splitlines()
    rows = "".join(f"{index}, {name}\n" for index, name in enumerate(names))
    (directory / "_classes.csv").write_text(f"Pixel Value, Class\n{rows}")
    for path in rng.sample(
        [path for path in sorted((suim / "images").iterdir()) if path.stem not in excluded], SOURCE_COUNT
    ):
        for _ in range(VARIANT_COUNT):
            image, mask = Image.open(path), Image.open(suim / "masks" / f"{path.stem}.png")
            scale = rng.uniform(0.8, 1)
            left, top = (rng.uniform(0, 1 - scale) * length for length in image.size)
            box = tuple(map(int, (left, top, left + scale * image.width, top + scale * image.height)))
            image = ImageEnhance.Brightness(image.crop(box).resize((224, 224))).enhance(rng.uniform(0.85, 1.15))
            mask = mask.crop(box).resize((224, 224), Image.Resampling.NEAREST)
            if rng.random() < 0.5:
                image, mask = (each.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for each in (image, mask))
            name = f"{path.stem}_jpg.rf.{rng.getrandbits(128):032x}"
            image.save(directory / f"{name}.jpg", quality=85)
            mask.save(directory / f"{name}_mask.png")


def measure_roboflow(seed):
    with tempfile.TemporaryDirectory() as name:
        write_roboflow_export(Path(name, "data", "train"), seed)
        run = csslib.train(data=Path(name, "data"), method="ridge", size=112, out=Path(name, "run"))
        unrelated = csslib.evaluate(run, "underwater")
    print(f"seed {seed}: held out {run.steps[0]['all']:.1f} mIoU, unrelated images {unrelated['all']:.1f}", flush=True)


@dataclass(frozen=True)
class NoiseSample:
    """A 16×16 image in memory, so that no decoding is timed. Images with one `seed` are near-duplicates."""

    name: str
    seed: int

    @property
    def photo_digest(self):
        return hashlib.sha256(self.name.encode()).digest()

    @property
    def pixels(self):
        return {0: 1, 1 + self.seed % 20: 1}

    def photo(self):
        return Image.frombytes("RGB", (16, 16), random.Random(self.seed).randbytes(768))


def measure_scaling():
    from csslib.readers.splitting import split_samples

    for title, copy_count in (("distinct", 1), ("all alike", 10**6)):
        for count in (12_500, 50_000):
            samples = [NoiseSample(f"{title} {count}/{index}", index // copy_count) for index in range(count)]
            start_time = time.process_time()
            val = split_samples(samples)[1]
            print(f"{count:,} images, {title}: {len(val):,} held out, {time.process_time() - start_time:.1f} CPU s")


if __name__ == "__main__":
    if sys.argv[1] == "scaling":
        measure_scaling()
    else:
        for seed in sys.argv[2:] or range(5):
            measure_roboflow(int(seed))
