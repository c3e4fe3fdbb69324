"""An encoder, a decoder and an expandable classifier (eq. 1): what every gradient method trains."""

import copy
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from csslib.model.network import Architecture, BlockCaller, Network
from csslib.model.upsampling import upsample


@dataclass
class Output:
    """What a loss may read from one network's forward pass."""

    stages: list[Tensor]  # the encoder's four feature maps, such as C2 to C5, each B×C×h×w and before its activation
    decoded: Tensor  # the decoder's output, B×C×h×w and before its activation
    coarse: Tensor  # B×K×h×w logits, at the decoder's size
    logits: Tensor  # B×K×H×W logits, at the labels' size
    activate: Callable[[Tensor], Tensor]  # the activation that the network applies to those feature maps


class EncoderDecoder(Network):
    """Subclasses supply `features` and `activate`. The classifier starts with one output, for the background."""

    def __init__(self, architecture: Architecture, encoder: nn.Module, decoder: nn.Module, width: int) -> None:
        super().__init__(architecture)
        self.encoder = encoder
        self.decoder = decoder
        self.classifier = nn.Conv2d(width, 1, 1)

    def features(self, images: Tensor, call: BlockCaller = operator.call, prefix: Tensor | None = None) -> list[Tensor]:
        """Return the encoder's four feature maps and the decoder's, for B×3×H×W uint8 `images`."""
        raise NotImplementedError

    @staticmethod
    def activate(features: Tensor) -> Tensor:
        """Apply the activation that follows each stage and the decoder to `features`."""
        raise NotImplementedError

    def forward(self, images: Tensor, size: Sequence[int] | None = None) -> Output:
        """Run on B×3×H×W uint8 `images`. The logits have `size`, by default the images' own."""
        return self.classify(self.features(images), size or images.shape[2:])

    def classify(self, features: list[Tensor], size: Sequence[int]) -> Output:
        """Finish a forward pass from the result of `features`. The logits have `size`."""
        *stages, decoded = features
        low_res_logits = self.classifier(self.activate(decoded))
        return Output(stages, decoded, low_res_logits, upsample(low_res_logits, size), self.activate)

    def encode(self, images: Tensor, prefix: Tensor | None = None) -> Tensor:
        return self.features(images, prefix=prefix)[-1]

    def score(self, features: Tensor, images: Tensor) -> Tensor:
        return self.classifier(self.activate(features))

    def get_backbone_channels(self) -> int:
        """Return the channel count of the encoder's last feature map."""
        return cast(Sequence[int], self.encoder.channels)[-1]

    def classifier_rows(self) -> tuple[Tensor, Tensor]:
        """Return the classifier as a linear layer: K×C weights and K biases, in float32."""
        return self.classifier.weight.flatten(1).float(), self.classifier.get_parameter("bias").float()

    @torch.no_grad()
    def grow(self, count: int) -> None:
        """Add `count` randomly initialized outputs."""
        old = self.classifier
        new = nn.Conv2d(old.in_channels, old.out_channels + count, 1, device=old.weight.device)
        new.weight[: old.out_channels] = old.weight
        new.get_parameter("bias")[: old.out_channels] = old.get_parameter("bias")
        self.classifier = new

    @torch.no_grad()
    def share_background(self, count: int) -> None:
        """MiB's initialization: the background and the last `count` outputs split the background's probability."""
        weight = self.classifier.weight
        bias = self.classifier.get_parameter("bias")
        if not 0 <= count < len(weight):
            raise ValueError(
                f"count must be from 0 to {len(weight) - 1}, the number of foreground outputs, not {count}."
            )
        first_new = len(weight) - count
        weight[first_new:] = weight[0]
        bias[0] -= math.log(count + 1)
        bias[first_new:] = bias[0]

    def start_training(self, freeze_statistics: bool) -> None:
        """Set training mode, except for BatchNorm under `freeze_statistics` or with frozen weights."""
        self.train()
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.train(not freeze_statistics and module.weight.requires_grad)

    def for_inference(self) -> "EncoderDecoder":
        return copy.deepcopy(self).requires_grad_(False).eval()
