"""The entropy thresholds for pseudo-labels, which some methods compute before each later step."""

from typing import Literal

import torch
from torch import Tensor

from csslib.config import Config, option
from csslib.losses.pseudo_labels import BINS, entropy_histogram, quantile_thresholds, shipped_thresholds
from csslib.methods.step import Step


class ThresholdSettings(Config):
    """The setting of methods that use pseudo-labels."""

    threshold: Literal["median", "shipped"] = option(
        "median", "the pseudo-label rule: a true median, or what PLOP's code computes", "later", "extend"
    )


def compute_entropy_thresholds(step: Step, rule: str = "median") -> Tensor:
    """Return τ_c of eq. 8 for each old class, from the teacher's entropy on the step's unlabeled pixels."""
    histogram = count_entropies(step)
    return shipped_thresholds(histogram, step.old + step.new) if rule == "shipped" else quantile_thresholds(histogram)


@torch.no_grad()
def count_entropies(step: Step, include_labeled: bool = False) -> Tensor:
    """Return the teacher's `entropy_histogram` over all of the step's images."""
    teacher = step.get_teacher()
    histogram = torch.zeros(step.old, BINS, dtype=torch.int64, device=step.hardware.device)
    for images, labels in step.one_pass(step.config.loss_stride):
        with step.hardware.autocast():
            logits = teacher.classify([step.encode(teacher, images)], labels.shape[1:]).logits
        labels = torch.zeros_like(labels) if include_labeled else labels
        for chunk in zip(logits.split(4), labels.split(4), strict=True):  # float32 logits are large
            histogram += entropy_histogram(*chunk)
    return step.all_reduce(histogram)
