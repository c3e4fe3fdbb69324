"""A frozen backbone with a linear head on each patch and its context."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from csslib.model.edge_upsampling import upsample_along_edges
from csslib.model.network import Architecture, Network
from csslib.model.upsampling import upsample
from csslib.runtime.threads import apply_in_chunks

MAX_CHANNELS = 768  # a wider map is projected at random to this, which bounds the Gram matrix
RANDOM_FEATURES = 1024  # fixed non-linear functions of the context (ACIL's expansion); fewer for a narrow encoder
ATTENTION_SCALE = 10.0  # the inverse temperature on cosines, when a patch is averaged with similar ones
CPU_PIXELS = 250_000  # a CPU is faster on batches of at most this many pixels, which stay in its cache


class RidgeNetwork(Network):
    """The network that `ridge` fits, on the backbone `encoder`, all of which is frozen."""

    has_frozen_prefix = True
    default_temperature = 0.14  # its scores lie near 0..1

    def __init__(self, architecture: Architecture, encoder: nn.Module) -> None:
        super().__init__(architecture)
        self.encoder = encoder.requires_grad_(False).eval()
        channels: list[int] = encoder.channels[2:]  # type: ignore[assignment, index]
        self.narrow = nn.ModuleList(
            nn.Conv2d(count, MAX_CHANNELS, 1, bias=False) if count > MAX_CHANNELS else nn.Identity()
            for count in channels
        ).requires_grad_(False)
        self.widths = [min(count, MAX_CHANNELS) for count in channels]
        context = 2 * self.widths[1]
        random_count = min(RANDOM_FEATURES, 4 * context)
        self.expansion = nn.Buffer(torch.randn(context, random_count) / random_count**0.5)
        self.weight: Tensor = nn.Buffer(torch.zeros(sum(self.widths) + context + random_count + 1, 1))

    def train(self, mode: bool = True) -> "RidgeNetwork":
        """BatchNorm's statistics never change."""
        return super().train(False)

    def prefix(self, images: Tensor) -> Tensor:
        """Return the last two feature maps of `images`, normalized and concatenated, in float16."""
        return apply_in_chunks(self._encode, 1, images).half()

    def encode(self, images: Tensor, prefix: Tensor | None = None) -> Tensor:
        return self.prefix(images) if prefix is None else prefix

    def _encode(self, images: Tensor) -> Tensor:
        maps = self.encoder(self.normalize(images))[2:]
        earlier, last = (narrow(values).float() for narrow, values in zip(self.narrow, maps, strict=True))
        if earlier.shape[2:] != last.shape[2:]:
            earlier = upsample(earlier, last.shape[2:])
        return torch.cat([F.normalize(earlier), F.normalize(last)], 1)

    def describe(self, features: Tensor) -> Tensor:
        """Return the head's B×hw×D input for B×C×h×w `features`: each patch, its context, their expansion and a 1."""
        with torch.autocast(features.device.type, enabled=False):
            maps = features.float().contiguous(memory_format=torch.channels_last)
            patches = maps.flatten(2).mT
            last = patches[:, None, :, self.widths[0] :]
            neighborhood = F.avg_pool2d(maps[:, self.widths[0] :], 3, 1, 1).flatten(2).mT
            attended = F.scaled_dot_product_attention(last, last, last, scale=ATTENTION_SCALE)[:, 0]
            context = torch.cat([F.normalize(neighborhood, dim=2), F.normalize(attended, dim=2)], 2)
            return torch.cat([patches, context, (context @ self.expansion).abs(), torch.ones_like(patches[..., :1])], 2)

    def score(self, features: Tensor, images: Tensor) -> Tensor:
        return apply_in_chunks(self._score, max(1, CPU_PIXELS // self.architecture.size**2), features, images)

    def _score(self, features: Tensor, images: Tensor) -> Tensor:
        return self.score_descriptions(self.describe(features), features.shape[2:], images)

    def score_descriptions(self, descriptions: Tensor, grid: Sequence[int], images: Tensor) -> Tensor:
        """Return `score` from the B×hw×D result of `describe`, for a feature map of the size `grid`."""
        with torch.autocast(descriptions.device.type, enabled=False):
            return upsample_along_edges((descriptions @ self.weight).mT.unflatten(2, grid), images)

    def grow(self, count: int) -> None:
        self.weight = F.pad(self.weight, (0, count))
