"""What each pooling keeps of a feature map, and which perturbations it is invariant to."""

from collections.abc import Callable, Sequence

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.losses.pooling import POOLINGS
from csslib.losses.sgd import align_kernels
from csslib.viz.charts import Chart

Position = tuple[float, float]  # row and column, as fractions of a map's height and width
KERNEL_POOLINGS = ("group", "max")
POOLING_DESCRIPTIONS = {  # of the "pooled" row of `pooled_maps`
    "group": "the mean of each cube that contains this channel, drawn at the cube's position",
    "max": "the maximum of each cube that contains this channel, drawn at the cube's position",
    "strip": "the mean of each row of each cell of the finest grid; columns and coarser grids are pooled too",
    "spatial": "the mean of the 4×4 window around each position; five wider windows are pooled too",
    "channel": "the mean of this channel and its two neighbors, at each position",
}


def _erase_patch(features: Tensor, center: Position) -> Tensor:
    """Zero a square around `center`, whose side is an eighth of the map's."""
    row = int(center[0] * features.shape[2])
    column = int(center[1] * features.shape[3])
    radius = max(1, features.shape[3] // 16)
    erased = features.clone()
    erased[..., max(0, row - radius) : row + radius, max(0, column - radius) : column + radius] = 0
    return erased


PERTURBATIONS: dict[str, Callable[[Tensor, Position], Tensor]] = {
    "shift by one": lambda features, _: features.roll(1, 3),
    "mirror": lambda features, _: features.flip(3),
    "swap near channels": lambda features, _: features.unflatten(1, (-1, 2)).flip(2).flatten(1, 2),
    "swap far channels": lambda features, _: features.flip(1),
    "lose a small object": _erase_patch,
}


def perturb_stages(stages: Sequence[Tensor], change: str) -> list[Tensor]:
    """Apply `PERTURBATIONS[change]` to each 1×C×h×w map of `stages`; a local one, at the last map's largest norm."""
    height, width = stages[-1].shape[2:]
    row, column = divmod(int(stages[-1][0].square().sum(0).argmax()), width)
    return [PERTURBATIONS[change](stage, ((row + 0.5) / height, (column + 0.5) / width)) for stage in stages]


def noticed(features: Tensor, kernel: int) -> pd.DataFrame:
    """Measure how sensitive each pooling is to each perturbation.

    Args:
        features: One 1×C×H×W feature map.
        kernel: The kernel size of group and max pooling.

    Returns:
        Poolings by perturbations: the descriptor's relative change, in percent of that without pooling.
    """

    def compute_distance(pooling: str, change: str) -> float:
        before = _compute_descriptors(features, pooling, kernel)
        after = _compute_descriptors(perturb_stages([features], change)[0], pooling, kernel)
        flat_before = torch.cat([descriptor.flatten() for descriptor in before])
        flat_after = torch.cat([descriptor.flatten() for descriptor in after])
        return float((flat_after - flat_before).norm() / flat_before.norm())

    poolings = ["none", "group", "max", "strip", "spatial", "channel", "global"]
    table = pd.DataFrame(
        {change: {name: compute_distance(name, change) for name in poolings} for change in PERTURBATIONS}
    )
    return 100 * table / table.loc["none"]


def pooled_maps(
    stages: Sequence[Tensor], kernels: Sequence[int] = (8, 4, 2), pooling: str = "group", change: str | None = None
) -> Chart:
    """Plot one channel of each feature map, before and after pooling.

    Args:
        stages: One image's four 1×C×h×w feature maps.
        kernels: The kernel sizes for C2 with C3, for C4 and for C5.
        pooling: A key of `POOLING_DESCRIPTIONS`.
        change: A key of `PERTURBATIONS`. It adds a row with the perturbation's effect on the pooled map.
    """
    row_labels = ["one channel,\nsquared", "pooled", "the change,\npooled"][: 3 if change else 2]
    height = 0.5 + 1.15 * len(row_labels)
    chart = Chart(7.2, height)
    chart.figure.clear()
    chart.figure.set_layout_engine("none")  # automatic layout would dominate the widget's redraw time
    margins = {"left": 0.14, "right": 0.87, "top": 1 - 0.45 / height, "bottom": 0.05 / height, "hspace": 0.06}
    chart.axes = chart.figure.subplots(len(row_labels), 4, gridspec_kw=margins, subplot_kw={"xticks": [], "yticks": []})
    perturbed = perturb_stages(stages, change) if change else []
    for index, (column, stage, kernel) in enumerate(zip(chart.axes.T, stages, align_kernels(kernels), strict=True)):
        channel = _select_channel(stage, stages[-1])
        maps = [stage[0, channel].square(), unpool_channel(stage, pooling, kernel, channel)]
        if change:
            maps.append((unpool_channel(perturbed[index], pooling, kernel, channel) - maps[1]).abs())
        for row, (axes, values) in enumerate(zip(column, maps, strict=True)):
            percentages = 100 * values / maps[min(row, 1)].max().clamp(min=1e-12)
            image = axes.imshow(percentages.numpy(), "magma", vmin=0, vmax=100)
        value_count = sum(map(torch.numel, _compute_descriptors(stage, pooling, kernel)))
        column[0].set_title(
            f"C{index + 2}: {'×'.join(map(str, stage.shape[1:]))}\n→ {value_count:,} values", fontsize=9
        )
    for axes, label in zip(chart.axes[:, 0], row_labels, strict=True):
        axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    colorbar = chart.figure.colorbar(image, chart.figure.add_axes((0.885, 0.08, 0.015, 0.72)))
    colorbar.set_label("% of the map's maximum" + ";\nthe change, of the pooled map's" * bool(change), fontsize=8)
    colorbar.ax.tick_params(labelsize=8)
    return chart


def unpool_channel(features: Tensor, pooling: str, kernel: int, channel: int) -> Tensor:
    """Return H×W: at each position of `channel` in the 1×C×H×W `features`, the pooled value that covers it."""
    pooled = _compute_descriptors(features, pooling, kernel)[0][0]
    height, width = features.shape[2:]
    if pooling in KERNEL_POOLINGS:
        return pooled[channel // kernel].repeat_interleave(kernel, 0).repeat_interleave(kernel, 1)[:height, :width]
    if pooling == "strip":  # the descriptor ends with the finest grid's row means, and then its column means
        grid = max(grid for grid in (1, 2, 4) if grid <= min(height, width))
        size = min(height, width) // grid
        return pooled[channel].view(-1)[-2 * grid * grid * size :].view(2, -1, grid)[0].repeat_interleave(size, 1)
    return pooled[channel, :height, :width]


def _compute_descriptors(features: Tensor, pooling: str, kernel: int) -> list[Tensor]:
    """Pool the squared features. Besides the library's poolings, "none" and "global" are accepted."""
    squared = features.square()
    if pooling == "none":
        return [squared]
    if pooling == "global":
        return [squared.mean((2, 3), keepdim=True)]
    return [descriptor for pool in POOLINGS[pooling] for descriptor in pool(squared, kernel)]


def _select_channel(features: Tensor, last_stage: Tensor) -> int:
    """Return the channel whose square correlates best with the first principal component of `last_stage`."""
    vectors = last_stage[0].flatten(1) - last_stage[0].mean((1, 2))[:, None]
    component = torch.linalg.svd(vectors, full_matrices=False).Vh[0]
    squares = F.adaptive_avg_pool2d(features[0].square(), (last_stage.shape[2], last_stage.shape[3])).flatten(1)
    return int(F.cosine_similarity(squares - squares.mean(1, keepdim=True), component[None]).abs().argmax())
