"""Wide 3×3 convolutions with a third of the multiplications (Lavin and Gray, 2016), for CPUs without bfloat16.

Hand-written because it is timed at 1.4 times torch's best layout at the `laptop` preset: see docs/performance.md.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # where the polynomials are evaluated; small ones lose few digits
TILE_SIZES = (2, 3, 4, 6)  # outputs along a tile's side
MEMORY_COST = 60  # of writing a transformed value and reading it back, in multiplications
MIN_CHANNELS = 64  # channels


class WinogradConv(nn.Conv2d):
    """Equals nn.Conv2d to five digits, and falls back to it wherever that is cheaper."""

    def forward(self, features: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not features.is_cpu:
            return super().forward(features)
        training = torch.is_grad_enabled() and self.weight.requires_grad
        tile = choose_tile_size(features.shape, self.out_channels, self.dilation[0], training)
        if tile is None:
            return super().forward(features)
        outputs = convolve(features, self.weight, self.dilation[0], tile)
        return outputs if self.bias is None else outputs.add_(self.bias[:, None, None])


def set_winograd(network: nn.Module, enabled: bool) -> None:
    """Convert each size-preserving 3×3 convolution of `network` if `enabled`, or else back. Weights are unchanged."""
    for conv in network.modules():
        if isinstance(conv, nn.Conv2d) and type(conv) in (nn.Conv2d, WinogradConv):
            geometry = (conv.kernel_size, conv.stride, conv.padding, conv.groups, conv.padding_mode)
            is_supported = (
                geometry == ((3, 3), (1, 1), conv.dilation[:1] * 2, 1, "zeros") and conv.padding == conv.dilation
            )
            conv.__class__ = (
                WinogradConv if enabled and is_supported and conv.in_channels >= MIN_CHANNELS else nn.Conv2d
            )


def convolve(features: Tensor, weight: Tensor, dilation: int, tile: int) -> Tensor:
    """Convolve B×C×H×W `features` with an O×C×3×3 `weight`, in `tile`×`tile` output tiles. Returns B×O×H×W."""
    batch, channels, height, width = features.shape
    outputs = len(weight)
    side = tile + 2
    row_input, row_output = _build_axis_transforms(height, dilation, tile, features.dtype)
    column_input, column_output = _build_axis_transforms(width, dilation, tile, features.dtype)
    rows = len(row_input) // side
    columns = len(column_input) // side
    tiles = _multiply_batched(row_input, features.permute(0, 2, 3, 1).reshape(batch, height, -1))
    tiles = _multiply_batched(column_input, tiles.view(-1, width, channels)).view(
        batch, side, rows, side, columns, channels
    )
    tiles = tiles.permute(1, 3, 0, 2, 4, 5).reshape(side**2, -1, channels)
    kernel = _build_vandermonde(side, 3).to(weight.dtype)
    kernels = _multiply_batched(torch.kron(kernel, kernel), weight.permute(0, 2, 3, 1).reshape(outputs, 9, channels))
    products = kernels.transpose(0, 1).bmm(tiles.mT).mT.view(side, side, batch, rows, columns, outputs)
    products = _multiply_batched(column_output, products.permute(2, 0, 3, 1, 4, 5).reshape(-1, side * columns, outputs))
    products = _multiply_batched(row_output, products.view(batch, side * rows, -1))
    return products.view(batch, height, width, outputs).permute(0, 3, 1, 2)


@lru_cache(maxsize=256)
def choose_tile_size(shape: torch.Size, outputs: int, dilation: int, training: bool) -> int | None:
    """Return the cheapest tile size for a B×C×H×W input, or None where direct convolution is cheaper."""
    batch, channels, height, width = shape
    taps = [size + 2 * max(0, size - dilation) for size in (height, width)]  # those that miss the padding
    direct = batch * taps[0] * taps[1] * channels * outputs
    costs: dict[int | None, float] = {None: direct * (1.4 if training else 1)}  # its backward pass is the slower
    for tile in TILE_SIZES:
        padded_height, padded_width = (
            (tile + 2) * len(_get_tile_starts(size, dilation, tile)) for size in (height, width)
        )
        transforms = (
            batch * (channels + outputs) * padded_height * (height * width + padded_width * (width + MEMORY_COST))
        )
        kernels = channels * outputs * MEMORY_COST * (tile + 2) ** 3 / 7  # cubed: larger ones fall out of the cache
        costs[tile] = transforms + kernels + batch * padded_height * padded_width * channels * outputs
    return min(costs, key=costs.__getitem__)


def _multiply_batched(matrix: Tensor, stack: Tensor) -> Tensor:
    return matrix.expand(len(stack), -1, -1).bmm(stack)  # `@` would copy the stack


def _get_tile_starts(size: int, dilation: int, tile: int) -> list[int]:
    """A dilated convolution is an ordinary one on each of `dilation` interleaved grids."""
    return [start for grid in range(dilation) for start in range(grid, size, dilation * tile)]


def _build_vandermonde(side: int, terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at `side` points, the last of them infinity."""
    powers = torch.tensor(POINTS[: side - 1], dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([powers, F.one_hot(torch.tensor([terms - 1]))])


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _build_axis_transforms(size: int, dilation: int, tile: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Along one axis, the matrices that cut, pad and transform the input, and that put the output together."""
    indices = torch.tensor(_get_tile_starts(size, dilation, tile))[:, None] + dilation * torch.arange(-1, tile + 1)
    selection = (indices[..., None] == torch.arange(size)).double()
    input_transform = torch.einsum("ap,tan->ptn", _build_vandermonde(tile + 2, tile + 2).inverse(), selection)
    output_transform = torch.einsum("pa,tan->npt", _build_vandermonde(tile + 2, tile), selection[:, 1:-1])
    return input_transform.flatten(0, 1).to(dtype), output_transform.flatten(1).to(dtype)
