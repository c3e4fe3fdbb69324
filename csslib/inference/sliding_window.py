"""Upsampling and sliding-window inference in blocks of rows, so that memory does not grow with the image."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, groupby, product
from typing import NamedTuple

import torch
from torch import Tensor

from csslib.data.tiles import compute_tile_starts
from csslib.data.transforms import Box
from csslib.model.upsampling import upsample

MAX_BLOCK_VALUES = 2**22  # scores in memory at once, whatever the image's size
BATCH_SIZE = 8

type BoxScorer = Callable[[Sequence[Box]], Iterable[Tensor]]


class RowBlock(NamedTuple):
    """The scores of consecutive rows of an image: of all rows, unless the image is tiled."""

    scores: Tensor  # K×h×w, to be resized bilinearly to `size`
    size: tuple[int, int]
    top: int = 0

    @property
    def rows(self) -> slice:
        """The image's rows that this block covers."""
        return slice(self.top, self.top + self.size[0])

    def upsample_rows(self) -> Iterator["RowBlock"]:
        """Yield smaller blocks that have a score for each pixel."""
        height, width = self.size
        row_count = count_block_rows(len(self.scores), width)
        for index, rows in enumerate(upsample(self.scores, (height, self.scores.shape[2])).split(row_count, dim=1)):
            size = (rows.shape[1], width)
            yield RowBlock(upsample(rows, size), size, self.top + index * row_count)


