"""ResNet encoders, which return the feature maps C2 to C5 before their ReLUs."""

import operator

from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from csslib.model.network import BlockCaller

BLOCKS_PER_CALL = 3  # more blocks fuse better when compiled, but take longer to compile


class Encoder(nn.Module):
    """Base class of backbones: `forward` maps normalized B×3×H×W images to four B×C×h×w maps with these `channels`."""

    channels: list[int]
    is_resnet = False


class ResNetEncoder(Encoder):
    """A `stem` and four `stages` of timm's residual blocks, whose outputs have these `channels`."""

    is_resnet = True

    def __init__(self, stem: nn.Module, stages: list[nn.Sequential], channels: list[int]) -> None:
        super().__init__()
        self.stem = stem
        self.stages = nn.ModuleList(stages)
        self.channels = channels
        for stage in stages:  # each stage's last ReLU moves to the start of the next stage
            setattr(stage[-1], "act3" if isinstance(stage[-1], Bottleneck) else "act2", nn.Identity())
        for stage in stages[1:]:
            stage[0] = nn.Sequential(nn.ReLU(), stage[0])

    def forward(self, images: Tensor, call: BlockCaller = operator.call) -> list[Tensor]:
        features = call(self.stem, images)
        feature_maps = []
        for stage in self.stages:
            blocks = list(stage.children())
            for start in range(0, len(blocks), BLOCKS_PER_CALL):
                features = call(nn.Sequential(*blocks[start : start + BLOCKS_PER_CALL]), features)
            feature_maps.append(features)
        return feature_maps
