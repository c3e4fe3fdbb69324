"""Features by region. `features` is N×C, and `regions` is K×N with 1 where a position has that label, else 0."""

from collections.abc import Mapping

import torch
from torch import Tensor

from csslib.losses.kdd import shrink_labels
from csslib.methods.hooks import Groups, MergedState


def build_regions(labels: Tensor, num_classes: int, size: tuple[int, ...]) -> Tensor:
    """Return one region for each class, from B×H×W `labels`, over feature maps of `size`."""
    return (shrink_labels(labels, size).flatten() == torch.arange(num_classes, device=labels.device)[:, None]).float()


def predict_old_labels(labels: Tensor, teacher: Tensor) -> Tensor:
    """Return the foreground class that the `teacher` logits predict at each unlabeled pixel, and −1 elsewhere."""
    predicted = teacher.max(1).indices
    return torch.where((labels == 0) & (predicted > 0), predicted, -1)


def compute_region_means(features: Tensor, regions: Tensor) -> Tensor:
    """Return K×C mean features, with zeros for an empty region."""
    return regions @ features / regions.sum(1, keepdim=True).clamp(min=1)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the `values` where `mask` is set, or 0 if it is empty."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def average_over_regions(values: Tensor, regions: Tensor) -> Tensor:
    """Average N `values` within each region, and then over the regions that are not empty."""
    return compute_masked_mean(compute_region_means(values[:, None], regions)[:, 0], regions.any(1))


def attraction_loss(features: Tensor, regions: Tensor, prototypes: Tensor) -> Tensor:
    """Return the mean over regions of MSE(the region's features, its row of the K×C `prototypes`)."""
    return average_over_regions((features - regions.T @ prototypes).square().mean(1), regions)


def merge_class_sums(memory: Mapping[str, Tensor], name: str, groups: Groups) -> MergedState:
    """Implement `merge_state` for the entry `name`, which has one row of sums for each class."""
    return {name: torch.stack([memory[name][list(group)].sum(0) for group in groups])} if name in memory else {}
