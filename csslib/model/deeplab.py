"""DeepLab-v3, the paper's network: a ResNet and an ASPP decoder, in the form that MiB, PLOP and RCIL use."""

import operator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from csslib.model.encoder_decoder import EncoderDecoder
from csslib.model.network import Architecture, BlockCaller
from csslib.model.resnet import Encoder


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling: four dilated convolutions, plus global average pooling.

    Args:
        in_channels: The channels of the B×in_channels×h×w input.
        width: The channels of the B×width×h×w output, which is returned before its ReLU.
        rate: The smallest dilation. The others are twice and three times `rate`.
        input_relu: Whether the input still needs its ReLU.
    """

    def __init__(self, in_channels: int, width: int, rate: int, input_relu: bool = True) -> None:
        super().__init__()
        self.input_relu = input_relu
        convs = [nn.Conv2d(in_channels, width, 1, bias=False)]
        for dilation in (rate, 2 * rate, 3 * rate):
            convs.append(nn.Conv2d(in_channels, width, 3, padding=dilation, dilation=dilation, bias=False))
        self.branches = nn.ModuleList(nn.Sequential(conv, nn.BatchNorm2d(width)) for conv in convs)
        self.norm = nn.BatchNorm2d(width)  # of a sum, so not registered after a conv that it could be folded into
        self.mix = nn.Conv2d(4 * width, width, 1, bias=False)
        self.context = nn.Conv2d(in_channels, width, 1, bias=False)
        self.context_norm: nn.Module = nn.BatchNorm2d(width)
        self.context_mix = nn.Conv2d(width, width, 1, bias=False)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.xavier_normal_(module.weight, nn.init.calculate_gain("relu"))

    def forward(self, features: Tensor) -> Tensor:
        features = F.relu(features) if self.input_relu else features
        local = self.mix(F.relu(torch.cat([branch(features) for branch in self.branches], dim=1)))
        context = self.context(features.mean((2, 3), keepdim=True))
        if type(self.context_norm) is nn.BatchNorm2d and len(context) == 1:
            self.context_norm.eval()  # one value per channel has no batch statistics
        return self.norm(local + self.context_mix(F.relu(self.context_norm(context))))


class DeepLab(EncoderDecoder):
    """`encoder` with an ASPP decoder. Its feature maps are C2 to C5 and the decoder's output, before their ReLUs."""

    def __init__(self, architecture: Architecture, encoder: Encoder) -> None:
        width = min(256, encoder.channels[-1] // 2)
        rate = max(1, round(6 * architecture.size / architecture.output_stride / 32))  # 6 on the paper's 32×32 map
        super().__init__(architecture, encoder, ASPP(encoder.channels[-1], width, rate, encoder.is_resnet), width)

    def features(self, images: Tensor, call: BlockCaller = operator.call, prefix: Tensor | None = None) -> list[Tensor]:
        stages = self.encoder(call(self.normalize, images), call)
        return [*stages, call(self.decoder, stages[-1])]

    @staticmethod
    def activate(features: Tensor) -> Tensor:
        return torch.relu(features)

    def for_inference(self) -> EncoderDecoder:
        network = super().for_inference()
        self.fold_batch_norms(network.decoder)
        if self.encoder.is_resnet:  # other backbones may not register their layers in execution order
            self.fold_batch_norms(network.encoder)
        return network.requires_grad_(False).eval()

    def fold_batch_norms(self, root: nn.Module) -> None:
        """Fold, in place, each BatchNorm under `root` into the convolution that is registered just before it."""
        for module in list(root.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
                    setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(module, norm_name, nn.Identity())
