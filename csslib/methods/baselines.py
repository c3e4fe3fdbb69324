"""The lower and upper bounds."""

from typing import Any

from csslib.config import TRANSFORMER_PRESETS, Config
from csslib.methods.base import Method
from csslib.methods.registry import register


@register
class Finetune(Method):
    """The lower bound: cross-entropy on each step's labels, with nothing against forgetting."""

    name = "finetune"
    color = "#D55E00"
    needs_teacher = False
    shares_background = False
    cuda_graphs = True

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        # Warm-up would preserve the old classes, so the main phase must learn the new ones by itself.
        presets = {
            **dict.fromkeys(TRANSFORMER_PRESETS, {"later_classifier_lr": 0.01}),
            "laptop": {"later_lr": 1e-3, "later_classifier_lr": 0.01, "later_iterations": 100},
        }
        return {"later_warmup": 0, "prior": 0} | (presets.get(config.preset, {}) if config.recipe == "stable" else {})


@register
class Joint(Method):
    """The upper bound: every class and image in one step, scored by the task's old and new classes."""

    name = "joint"
    color = "#000000"
    trains_jointly = True
    stored_state = "all the data"
    needs_extra_images = True
