"""Knowledge Disentangling Distillation (eq. 9-10)."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.losses.distance import Distance, compute_l2, compute_relative_squared_l2, square_features

AllReduce = Callable[[Tensor], Tensor]  # sums a tensor over the training processes


def shrink_labels(labels: Tensor, size: tuple[int, ...]) -> Tensor:
    """Downsample B×H×W `labels` to `size`, taking the label at the center of each feature position."""
    return F.interpolate(labels[:, None].float(), size, mode="nearest-exact")[:, 0].long()


def region_masks(labels: Tensor, num_old_classes: int, size: tuple[int, ...]) -> Tensor:
    """Return M_c for each old foreground class in B×H×W `labels`: boolean, B×(num_old_classes − 1)×`size`."""
    classes = torch.arange(1, num_old_classes, device=labels.device)
    return shrink_labels(labels, size)[:, None] == classes[:, None, None]


def class_embeddings(features: Tensor, masks: Tensor, all_reduce: AllReduce = lambda x: x) -> Tensor:
    """Eq. 9: return the K×C means of B×C×h×w `features` within B×K×h×w `masks`; zeros for an absent class."""
    with torch.autocast(features.device.type, enabled=False):
        sums = torch.einsum("bkhw,bchw->kc", masks.to(features.dtype), features)
    return all_reduce(sums) / all_reduce(masks.sum((0, 2, 3)).to(features.dtype)).clamp(min=1)[:, None]


def compute_whole_map_embeddings(features: Tensor, masks: Tensor) -> Tensor:
    """Eq. 9 read literally: return the B·K×C means of each image's masked `features` over all h×w positions."""
    with torch.autocast(features.device.type, enabled=False):
        return torch.einsum("bkhw,bchw->bkc", masks.to(features.dtype), features).flatten(0, 1) / masks[0, 0].numel()


def kdd_loss(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    num_old_classes: int,
    distance: Distance = "plain",
    all_reduce: AllReduce = lambda x: x,
    whole_map: bool = False,
) -> Tensor:
    """Eq. 10: return the mean distance between the two networks' embeddings of the old classes.

    Args:
        student: B×C×h×w decoder features.
        teacher: The teacher's, of the same shape.
        labels: B×H×W combined labels (eq. 11), with the background at index 0.
        num_old_classes: The teacher's class count, background included.
        distance: "plain" averages over all old classes, as eq. 10 does; "smooth" over those present.
        all_reduce: Sums over the training processes.
        whole_map: Whether to average over each image's whole map, instead of the class's pixels in the batch.
    """
    masks = region_masks(labels, num_old_classes, student.shape[2:])
    embed = compute_whole_map_embeddings if whole_map else partial(class_embeddings, all_reduce=all_reduce)
    target = embed(square_features(teacher), masks)
    difference = embed(square_features(student), masks) - target
    if distance == "plain":
        return compute_l2(difference).sum() / max(1, len(difference))
    return compute_relative_squared_l2(difference, target).sum() / target.any(1).sum().clamp(min=1)
