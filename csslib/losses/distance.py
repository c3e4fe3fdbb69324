"""Distances between a student's descriptors and its teacher's."""

from typing import Literal

import torch
from torch import Tensor

Distance = Literal["plain", "smooth"]  # L2, or relative squared L2


def compute_l2(difference: Tensor) -> Tensor:
    """Return the N norms ‖student − teacher‖ of an N×… `difference`. The gradient has norm 1, or 0 at 0."""
    return torch.linalg.vector_norm(difference, dim=tuple(range(1, difference.ndim)))


def compute_relative_squared_l2(difference: Tensor, teacher: Tensor) -> Tensor:
    """Return the N ratios ‖difference‖² / ‖teacher‖² of N×… tensors. The gradient vanishes near 0."""
    axes = tuple(range(1, difference.ndim))
    return difference.square().sum(axes) / (teacher.square().sum(axes) + 1e-8)


def square_features(features: Tensor) -> Tensor:
    """Square `features` before pooling (§4.1.4), so that opposite signs cannot cancel."""
    return promote_to_float32(features).square()


def promote_to_float32(values: Tensor) -> Tensor:
    """Return half-precision `values` as float32, and others unchanged."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
