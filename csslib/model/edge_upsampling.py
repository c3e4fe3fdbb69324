"""Edge-aware upsampling, guided by the image's colors (after PAMR, Araslanov and Roth, CVPR 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.model.upsampling import upsample

MIN_SCALE_FACTOR = 4  # unless that would exceed the image's size
DILATIONS = (8, 4, 2, 1)  # the distance of the neighbors in each iteration, in output pixels
COLOR_SCALE = 8.0  # a neighbor's weight falls by e for each such distance in 8-bit RGB


def upsample_along_edges(scores: Tensor, images: Tensor) -> Tensor:
    """Upsample B×K×h×w `scores`, then average each pixel with its neighbors of similar color in B×3×H×W `images`."""
    colors = F.avg_pool2d(images.float().contiguous(), max(1, images.shape[2] // (MIN_SCALE_FACTOR * scores.shape[2])))
    scores = upsample(scores, colors.shape[2:])
    for dilation in DILATIONS:
        distances = [(other - colors).square().sum(1, keepdim=True) for other in _shift_maps(colors, dilation)]
        weights = (torch.stack(distances).sqrt() / -COLOR_SCALE).exp()  # the center's is 1, so the sum is never 0
        neighbors = _shift_maps(scores, dilation)
        scores = torch.zeros_like(scores)
        for weight, neighbor in zip(weights / weights.sum(0), neighbors, strict=True):
            scores.addcmul_(weight, neighbor)
    return scores


def _shift_maps(maps: Tensor, distance: int) -> list[Tensor]:
    """Return `maps` unshifted, and shifted by `distance` in eight directions."""
    height, width = maps.shape[2:]
    padded = F.pad(maps, [distance] * 4, mode="replicate")
    starts = (0, distance, 2 * distance)
    return [padded[:, :, top : top + height, left : left + width] for top in starts for left in starts]
