"""Continual tasks: the classes and images of each step, and the labels that it hides."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from csslib.data.dataset import IGNORE, Dataset, Sample, normalize_name
from csslib.errors import UserError

VOC_ORDERS = {  # PLOP's
    "A": range(1, 21),
    "B": (12, 9, 20, 7, 15, 8, 14, 16, 5, 19, 4, 1, 13, 2, 11, 17, 3, 6, 18, 10),
    "C": (13, 19, 15, 17, 9, 8, 5, 20, 4, 3, 10, 11, 18, 16, 7, 12, 14, 6, 1, 2),
    "D": (15, 3, 2, 12, 14, 18, 20, 16, 11, 1, 19, 8, 10, 7, 17, 6, 5, 13, 9, 4),
    "E": (7, 5, 3, 9, 13, 12, 14, 19, 10, 2, 1, 4, 16, 8, 17, 15, 18, 6, 11, 20),
}


@dataclass(frozen=True)
class StepDataset:
    """A map-style dataset of (image, H×W labels). Labels are output indices; a class not in `outputs` becomes 0."""

    dataset: Dataset
    samples: Sequence[Sample]
    outputs: Mapping[int, int]  # the dataset's class id: the network's output index

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Image.Image, np.ndarray]:
        return self.samples[index].photo(), self.relabel(self.samples[index].mask())

    def relabel(self, mask: np.ndarray) -> np.ndarray:
        """Return the class ids in `mask`, of any shape, as int16 output indices."""
        return self._lookup_table.take(mask)

    @cached_property
    def _lookup_table(self) -> np.ndarray:
        table = np.zeros(max(self.dataset.classes) + 2, dtype=np.int16)
        table[list(self.outputs)] = list(self.outputs.values())
        table[IGNORE] = IGNORE  # the last entry, since IGNORE is −1
        return table


@dataclass(frozen=True)
class StepSplit:
    """The classes and the splits of one step."""

    classes: list[int]  # the ids that the step adds
    seen: list[int]  # the ids learned so far, in output order from output 1
    train: StepDataset
    val: StepDataset


def split_classes(order: Sequence[int], task: str | None) -> list[list[int]]:
    """Return each step's class ids. Task "A-B" has the first A of `order`, then B a step; None has one step."""
    if task is None:
        return [list(order)]
    first_count, step_count = map(int, task.split("-"))
    if first_count + step_count > len(order):
        raise UserError(
            f"task={task} needs at least {first_count + step_count} classes besides the background; "
            f"the data has {len(order)}."
        )
    later_steps = (list(order[start : start + step_count]) for start in range(first_count, len(order), step_count))
    return [list(order[:first_count]), *later_steps]


def resolve_class_order(dataset: Dataset, order: Sequence[int | str] | None) -> list[int]:
    """Return the foreground ids of `dataset` in `order`: ids, names, or the letter of one of `VOC_ORDERS`."""
    if order is None:
        return dataset.foreground
    if dataset.kind == "voc" and len(order) == 1 and str(order[0]).upper() in VOC_ORDERS:
        return list(VOC_ORDERS[str(order[0]).upper()])
    ids_by_name = {normalize_name(name): class_id for class_id, name in dataset.classes.items()}
    ids = [ids_by_name.get(normalize_name(item), IGNORE) if isinstance(item, str) else item for item in order]
    if sorted(ids) != dataset.foreground:
        expected = ", ".join(f"{class_id} {dataset.classes[class_id]}" for class_id in dataset.foreground)
        raise UserError(f"order={list(order)} must name each of these classes once, by id or name: {expected}.")
    return ids


def build_scenario(
    dataset: Dataset,
    task: str | None = None,
    setting: str = "overlapped",
    order: Sequence[int | str] | None = None,
    max_images: int | None = None,
) -> list[StepSplit]:
    """Split a dataset into the steps of a task. A step trains on the images that show one of its classes.

    Args:
        dataset: The labeled images.
        task: "A-B" for A classes first and then B a step, or None for one step.
        setting: "overlapped", or "disjoint" to drop the training images that show a future class.
        order: See `resolve_class_order`.
        max_images: The limit on the training images of each later step.

    Returns:
        One entry for each step.
    """
    steps: list[StepSplit] = []
    class_groups = split_classes(resolve_class_order(dataset, order), task)
    for index, class_ids in enumerate(class_groups):
        seen_ids = [class_id for group in class_groups[: index + 1] for class_id in group]
        future_ids = set(dataset.foreground) - set(seen_ids)
        train_samples = filter_by_classes(dataset.train, class_ids) if len(class_groups) > 1 else list(dataset.train)
        if setting == "disjoint":
            train_samples = [sample for sample in train_samples if future_ids.isdisjoint(sample.pixels)]
        if index and max_images and len(train_samples) > max_images:
            train_samples = random.Random(index).sample(train_samples, max_images)
        outputs = {class_id: output for output, class_id in enumerate(seen_ids, 1)}
        train = StepDataset(dataset, train_samples, {class_id: outputs[class_id] for class_id in class_ids})
        val = StepDataset(dataset, filter_by_classes(dataset.val, seen_ids) if future_ids else dataset.val, outputs)
        steps.append(StepSplit(class_ids, seen_ids, train, val))
    return steps


def filter_by_classes(samples: Sequence[Sample], class_ids: Sequence[int]) -> list[Sample]:
    """Return those of `samples` with at least one pixel of any of `class_ids`."""
    requested = set(class_ids)
    return [sample for sample in samples if not requested.isdisjoint(sample.pixels)]
