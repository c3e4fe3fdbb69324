"""The one bilinear resizing of scores, for training, evaluation, prediction and exported models."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def upsample(scores: Tensor, size: Sequence[int]) -> Tensor:
    """Resize the last two axes of `scores` to `size`, as `F.interpolate(mode="bilinear")` does.

    It is two matrix products, whose backward pass is faster: on a GPU, that of `F.interpolate` needs atomic additions.
    """
    for axis in (-1, -2):
        if torch.compiler.is_exporting() or scores.shape[axis] != size[axis]:
            dtype = torch.promote_types(scores.dtype, torch.float32)
            identity = torch.eye(scores.shape[axis], dtype=dtype, device=scores.device)
            matrix = F.interpolate(identity[None], size[axis], mode="linear")[0].to(scores.dtype)
            scores = scores.contiguous() @ matrix if axis == -1 else matrix.T @ scores
    return scores
