"""Scale-hybrid Group Distillation (eq. 3-7)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from csslib.losses.distance import Distance, compute_l2, compute_relative_squared_l2, square_features
from csslib.losses.pooling import LINEAR_POOLINGS, POOLINGS


def pooled_distance(
    student: Tensor,
    teacher: Tensor,
    pool: Callable[[Tensor, int], list[Tensor]],
    kernel: int = 0,
    distance: Distance = "plain",
) -> Tensor:
    """Eq. 6: square two B×C×h×w maps, apply `pool` with `kernel`, and return the batch's mean `distance`."""
    student = square_features(student)
    teacher = square_features(teacher)
    if pool in LINEAR_POOLINGS:
        differences = pool(student - teacher, kernel)
    else:
        differences = [left - right for left, right in zip(pool(student, kernel), pool(teacher, kernel), strict=True)]
    if distance == "plain":
        return torch.stack([compute_l2(difference) for difference in differences]).mean()
    pairs = zip(differences, pool(teacher, kernel), strict=True)
    return torch.stack([compute_relative_squared_l2(*pair) for pair in pairs]).mean()


def sgd_loss(
    student: Sequence[Tensor],
    teacher: Sequence[Tensor],
    kernels: Sequence[int] = (8, 4, 2),
    distance: Distance = "plain",
    pooling: str = "group",
) -> Tensor:
    """Eq. 7: return the mean of eq. 6 over the backbone's stages.

    Args:
        student: One B×C×h×w feature map a stage, shallowest first.
        teacher: The teacher's, of the same shapes.
        kernels: Pooling window sizes; see `align_kernels`.
        distance: "plain" for L2, or "smooth" for relative squared L2.
        pooling: A key of `POOLINGS`.
    """
    losses = [
        pooled_distance(student_map, teacher_map, pool, kernel, distance)
        for student_map, teacher_map, kernel in zip(student, teacher, align_kernels(kernels, len(student)), strict=True)
        for pool in POOLINGS[pooling]
    ]
    return torch.stack(losses).sum() / len(student)


def align_kernels(kernels: Sequence[int], num_stages: int = 4) -> tuple[int, ...]:
    """Align `kernels` with the deepest of `num_stages` stages, and repeat the first: the paper's C2 and C3 share it."""
    return ((kernels[0],) * num_stages + tuple(kernels))[-num_stages:]
