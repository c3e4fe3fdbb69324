"""AWT (Goswami et al., 2023): MiB, with new outputs that start from the background's most relevant weights."""

from typing import Any, Literal

import torch
from torch import Tensor

from csslib.config import Config, option
from csslib.losses.kdd import shrink_labels
from csslib.methods.mib import DistillationSettings, MiB, get_stable_kd_weight
from csslib.methods.registry import register
from csslib.methods.step import Step


def compute_attributions(features: Tensor, baseline: Tensor, weight: Tensor, masks: Tensor) -> Tensor:
    """Return N×C×h×w integrated gradients of the background's logit within B×N×h×w `masks`, summed over the images.

    The classifier is linear, so for B×C×h×w `features` and the background's C weights they are weight ⊙ (f − baseline).
    """
    return torch.einsum("bnhw,bchw->nchw", masks.to(weight.dtype), (features - baseline) * weight[:, None, None])


def select_channels(attributions: Tensor, fraction: float) -> Tensor:
    """Return N×C masks of the `fraction` of channels with the highest peak in N×C×h×w `attributions`; 0 if all zero."""
    peaks = attributions.amax((2, 3))
    top = peaks.topk(max(1, round(fraction * peaks.shape[1]))).indices
    return torch.zeros_like(peaks).scatter(1, top, 1) * attributions.flatten(1).any(1, keepdim=True)


@register
class AWT(MiB):
    """Its terms are MiB's. Warm-up starts from the transferred weights, and decays towards them."""

    name = "awt"
    color = "#C9B800"
    cuda_graphs = True

    class Settings(DistillationSettings):
        transfer: float = option(0.25, "the fraction of the background's weights that is copied", "extend", gt=0, le=1)
        transfer_for: Literal["step", "class"] = option("step", "what gets its own choice of those weights", "extend")

    config: Settings

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        defaults = {"transfer_for": "class"} if dataset_name == "ade" and config.task != "100-5" else {}
        return defaults | {"weights": {"kd": get_stable_kd_weight(config) if config.recipe == "stable" else 10}}

    @torch.no_grad()
    def start_outputs(self, step: Step) -> None:
        """Add to the random weights. No bias is copied or shifted."""
        teacher = step.get_teacher()
        device = step.hardware.device
        mean_color = (255 * torch.tensor(teacher.architecture.mean, device=device)).round().byte()  # 0 once normalized
        blank_image = mean_color.repeat(1, step.config.size, step.config.size, 1).permute(0, 3, 1, 2)
        baseline = teacher.activate(step.encode(teacher, blank_image)).float()
        background_weight = teacher.classifier_rows()[0][0]
        new_classes = torch.arange(step.old, step.old + step.new, device=device)[:, None, None]
        attributions = torch.zeros(step.new, *baseline.shape[1:], device=device)
        for images, labels in step.one_pass(step.config.loss_stride):
            masks = shrink_labels(labels, baseline.shape[2:])[:, None] == new_classes
            features = teacher.activate(step.encode(teacher, images)).float()
            attributions += compute_attributions(features, baseline, background_weight, masks)
        if self.config.transfer_for == "step":
            attributions = attributions.sum(0, keepdim=True)
        step.head_start = select_channels(step.all_reduce(attributions), self.config.transfer) * background_weight
        step.network.classifier.weight[step.old :] += step.head_start[..., None, None]
