"""Example data sets cut from the packaged underwater images, and a model that has never seen a diver."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from filelock import FileLock
from PIL import Image

from csslib.data.dataset import Sample
from csslib.data.scenario import filter_by_classes
from csslib.data.sources import open_dataset
from csslib.protocol import train
from csslib.readers.samples import FileSample
from csslib.runs.records import runs_folder
from csslib.runs.run import Run

KNOWN_CLASSES = {1: "reef", 2: "sea floor", 4: "fish", 5: "wreck"}  # by their ids in the underwater set
PLANT = 3
DIVER = 6
ROBOT = 7


def first_model() -> Run:
    """Return a `ridge` run of reef, sea floor, fish and wreck, trained on `first_folder()` once and then cached."""
    return train(data=first_folder(), method="ridge")


def first_folder() -> Path:
    """Return a directory of 80 training and 30 validation images without divers or robots. Plants are ignored."""

    def populate(directory: Path) -> None:
        dataset = open_dataset("underwater")
        for split, samples, count in (("train", dataset.train, 80), ("val", dataset.val, 30)):
            candidates = [sample for sample in samples if sample.pixels.keys().isdisjoint([DIVER, ROBOT])]
            _write_pairs(directory / split, _subsample(candidates, count), {i: i for i in KNOWN_CLASSES} | {PLANT: 255})
        (directory / "classes.txt").write_text(
            "".join(f"{i},{name}\n" for i, name in ({0: "background"} | KNOWN_CLASSES).items())
        )

    return _create_cached_directory("reef", populate)


def labelled_divers(split: str = "train", count: int = 25) -> Path:
    """Return a directory of `count` images from `split`, "train" or "val", in which only divers are labeled."""

    def populate(directory: Path) -> None:
        _write_pairs(directory, _select_divers(split, count), {DIVER: DIVER})
        (directory / "classes.txt").write_text(f"0,background\n{DIVER},diver\n")

    return _create_cached_directory(f"divers-{split}-{count}", populate)


def unlabelled_divers() -> Path:
    """Return a directory of 16 training images of divers, without masks."""

    def populate(directory: Path) -> None:
        for sample in _select_divers("train", 16):
            shutil.copyfile(sample.pair.photo, directory / sample.pair.photo.name)

    return _create_cached_directory("dive", populate)


def short_path(path: Path) -> str:
    """Format `path` relative to $CSSLIB_RUNS or ~ where possible, so that a shared notebook shows no user name."""
    roots = {"$CSSLIB_RUNS": runs_folder()} if os.environ.get("CSSLIB_RUNS") else {}
    for name, root in (roots | {"~": Path.home()}).items():
        if path.is_relative_to(root):
            return str(name / path.relative_to(root))
    return str(path)


def _create_cached_directory(name: str, populate: Callable[[Path], None]) -> Path:
    """Return the cache directory `name`. If it is missing, populate a temporary one and rename it."""
    directory = runs_folder() / "practice" / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            partial = directory.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            populate(partial)
            partial.rename(directory)
    return directory


def _select_divers(split: str, count: int) -> Sequence[FileSample]:
    return _subsample(filter_by_classes(getattr(open_dataset("underwater"), split), [DIVER]), count)


def _subsample(samples: Sequence[Sample], count: int) -> Sequence[FileSample]:
    """Take evenly spaced samples, since images with adjacent names tend to be similar."""
    return [cast(FileSample, samples[index * len(samples) // count]) for index in range(count)]


def _write_pairs(directory: Path, samples: Sequence[FileSample], id_mapping: dict[int, int]) -> None:
    """Write images and masks, with class ids mapped by `id_mapping`. All other classes become background."""
    table = np.array([*(id_mapping.get(class_id, 0) for class_id in range(ROBOT + 1)), 255], np.uint8)
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for sample in samples:
        shutil.copyfile(sample.pair.photo, directory / "images" / sample.pair.photo.name)
        Image.fromarray(table[sample.mask()]).save(directory / "masks" / f"{sample.name}.png")