def count_block_rows(num_classes: int, width: int) -> int:
    """Return the number of rows in a block of scores for an image of this `width`."""
    return max(1, MAX_BLOCK_VALUES // (num_classes * width))


def predict_outputs(scores: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the int16 argmax of K×h×w `scores` after bilinear resizing to `size`."""
    if not scores.is_cpu:
        return torch.cat([part.scores.max(0).indices.short() for part in RowBlock(scores, size).upsample_rows()])
    candidates = find_candidate_outputs(scores) if scores.shape[1:] != size else torch.arange(len(scores))
    parts = RowBlock(scores if len(candidates) == len(scores) else scores[candidates], size).upsample_rows()
    return torch.cat([_select_argmax(part.scores, candidates) for part in parts])


def find_candidate_outputs(scores: Tensor) -> Tensor:
    """Return the outputs that may be the argmax somewhere after bilinear resizing of K×...×h×w `scores`.

    Between four grid points, an output can only be the argmax if its maximum reaches every other output's minimum.
    """
    highest = lowest = scores
    for axis in (-2, -1):
        if (length := scores.shape[axis] - 1) > 0:
            highest = highest.narrow(axis, 0, length).maximum(highest.narrow(axis, 1, length))
            lowest = lowest.narrow(axis, 0, length).minimum(lowest.narrow(axis, 1, length))
    return (~((highest - lowest.amax(0)).flatten(1).amax(1) < 0)).nonzero()[:, 0]


def _select_argmax(scores: Tensor, outputs: Tensor) -> Tensor:
    """Return `outputs[scores.argmax(0)]` for ascending `outputs`, in operations that a CPU vectorizes."""
    is_lower = (scores.amax(0) - scores).sign_()
    return torch.add(outputs[:, None, None].to(scores.dtype), is_lower, alpha=2**15, out=is_lower).amin(0).short()


class SlidingWindow:
    """The scores of one image's overlapping tiles, blended linearly across each overlap.

    It scores only the tiles under the requested pixels, and keeps only those of the last request.

    Args:
        size: The image's height and width.
        tile_size: The approximate height and width of a tile, in the image's pixels; None for one tile.
        score_boxes: Returns K×h×w scores for each of some tiles.
    """

    def __init__(self, size: Sequence[int], tile_size: int | None, score_boxes: BoxScorer) -> None:
        self.axes = [compute_tile_starts(length, tile_size) for length in size]
        self.score_boxes = score_boxes
        self._scores: dict[Box, Tensor] = {}

    def list_boxes(self, rows: Tensor, columns: Tensor) -> list[Box]:
        """Return the tiles that cover any of these ascending `rows` and `columns`, row by row."""
        (tops, height), (lefts, width) = self.axes
        row_tiles, column_tiles = self._find_tile_ranges(rows, columns)
        return [(*corner, height, width) for corner in product(tops[row_tiles].tolist(), lefts[column_tiles].tolist())]

    def blend(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the K×len(rows)×len(columns) scores at these ascending pixel coordinates."""
        boxes = self.list_boxes(rows, columns)
        self._scores = {box: self._scores[box] for box in boxes if box in self._scores}
        for batch in batched([box for box in boxes if box not in self._scores], BATCH_SIZE, strict=False):
            self._scores.update(zip(batch, self.score_boxes(batch), strict=True))
        tile_rows = groupby(boxes, key=lambda box: box[0])
        scores = torch.cat([torch.cat([self._scores[box] for box in row], 2) for _, row in tile_rows], 1)
        ranges = self._find_tile_ranges(rows, columns)
        for axis, pixels, (starts, extent), tiles in zip((1, 2), (rows, columns), self.axes, ranges, strict=True):
            grid_size = self._scores[boxes[0]].shape[axis]
            scores = blend_scores(scores, axis, *compute_blend_weights(pixels, starts[tiles], extent, grid_size))
        return scores

    def _find_tile_ranges(self, rows: Tensor, columns: Tensor) -> list[slice]:
        return [
            slice(int((starts + extent <= pixels[0]).sum()), int((starts <= pixels[-1]).sum()))
            for pixels, (starts, extent) in zip((rows, columns), self.axes, strict=True)
        ]


def merge_scales(scores: Sequence[Tensor], output_groups: Sequence[Sequence[int]]) -> Tensor:
    """Combine a model's passes at several tile sizes.

    An output of a later pass keeps its margin over the first pass's outputs, whose order is unchanged.

    Args:
        scores: Each pass's K×... scores of the same pixels.
        output_groups: The outputs that each pass predicts.

    Returns:
        K×... scores.
    """
    merged, *others = scores
    if not others:
        return merged
    base_outputs = torch.tensor(output_groups[0], device=merged.device)
    best = merged.index_select(0, base_outputs).amax(0)
    rows = list(merged.unbind(0))
    for fine, outputs in zip(others, output_groups[1:], strict=True):
        offset = best - fine.index_select(0, base_outputs).amax(0)
        for output in outputs:
            rows[output] = fine[output] + offset
    return torch.stack(rows)


def compute_blend_weights(pixels: Tensor, starts: Tensor, extent: int, grid_size: int) -> tuple[Tensor, Tensor]:
    """Compute how pixels are interpolated from the tiles' scores, along one axis.

    A pixel takes two scores from the last tile that covers it, as in bilinear resizing, and two from the previous
    tile, whose weight falls to 0 across their overlap.

    Args:
        pixels: N pixel coordinates.
        starts: The first pixel of each tile.
        extent: A tile's length in pixels.
        grid_size: A tile's length in scores.

    Returns:
        N×4 indices into the tiles' concatenated scores, and their N×4 weights.
    """
    last = (pixels[:, None] >= starts).sum(1) - 1
    previous = (last - 1).clamp(min=0)
    end = starts[previous] + extent
    previous_weight = ((end - pixels - 0.5) / (end - starts[last]).clamp(min=1)).clamp(0, 1) * (last > 0)
    tiles = torch.stack([previous, last], 1)
    tile_weights = torch.stack([previous_weight, 1 - previous_weight], 1)
    positions = ((pixels[:, None] - starts[tiles] + 0.5) * grid_size / extent - 0.5).clamp(0, grid_size - 1)
    lower = positions.long()
    fractions = positions - positions.floor()
    indices = torch.cat([lower, (lower + 1).clamp(max=grid_size - 1)], 1) + grid_size * tiles.repeat(1, 2)
    return indices, torch.cat([tile_weights * (1 - fractions), tile_weights * fractions], 1)


def blend_scores(scores: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    """Resample `axis` 1 or 2 of K×h×w `scores` with the N×4 `indices` and `weights` of `compute_blend_weights`."""
    indices = indices.to(scores.device)
    weights = (weights[:, :, None] if axis == 1 else weights).to(scores.device)
    first, second, third, fourth = (scores.index_select(axis, indices[:, i]) * weights[:, i] for i in range(4))
    return first + second + third + fourth
