"""Losses on B×K×H×W logits and B×H×W labels, with the background at index 0.

Negative labels are ignored, and so is 255 unless it is a class index. As in the reference implementations, ignored
pixels count in the mean's denominator.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.losses.distance import promote_to_float32


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 12: return the B per-image means of −ln p_y. Their mean is the batch's loss."""
    return pixel_cross_entropy(logits, labels).mean((1, 2))


def unbiased_cross_entropy(logits: Tensor, labels: Tensor, old: int, is_background: Tensor | None = None) -> Tensor:
    """Return MiB's cross-entropy, in which label 0 means any of the first `old` classes.

    Where the B×H×W mask `is_background` is set, label 0 means the background alone.
    """
    logits = promote_to_float32(logits)
    any_old_loss = logits.logsumexp(1) - logits[:, :old].logsumexp(1)
    is_unlabeled = labels == 0 if is_background is None else (labels == 0) & ~is_background
    return torch.where(is_unlabeled, any_old_loss, pixel_cross_entropy(logits, labels)).mean()


def binary_cross_entropy(logits: Tensor, positive: Tensor | float, negative: Tensor | float) -> Tensor:
    """Return −positive·ln σ(logits) − negative·ln(1 − σ(logits)), summed over axis 1 and averaged over the rest."""
    logits = promote_to_float32(logits)
    return ((positive + negative) * F.softplus(logits) - positive * logits).sum(1).mean()


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """Return LwF's cross-entropy from the `teacher` logits to the `student` logits of the K_o old classes, over K_o."""
    old_logits = promote_to_float32(student[:, : teacher.shape[1]])
    return -(promote_to_float32(teacher).softmax(1) * old_logits.log_softmax(1)).mean()


def unbiased_distillation(student: Tensor, teacher: Tensor, where: Tensor | None = None) -> Tensor:
    """Return MiB's distillation: the `teacher` background matches the `student` background plus its new classes.

    `where` is a B×H×W mask of the pixels that count.
    """
    num_old_classes = teacher.shape[1]
    student = promote_to_float32(student)
    teacher = promote_to_float32(teacher)
    background = torch.logaddexp(student[:, 0], student[:, num_old_classes:].logsumexp(1))
    normalizer = teacher.logsumexp(1, keepdim=True)  # instead of softmax, which torch.compile would materialize
    agreement = (teacher[:, 0] - normalizer[:, 0]).exp() * background
    agreement = agreement + ((teacher[:, 1:] - normalizer).exp() * student[:, 1:num_old_classes]).sum(1)
    losses = student.logsumexp(1) - agreement
    return (losses if where is None else losses * where).mean() / num_old_classes


def pixel_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return B×H×W values of −ln p_y, with 0 at ignored pixels."""
    ignored = (labels < 0) | (labels == 255) & (logits.shape[1] <= 255)
    labels = labels.masked_fill(ignored, -1)
    return F.cross_entropy(promote_to_float32(logits), labels, ignore_index=-1, reduction="none")
