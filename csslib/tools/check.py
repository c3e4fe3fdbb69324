"""`csslib check`: a report on a data set's classes, splits and steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from csslib.config import Config, validate
from csslib.data.dataset import Dataset
from csslib.data.scenario import build_scenario
from csslib.data.sources import BUILT_IN, open_dataset
from csslib.readers.duplicates import find_duplicates
from csslib.readers.files import format_items

MAX_DUPLICATES_LISTED = 50


@dataclass(frozen=True)
class Report:
    """Counts of a data set's images and pixels. Print it, or call `as_json`."""

    dataset: Dataset
    images: dict[str, int]  # by split
    class_images: dict[str, Counter[int]]  # by split, then class id
    pixels: dict[str, Counter[int]]  # by split, then class id
    steps: list[dict[str, int]]  # each step's "train_images" and "val_images"

    def as_json(self) -> dict[str, Any]:
        """Return the report as JSON-serializable data."""
        classes = self.dataset.classes
        splits = {
            split: {"images": count, "pixels": {name: self.pixels[split][id_] for id_, name in classes.items()}}
            for split, count in self.images.items()
        }
        return {"classes": list(classes.values()), "splits": splits, "steps": self.steps, "notes": self.notes}

    @property
    def notes(self) -> list[str]:
        """What was skipped or assumed, and what the user should verify."""
        notes = list(self.dataset.notes)
        for split, title in (("train", "training"), ("val", "validation")):
            if absent := [name for id_, name in self.dataset.classes.items() if not self.class_images[split][id_]]:
                notes.append(f"In no {title} image: {', '.join(absent)}.")
        if self.duplicates:
            pairs = format_items((f"{val} is {train}" for val, train in self.duplicates), MAX_DUPLICATES_LISTED)
            notes.append(
                f"{len(self.duplicates):,} validation images are copies or variants of training images, and are left "
                f"out of the scores: {pairs}."
            )
        return notes

    @cached_property
    def duplicates(self) -> list[tuple[str, str]]:
        """The name of each validation image that duplicates a training image, with that image's name."""
        return find_duplicates(self.dataset)

    def __str__(self) -> str:
        dataset = self.dataset
        background = "none" if dataset.background is None else dataset.classes[dataset.background]
        summary = (
            f"{self.images['train']:,} training and {self.images['val']:,} validation images, "
            f"{len(dataset.classes)} classes. Background: {background}. "
            f"Ignored id: {'none' if dataset.ignore is None else dataset.ignore}."
        )
        classes = [
            (id_, name, *(counts[split][id_] for split in self.images for counts in (self.class_images, self.pixels)))
            for id_, name in dataset.classes.items()
        ]
        headings = ("id", "class", "train images", "train pixels", "val images", "val pixels")
        sections = [summary, _format_table(headings, classes)]
        if self.steps:
            steps = [(index, step["train_images"], step["val_images"]) for index, step in enumerate(self.steps)]
            sections.append(_format_table(("step", "train images", "val images"), steps))
        if notes := self.notes:
            sections.append("\n".join(f"- {note}" for note in notes))
        return "\n\n".join(sections)

    __repr__ = __str__  # a notebook shows the report, not every sample


def check(data: str | Path, **settings: Any) -> Report:
    """Read a data set, and report its classes, images and pixels. One UserError lists every invalid file.

    Args:
        data: A labeled directory, or the name of a built-in data set. A `Path` is always a directory.
        settings: The directory options; and `task`, `setting` and `order`, to count each step's images.

    Returns:
        The report.

    Example:
        >>> print(csslib.check("my_data", class_names=["background", "cat"]))  # doctest: +SKIP
    """
    options = set(Config.names("folder"))
    if data in BUILT_IN or settings.keys() - options - {"task", "setting", "order"}:
        from csslib.runs.planning import plan  # it imports torch, which takes more memory than any directory

        run_plan = plan(data=data, **settings)
        dataset = run_plan.dataset
        step_splits = run_plan.lessons
    else:
        config = validate({"data": data, **settings})
        dataset = open_dataset(Path(config.data), **config.model_dump(include=options))
        step_splits = build_scenario(dataset, config.task, config.setting, config.order)
    steps = [{"train_images": len(step.train), "val_images": len(step.val)} for step in step_splits]
    return build_report(dataset, steps)


def build_report(dataset: Dataset, steps: list[dict[str, int]]) -> Report:
    """Count the images and pixels of `dataset`. `steps` holds each step's "train_images" and "val_images"."""
    report = Report(dataset, {}, {}, {}, steps)
    for split, samples in (("train", dataset.train), ("val", dataset.val)):
        report.images[split] = len(samples)
        report.class_images[split] = Counter(class_id for sample in samples for class_id in sample.pixels)
        report.pixels[split] = Counter()
        for sample in samples:
            report.pixels[split].update({class_id: int(count) for class_id, count in sample.pixels.items()})
    return report


def _format_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    table = pd.DataFrame(rows, columns=headings)
    return table.to_string(index=False, formatters={name: "{:,}".format for name in headings if " " in name})
