"""Encoders from backbone names: the tiny ResNet, and timm's ResNets, vision transformers and other models."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import timm
import torch
import torch.nn.functional as F
from timm.models.eva import Eva
from timm.models.resnet import BasicBlock, downsample_conv
from timm.models.vision_transformer_relpos import VisionTransformerRelPos
from torch import Tensor, nn

from csslib.architectures.pretrained import create_timm_model, get_pretrained_config
from csslib.errors import UserError
from csslib.model.network import BlockCaller, is_transformer
from csslib.model.resnet import Encoder, ResNetEncoder
from csslib.model.upsampling import upsample
from csslib.model.vit import VitEncoder

TINY_CHANNELS = (16, 32, 48, 64)


class RotaryVitEncoder(VitEncoder):
    """For timm's `Eva` class, as in DINOv3, whose blocks also take a rotary position embedding."""

    vit: Any  # timm types its optional submodules as Tensor | Module

    def embed_patches(self, images: Tensor) -> Tensor:
        return self.vit.norm_pre(self.vit._pos_embed(self.vit.patch_embed(images))[0])

    def get_blocks(self) -> list[Callable[[Tensor], Tensor]]:
        rope = self.vit.rope.get_embed(shape=self.vit.patch_embed.grid_size) if self.vit.rope else None
        embeddings: Any = rope if self.vit.rope_mixed else [rope] * len(self.vit.blocks)
        return [partial(block, rope=embedding) for block, embedding in zip(self.vit.blocks, embeddings, strict=True)]


class RelativePositionVitEncoder(VitEncoder):
    """For timm's `VisionTransformerRelPos` class, whose blocks may share a relative position bias."""

    vit: Any

    def embed_patches(self, images: Tensor) -> Tensor:
        tokens = self.vit.patch_embed(images)
        if self.vit.cls_token is None:
            return tokens
        return torch.cat([self.vit.cls_token.expand(tokens.shape[0], -1, -1), tokens], 1)

    def get_blocks(self) -> list[Callable[[Tensor], Tensor]]:
        bias = self.vit.shared_rel_pos.get_bias() if self.vit.shared_rel_pos else None
        return [partial(block, shared_rel_pos=bias) for block in self.vit.blocks]


class FeatureMapEncoder(Encoder):
    """The last four feature maps of a timm `features_only` model, such as ConvNeXt, Swin or MobileNet.

    Few of these can dilate. So the last map is upsampled to `output_stride` instead, and concatenated with the earlier
    maps of at least that stride.

    Args:
        backbone: The timm model.
        output_stride: The smallest stride of the maps that are concatenated.
        fixed_size: The only input size that `backbone` accepts, to which other crops are resized; or None.
    """

    def __init__(self, backbone: nn.Module, output_stride: int, fixed_size: int | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.fixed_size = fixed_size
        self.default_size = cast(dict, backbone.pretrained_cfg)["input_size"][-1]
        self.is_channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
        info = cast(timm.models.FeatureInfo, backbone.feature_info)
        channels = cast(list[int], info.channels())
        strides = cast(list[int], info.reduction())
        last = len(strides) - 1
        self.indices = [max(0, last - distance) for distance in (3, 2, 1)]  # repeats the first if there are too few
        self.fused_indices = [i for i, stride in enumerate(strides) if output_stride <= stride < strides[-1]] + [last]
        self.channels = [channels[i] for i in self.indices] + [sum(channels[i] for i in self.fused_indices)]

    def forward(self, images: Tensor, call: BlockCaller = operator.call) -> list[Tensor]:
        if self.fixed_size:
            images = upsample(images, (self.fixed_size, self.fixed_size))
        try:
            outputs = call(self.backbone, images)
        except AssertionError as error:  # timm's check of the input's size
            raise UserError(
                f"The backbone does not accept {images.shape[2]}×{images.shape[3]} pixels. Set size and crop to its "
                f"default input size, {self.default_size}. {error}"
            ) from error
        maps = [features.permute(0, 3, 1, 2) if self.is_channels_last else features for features in outputs]
        size = maps[self.fused_indices[0]].shape[2:]
        fused = [upsample(F.group_norm(maps[i], 1), size) for i in self.fused_indices]  # stages differ widely in scale
        return [*(maps[i] for i in self.indices), torch.cat(fused, 1)]


def build_encoder(backbone: str, size: int, output_stride: int, pretrained: bool | str) -> Encoder:
    """Build the encoder of a network.

    Args:
        backbone: "tiny", or a timm model name with an optional weights tag.
        size: The input's height and width at prediction.
        output_stride: Input pixels per pixel of the last feature map. A `vit_` model uses its patch size instead.
        pretrained: Whether to load timm's weights, or the path of a checkpoint.

    Returns:
        A module from normalized B×3×H×W images to four B×C×h×w feature maps.
    """
    if backbone == "tiny":
        return _build_tiny_encoder(output_stride)
    if is_transformer(backbone):
        vit = create_timm_model(backbone, pretrained, img_size=size)
        if size % (patch_size := vit.patch_embed.patch_size[0]):
            raise UserError(f"size must be a multiple of {patch_size} for {backbone}, not {size}.")
        classes = {Eva: RotaryVitEncoder, VisionTransformerRelPos: RelativePositionVitEncoder}
        return classes.get(type(vit), VitEncoder)(vit)
    if output_stride not in (8, 16, 32):
        raise UserError(f"output_stride must be 8, 16 or 32 for {backbone}, not {output_stride}.")
    if timm.models.is_model_in_modules(backbone, ["resnet"]):
        resnet = create_timm_model(backbone, pretrained, output_stride=output_stride)
        stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        stages = [resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4]
        return ResNetEncoder(stem, stages, [info["num_chs"] for info in resnet.feature_info[1:]])
    fixed_size = size if get_pretrained_config(backbone).fixed_input_size else None
    model = create_timm_model(backbone, pretrained, features_only=True, img_size=fixed_size)
    return FeatureMapEncoder(model, output_stride, fixed_size)


def _build_tiny_encoder(output_stride: int) -> ResNetEncoder:
    """Build one residual block per stage. Like DeepLab, it dilates instead of striding past `output_stride`."""
    in_channels = TINY_CHANNELS[0]
    stem = nn.Sequential(nn.Conv2d(3, in_channels, 3, 2, 1, bias=False), nn.BatchNorm2d(in_channels), nn.ReLU())
    total_stride = 2
    dilation = 1
    stages = []
    for index, channels in enumerate(TINY_CHANNELS):
        stride = 2 if index and total_stride < output_stride else 1
        dilation *= 2 if index and stride == 1 else 1
        shortcut = downsample_conv(in_channels, channels, 1, stride) if index else None
        stages.append(nn.Sequential(BasicBlock(in_channels, channels, stride, shortcut, dilation=dilation)))
        in_channels = channels
        total_stride *= stride
    return ResNetEncoder(stem, stages, list(TINY_CHANNELS))
