"""Networks from an `Architecture`. Unlike the rest of this package, it imports `csslib.architectures`."""

from collections.abc import Callable

import timm

from csslib.architectures.encoders import build_encoder
from csslib.architectures.pretrained import get_pretrained_config
from csslib.architectures.representation_compensation import RCDeepLab
from csslib.architectures.ridge import RidgeNetwork
from csslib.errors import UserError
from csslib.model.deeplab import DeepLab
from csslib.model.network import Architecture, Network
from csslib.model.vit import VitSegmenter

NETWORKS: dict[str, Callable[..., Network]] = {"deeplab": DeepLab, "vit": VitSegmenter, "ridge": RidgeNetwork}
DINOV2_S = "vit_small_patch14_dinov2.lvd142m"


def build_network(architecture: Architecture, pretrained: bool | str = False) -> Network:
    """Build a network with one output, for the background.

    Args:
        architecture: The head, the backbone and the input size.
        pretrained: Whether to load timm's weights for the backbone, or the path of a checkpoint.

    Example:
        >>> network = build_network(Architecture("deeplab", "convnext_tiny", size=224), pretrained=True)
        >>> network.grow(20)
    """
    validate_backbone(architecture.backbone)
    encoder = build_encoder(architecture.backbone, architecture.size, architecture.output_stride, pretrained)
    cls = RCDeepLab if architecture.rc else NETWORKS[architecture.head]
    return cls(architecture, encoder)


def validate_backbone(name: str) -> None:
    """Accept registry names only: timm's "hf-hub:" and "local-dir:" would let a model file choose what is read."""
    if name != "tiny" and (":" in name or not timm.is_model(name)):
        raise UserError(
            f"Unknown backbone {name!r}. Use tiny, or a name from timm.list_models(), such as resnet50, convnext_tiny "
            f"or {DINOV2_S}."
        )


def get_normalization_settings(backbone: str) -> dict[str, list[float]]:
    """Return the settings `photo_mean` and `photo_std` with which `backbone`'s weights were trained."""
    config = get_pretrained_config(backbone)
    return {"photo_mean": list(config.mean), "photo_std": list(config.std)}
