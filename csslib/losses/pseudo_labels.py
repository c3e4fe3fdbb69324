"""Pseudo-labels from the teacher, accepted where its entropy is below the class's median (eq. 8 and 11).

`teacher` is B×K×H×W logits, and `labels` is B×H×W with 0 for unlabeled pixels.
"""

import math

import torch
from torch import Tensor

from csslib.losses.distance import promote_to_float32

BINS = 8192  # spaced logarithmically, so a quantile is accurate to 0.3% for any number of pixels
LOG_LOW = math.log(1e-9)
LOG_HIGH = math.log(10.0)


def entropy(logits: Tensor) -> Tensor:
    """Return the B×H×W entropy of B×K×H×W `logits`, in nats."""
    shifted = promote_to_float32(logits) - logits.amax(1, keepdim=True)
    total = shifted.exp().sum(1)
    return total.log() - (shifted.exp() * shifted).sum(1) / total


def entropy_histogram(teacher: Tensor, labels: Tensor) -> Tensor:
    """Return K×BINS counts of the unlabeled pixels, by predicted class and entropy. Sum them over the batches."""
    num_classes = teacher.shape[1]
    bins = ((entropy(teacher).clamp(min=1e-30).log() - LOG_LOW) / (LOG_HIGH - LOG_LOW) * BINS).clamp(0, BINS - 1)
    cells = torch.where(labels == 0, teacher.max(1).indices * BINS + bins.long(), num_classes * BINS)
    return torch.bincount(cells.flatten(), minlength=num_classes * BINS + 1)[:-1].view(num_classes, BINS)


def quantile_thresholds(histogram: Tensor, quantile: float = 0.5) -> Tensor:
    """Return the K thresholds τ_c of eq. 8: each class's `quantile` in `histogram`, or 0 if it is never predicted."""
    totals = histogram.sum(1)
    bins = (histogram.cumsum(1) < quantile * totals[:, None]).sum(1)
    return _compute_upper_edges(bins) * (quantile * totals > 0)


def shipped_thresholds(histogram: Tensor, num_classes: int) -> Tensor:
    """Return the thresholds that PLOP's code computes instead of medians, for a student with `num_classes` classes.

    It bins H / (K_o ln K_o ln K) in hundredths, and searches for one bin that holds half of a class's pixels.
    """
    num_old_classes = len(histogram)
    unit = num_old_classes * math.log(num_old_classes) * math.log(num_classes)
    centers = _compute_upper_edges(torch.arange(BINS, device=histogram.device) - 0.5)
    coarse_bins = (centers / unit * 100).long().clamp(max=99)
    counts = histogram.new_zeros(num_old_classes, 100).index_add_(1, coarse_bins, histogram)
    mode_counts, modes = counts.max(1)
    half = counts.sum(1) / 2
    thresholds = torch.where(mode_counts >= half, (modes + half / mode_counts.clamp(min=1)) / 100, torch.inf)
    return thresholds.clamp(min=0.001) * unit


def pseudo_labels(teacher: Tensor, thresholds: Tensor) -> Tensor:
    """Eq. 8: return the teacher's B×H×W classes where its entropy is below their `thresholds`, and −1 elsewhere."""
    predicted = teacher.max(1).indices
    return torch.where(entropy(teacher) < thresholds[predicted], predicted, -1)


def combine_labels(labels: Tensor, pseudo: Tensor, rejected_label: int = 0) -> Tensor:
    """Eq. 11: fill the unlabeled pixels of `labels` from `pseudo`, or with `rejected_label` where that is −1."""
    return torch.where(labels == 0, torch.where(pseudo < 0, rejected_label, pseudo), labels)


def _compute_upper_edges(bins: Tensor) -> Tensor:
    return (LOG_LOW + (bins + 1) * ((LOG_HIGH - LOG_LOW) / BINS)).exp()
