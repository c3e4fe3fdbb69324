"""The interface that evaluation, prediction, serialization and export need from any segmentation network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

BlockCaller = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]  # call(block, x): eager, compiled or checkpointed
DecisionRule = Literal["softmax", "sigmoid"]  # argmax; or the highest score above 0, and otherwise the background


def is_transformer(backbone: str) -> bool:
    """Return whether `backbone` names one of timm's plain vision transformers."""
    return backbone.startswith("vit_")


@dataclass(frozen=True)
class Architecture:
    """The description from which a network is rebuilt. Its fields are stored in every model file."""

    head: str  # "deeplab", "vit" or "ridge"
    backbone: str
    size: Annotated[int, Field(le=2048)]  # images are resized to size×size
    output_stride: int = 16
    rc: bool = False  # whether it has representation compensation modules
    rule: DecisionRule = "softmax"
    photo_options: dict[str, Any] = field(default_factory=dict)  # the `bands` and `photo_range` of its training data
    tile: Annotated[int, Field(ge=32)] | None = None  # the approximate tile size; None for whole images
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN  # of RGB in 0..1, as the backbone's weights expect
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    temperature: Annotated[float, Field(gt=0)] | None = None  # divides the logits; fitted on held-out images


@dataclass(frozen=True)
class ClassMap:
    """The class of each of a network's outputs."""

    ids: tuple[int, ...]  # the dataset's class ids
    names: tuple[str, ...]
    first: int  # the number of outputs after step 0
    has_background: bool = True  # if not, output 0 means "not yet known", and is never evaluated
    closed: bool = False  # no background and no class left to learn: output 0 is never predicted
    temperature_scales: tuple[tuple[int, float], ...] = ()  # (class id, temperature factor where it is predicted)
    class_tiles: tuple[tuple[int, int], ...] = ()  # (class id, tile size) where that is not the network's own

    def get_output_tiles(self) -> dict[int, int]:
        """Return `class_tiles` by output index."""
        return {self.ids.index(class_id): tile_size for class_id, tile_size in self.class_tiles}


class Network(nn.Module):
    """Base class of the networks. Output 0 is the background; the classes follow in training order."""

    has_frozen_prefix = False  # whether its first layers are never trained, so that their output may be cached
    default_temperature = 1.0  # used until a temperature is fitted

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    def normalize(self, images: Tensor) -> Tensor:
        """Standardize B×3×H×W uint8 `images`, as channels-last. It uses scalars, so nothing is copied to the device."""
        statistics = zip(images.float().unbind(1), self.architecture.mean, self.architecture.std, strict=True)
        channels = [(values - 255 * mean) / (255 * std) for values, mean, std in statistics]
        return torch.stack(channels, dim=3).permute(0, 3, 1, 2)

    def prefix(self, images: Tensor) -> Tensor:
        """Return the frozen first layers' output for B×3×size×size uint8 `images`."""
        raise NotImplementedError

    def encode(self, images: Tensor, prefix: Tensor | None = None) -> Tensor:
        """Return B×C×h×w features of B×3×size×size uint8 `images`, reusing `prefix` if it is given."""
        raise NotImplementedError

    def score(self, features: Tensor, images: Tensor) -> Tensor:
        """Return B×K×h×w class scores from the `features` of `images`. The caller upsamples them bilinearly."""
        raise NotImplementedError

    def convert_to_logits(self, scores: Tensor) -> Tensor:
        """Map `scores` monotonically to the scale that a softmax expects."""
        return scores

    def grow(self, count: int) -> None:
        """Add outputs for `count` new classes."""
        raise NotImplementedError

    def consolidate(self) -> None:
        """Prepare the weights for an incremental step."""

    def for_inference(self) -> "Network":
        """Return an equivalent network that is optimized for inference and cannot be trained."""
        return self.eval()
