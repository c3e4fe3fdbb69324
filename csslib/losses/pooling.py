"""Poolings of B×C×H×W `features` for distillation. Each takes a `kernel` size and returns a list of descriptors."""

import torch
import torch.nn.functional as F
from torch import Tensor

SPATIAL_WINDOWS = (4, 8, 12, 16, 20, 24)


def group_pool(features: Tensor, kernel: int) -> list[Tensor]:
    """Eq. 3-5: average each kernel³ window. A window cut by an edge is averaged over the values inside the map."""
    sums = _split_windows(features, kernel, fill=0).sum((2, 4, 6))
    if not any(size % kernel for size in features.shape[1:]):
        return [(sums / kernel**3).permute(0, 3, 1, 2)]
    counts = _split_windows(torch.ones_like(features[:1]), kernel, fill=0).sum((2, 4, 6))
    return [(sums / counts).permute(0, 3, 1, 2)]


def max_pool(features: Tensor, kernel: int) -> list[Tensor]:
    """Take the maximum of each kernel³ window."""
    return [_split_windows(features, kernel, fill=-torch.inf).amax((2, 4, 6)).permute(0, 3, 1, 2)]


def strip_pool(features: Tensor, kernel: int = 0) -> list[Tensor]:
    """PLOP's Local POD: concatenate the row and column means of each cell of a 1×1, a 2×2 and a 4×4 grid (B×C×n)."""
    strips = []
    for grid in (1, 2, 4):
        height = features.shape[2] // grid
        width = features.shape[3] // grid
        if height and width:
            cells = features[..., : grid * height, : grid * width]
            cells = cells.unflatten(3, (grid, width)).unflatten(2, (grid, height))
            strips += [cells.mean(5).flatten(2), cells.mean(3).flatten(2)]
    return [torch.cat(strips, dim=2)]


def spatial_pool(features: Tensor, kernel: int = 0) -> list[Tensor]:
    """RCIL's sliding k×k means over a zero-padded map, for six k. An integral image makes every k cost the same."""
    margin = max(SPATIAL_WINDOWS) // 2
    height = features.shape[2] + 1
    width = features.shape[3] + 1
    integral = F.pad(features, (margin + 1, margin, margin + 1, margin)).cumsum(2).cumsum(3)
    means = []
    for window in SPATIAL_WINDOWS:
        start = margin - window // 2
        stop = margin + window // 2
        rows = integral[:, :, stop : stop + height] - integral[:, :, start : start + height]
        means.append((rows[..., stop : stop + width] - rows[..., start : start + width]) / window**2)
    return means


def channel_pool(features: Tensor, kernel: int = 0) -> list[Tensor]:
    """RCIL's sliding mean over three adjacent channels, zero-padded."""
    padded = F.pad(features, (0, 0, 0, 0, 1, 1))
    return [(padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]) / 3]


LINEAR_POOLINGS = (group_pool, strip_pool, spatial_pool, channel_pool)
POOLINGS = {
    "group": (group_pool,),
    "strip": (strip_pool,),
    "spatial": (spatial_pool,),
    "channel": (channel_pool,),
    "spatial_channel": (spatial_pool, channel_pool),
    "max": (max_pool,),
}


def _split_windows(features: Tensor, kernel: int, fill: float) -> Tensor:
    """Return B × H/k × k × W/k × k × C/k × k: a view, if the map is channels-last and divides evenly."""
    windows = features.permute(0, 2, 3, 1)
    pad_height, pad_width, pad_channels = (-size % kernel for size in windows.shape[1:])
    if pad_height or pad_width or pad_channels:
        windows = F.pad(windows, (0, pad_channels, 0, pad_width, 0, pad_height), value=fill)
    return windows.unflatten(3, (-1, kernel)).unflatten(2, (-1, kernel)).unflatten(1, (-1, kernel))
