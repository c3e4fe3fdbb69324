"""Vision transformers as encoders, and the network that fine-tunes the last blocks of one."""

import operator
from collections.abc import Callable
from typing import cast

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from csslib.model.edge_upsampling import upsample_along_edges
from csslib.model.encoder_decoder import EncoderDecoder
from csslib.model.network import Architecture, BlockCaller
from csslib.model.resnet import Encoder

TRAINED_BLOCKS = 4
DECODER_WIDTH = 128


class VitEncoder(Encoder):
    """Wraps timm's `vit`. A feature map is a block's patch tokens after the final norm, reshaped to B×C×h×w."""

    def __init__(self, vit: VisionTransformer) -> None:
        super().__init__()
        self.vit = vit
        self.channels = [vit.embed_dim] * 4

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature map after each quarter of the blocks, for normalized B×3×H×W `images`."""
        indices = [len(self.vit.blocks) * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
        maps = self.vit.forward_intermediates(images, indices=indices, norm=True, intermediates_only=True)
        return cast(list[Tensor], maps)

    def embed_patches(self, images: Tensor) -> Tensor:
        """Return the first block's B×N×C input tokens, for normalized B×3×H×W `images`."""
        return self.vit.norm_pre(self.vit._pos_embed(self.vit.patch_embed(images)))

    def get_blocks(self) -> list[Callable[[Tensor], Tensor]]:
        """Return the blocks, each as a function of B×N×C tokens."""
        return list(self.vit.blocks)

    def run_frozen_blocks(self, images: Tensor) -> Tensor:
        """Return the B×N×C tokens before the last TRAINED_BLOCKS blocks, for normalized B×3×H×W `images`."""
        tokens = self.embed_patches(images)
        for block in self.get_blocks()[:-TRAINED_BLOCKS]:
            tokens = block(tokens)
        return tokens

    def run_trained_blocks(self, tokens: Tensor, call: BlockCaller) -> list[Tensor]:
        """Return the feature map after each of the last TRAINED_BLOCKS blocks, from their B×N×C input `tokens`."""
        feature_maps = []
        for block in self.get_blocks()[-TRAINED_BLOCKS:]:
            tokens = call(block, tokens)
            patches = self.vit.norm(tokens[:, self.vit.num_prefix_tokens :])
            feature_maps.append(patches.unflatten(1, self.vit.patch_embed.grid_size).permute(0, 3, 1, 2))
        return feature_maps


class ResidualDecoder(nn.Module):
    """Adds a 3×3 convolutional residual to B×channels×h×w features. It starts at zero, which preserves them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(channels, DECODER_WIDTH, 1)
        self.mix = nn.Conv2d(DECODER_WIDTH, DECODER_WIDTH, 3, padding=1)
        self.widen = nn.Conv2d(DECODER_WIDTH, channels, 1, bias=False)
        nn.init.zeros_(self.widen.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.widen(nn.functional.gelu(self.mix(self.narrow(features))))


class VitSegmenter(EncoderDecoder):
    """Trains `encoder`'s last four blocks, whose outputs are its feature maps. The earlier blocks are frozen."""

    has_frozen_prefix = True
    default_temperature = 0.6  # edge-aware averaging makes it underconfident
    encoder: VitEncoder

    def __init__(self, architecture: Architecture, encoder: VitEncoder) -> None:
        super().__init__(architecture, encoder, ResidualDecoder(encoder.channels[-1]), encoder.channels[-1])
        encoder.requires_grad_(False).vit.blocks[-TRAINED_BLOCKS:].requires_grad_(True)

    @torch.no_grad()
    def prefix(self, images: Tensor) -> Tensor:
        return self.encoder.run_frozen_blocks(self.normalize(images))

    def features(self, images: Tensor, call: BlockCaller = operator.call, prefix: Tensor | None = None) -> list[Tensor]:
        feature_maps = self.encoder.run_trained_blocks(self.prefix(images) if prefix is None else prefix, call)
        return [*feature_maps, call(self.decoder, feature_maps[-1])]

    @staticmethod
    def activate(features: Tensor) -> Tensor:
        """Return `features` unchanged: a transformer has no activation after its blocks."""
        return features

    def score(self, features: Tensor, images: Tensor) -> Tensor:
        """Patches are coarse, so the class probabilities are upsampled along the edges of `images`."""
        logits = self.classifier(features)
        return upsample_along_edges(logits.softmax(1) if self.architecture.rule == "softmax" else logits, images)

    def convert_to_logits(self, scores: Tensor) -> Tensor:
        return scores.clamp(min=1e-12).log() if self.architecture.rule == "softmax" else scores
