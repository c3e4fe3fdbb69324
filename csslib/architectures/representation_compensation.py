"""DeepLab with RCIL's representation compensation (RC) modules."""

import copy
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from csslib.model.deeplab import ASPP, DeepLab
from csslib.model.network import Architecture
from csslib.model.resnet import Encoder


class RCModule(nn.Module):
    """Two copies of a conv + BatchNorm `branch`. After step 0, `past` is frozen and `present` is trained."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.past: Any = branch  # indexing an nn.Sequential loses its layers' types
        self.present: Any = copy.deepcopy(branch)

    def forward(self, features: Tensor) -> Tensor:
        """Mix the branches' outputs for B×C×h×w `features`: at random in training, and equally in evaluation."""
        past = self.past(features)
        present = self.present(features)
        if not self.training:
            return (past + present) / 2
        draw = torch.rand(past.shape[1], 1, 1, device=past.device)  # a channel takes one, the other or half of each
        weight = ((draw < 0.33) + 0.5 * (draw >= 0.66)).to(past.dtype)
        return weight * past + (1 - weight) * present

    @torch.no_grad()
    def merge_branches(self) -> nn.Conv2d:
        """Return one convolution that equals the module in evaluation mode."""
        past, present = (fuse_conv_bn_eval(branch[0], branch[1]) for branch in (self.past.eval(), self.present.eval()))
        past.weight.lerp_(present.weight, 0.5)
        past.bias.lerp_(present.bias, 0.5)
        return past

    @torch.no_grad()
    def consolidate(self) -> None:
        """Merge both branches into `past` and freeze it. Its BatchNorm then only holds the bias."""
        merged = self.merge_branches()
        conv, norm = self.past
        conv.weight.copy_(merged.weight)
        norm.reset_running_stats()
        norm.weight.fill_((1 + norm.eps) ** 0.5)
        norm.bias.copy_(merged.bias)
        self.past.requires_grad_(False)


class RCDeepLab(DeepLab):
    """Duplicates one 3×3 convolution of each ResNet block with its weights, and each ASPP branch with new weights."""

    decoder: ASPP

    def __init__(self, architecture: Architecture, encoder: Encoder) -> None:
        super().__init__(architecture, encoder)
        for block in list(encoder.modules()):
            if encoder.is_resnet and isinstance(block, BasicBlock | Bottleneck):
                conv, norm = ("conv2", "bn2") if isinstance(block, Bottleneck) else ("conv1", "bn1")
                setattr(block, conv, RCModule(nn.Sequential(getattr(block, conv), getattr(block, norm))))
                setattr(block, norm, nn.Identity())
        for index, branch in enumerate(self.decoder.branches):
            module = RCModule(branch)
            nn.init.xavier_normal_(module.present[0].weight, nn.init.calculate_gain("relu"))
            self.decoder.branches[index] = module

    def consolidate(self) -> None:
        for module in self.modules():
            if isinstance(module, RCModule):
                module.consolidate()

    def fold_batch_norms(self, root: nn.Module) -> None:
        for name, module in list(root.named_modules()):
            if isinstance(module, RCModule):
                root.set_submodule(name, module.merge_branches())
        super().fold_batch_norms(root)
