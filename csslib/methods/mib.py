"""MiB (Cermelli et al., 2020): cross-entropy and distillation that account for background shift."""

from typing import Any, ClassVar

from torch import Tensor

from csslib.config import TRANSFORMER_PRESETS, Config, option
from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import unbiased_cross_entropy, unbiased_distillation
from csslib.methods.base import Method
from csslib.methods.registry import register
from csslib.model.encoder_decoder import Output


class DistillationSettings(Config):
    """The setting of methods that use MiB's distillation."""

    kd_on_new: bool = option(True, "distill the old logits on labeled pixels too", "later", "extend")


def get_stable_kd_weight(config: Config) -> float:
    """Return the weight of `kd` under the stable recipe, tuned for each preset."""
    return {"demo": 30, **dict.fromkeys(TRANSFORMER_PRESETS, 10)}.get(config.preset, 100)


@register
class MiB(Method):
    """Its terms are `segmentation` and `kd`."""

    name = "mib"
    color = "#E69F00"
    Settings: ClassVar[type[Config]] = DistillationSettings
    config: DistillationSettings
    cuda_graphs = True

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        if config.recipe == "stable":
            return {"weights": {"kd": get_stable_kd_weight(config)}}
        return {"weights": {"kd": 100 if config.task == "15-1" else 10}}

    @classmethod
    def get_unused_settings(cls, config: Config) -> dict[str, str]:
        return {"kd_on_new": "the kd weight is 0"} if config.weights.get("kd") == 0 else {}

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        # On labeled pixels, distillation would preserve the teacher's confusion of a new class with an old one.
        distilled = None if self.config.kd_on_new else labels <= 0
        return {
            "segmentation": unbiased_cross_entropy(student.logits, labels, old=teacher.logits.shape[1]),
            "kd": unbiased_distillation(student.logits, teacher.logits, where=distilled),
        }
