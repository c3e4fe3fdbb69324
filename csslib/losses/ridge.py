"""Soft labels of a feature map's patches, and ridge regression on their sums."""

import torch
from torch import Tensor

MIN_AREA_FRACTION = 0.007  # objects that cover a smaller fraction of their image get little further weight
MAX_FLOAT32_CONDITION = 1e4  # of a system that is solved in float32, which is twice as fast; strokes give those


def compute_soft_labels(labels: Tensor, grid: tuple[int, ...], num_classes: int) -> Tensor:
    """Return the fraction of each patch that each class covers, B×hw×K.

    Args:
        labels: B×H×W output indices. Pixels of −1 count for no class.
        grid: The feature map's (h, w).
        num_classes: K.
    """
    batch_size, height, width = labels.shape
    patch_count = grid[0] * grid[1]
    rows = torch.arange(height, device=labels.device) * grid[0] // height
    columns = torch.arange(width, device=labels.device) * grid[1] // width
    bins = ((rows[:, None] * grid[1] + columns) * (num_classes + 1) + labels + 1).flatten(1)
    counts = torch.zeros(batch_size, patch_count * (num_classes + 1), device=labels.device)
    counts.scatter_add_(1, bins, torch.ones_like(bins, dtype=counts.dtype))
    return counts.view(batch_size, patch_count, -1)[..., 1:] * (patch_count / (height * width))


def area_weights(soft_labels: Tensor, min_area: float) -> Tensor:
    """Divide B×hw×K `soft_labels` by the square root of each class's fraction of its image, plus `min_area`."""
    return soft_labels * (soft_labels.mean(1, keepdim=True) + min_area).rsqrt()


def symmetrize_gram(gram: Tensor) -> Tensor:
    """Return the whole of `gram` from its upper triangle, in float64 on the CPU."""
    upper = gram.cpu().double().triu()
    return upper + upper.triu(1).T


def solve(gram: Tensor, cross: Tensor, penalty: float) -> Tensor:
    """Return the D×K weights (`gram` + `penalty` I)⁻¹ `cross`, reading only the upper triangle of `gram`."""
    is_well_conditioned = gram.trace() < MAX_FLOAT32_CONDITION * penalty
    matrix = gram.cpu().to(torch.float32 if is_well_conditioned else torch.float64)
    upper = torch.linalg.cholesky(matrix.diagonal_scatter(matrix.diagonal() + penalty), upper=True)
    return torch.cholesky_solve(cross.to(upper), upper, upper=True).to(cross).contiguous()
