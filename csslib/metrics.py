"""Intersection over union, from one confusion matrix over all the pixels of a split."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCORES = ("old", "new", "all", "background")  # three means, and the IoU of the class that shifts
CHUNK_SIZE = 2**22  # pixels


def confusion_matrix(predictions: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Count pixels by true and predicted class.

    Args:
        predictions: Class indices, of any shape.
        labels: Class indices of the same shape. Pixels with a negative label are ignored.
        num_classes: K.

    Returns:
        K×K int64 counts, with a row for each true class.
    """
    counts = torch.zeros(num_classes**2, dtype=torch.int64, device=labels.device)
    chunks = zip(predictions.flatten().split(CHUNK_SIZE), labels.flatten().split(CHUNK_SIZE), strict=True)
    for prediction_chunk, label_chunk in chunks:
        bins = (label_chunk.int() * num_classes + prediction_chunk).clamp(min=-1) + 1  # ignored pixels fall in bin 0
        counts += torch.bincount(bins, minlength=num_classes**2 + 1)[1:]  # on an Apple GPU, histc takes pixels × bins
    return counts.view(num_classes, num_classes)


def class_iou(matrix: np.ndarray) -> list[float | None]:
    """Return TP / (TP + FP + FN) in percent for each class of a K×K confusion `matrix`; None with no true pixel."""
    intersections = matrix.diagonal()
    unions = matrix.sum(0) + matrix.sum(1) - intersections
    return [float(100 * intersections[i] / unions[i]) if count else None for i, count in enumerate(matrix.sum(1))]


def mean_iou(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if all are."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def summarize_iou(
    iou: Sequence[float | None], names: Sequence[str], num_base_classes: int, has_background: bool
) -> dict[str, Any]:
    """Compute the paper's three columns.

    Args:
        iou: Of each output.
        names: Of each output.
        num_base_classes: The number of outputs after step 0, with output 0.
        has_background: Whether output 0 is a class, and so is scored.

    Returns:
        `iou` by name, and its mean over the base classes (`old`), over the rest (`new`) and over both (`all`).
    """
    start = 0 if has_background else 1
    return {
        "iou": dict(zip(names[start:], iou[start:], strict=True)),
        "old": mean_iou(iou[start:num_base_classes]),
        "new": mean_iou(iou[num_base_classes:]),
        "all": mean_iou(iou[start:]),
    }


def list_step_scores(steps: Sequence[dict[str, Any]]) -> list[dict[str, float | None]]:
    """Return the `SCORES` of each of a run's `steps`. The background, if any, is first in `iou`, whatever its name."""
    scores = [{name: step[name] for name in SCORES[:3]} for step in steps]
    first_name = next(iter(steps[0].get("iou", ())), None) if steps else None
    if first_name is None or first_name in steps[0]["classes"]:
        return scores
    backgrounds = (next(iter(step["iou"].values()), None) for step in steps)
    return [means | {"background": iou} for means, iou in zip(scores, backgrounds, strict=True)]
