"""RBC (Zhao et al., 2022): PLOP on each image and on a copy without the new classes, which bias its context."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from csslib.config import Config, option
from csslib.data.loader import Batch
from csslib.data.transforms import resize_labels
from csslib.losses.distance import promote_to_float32
from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import pixel_cross_entropy
from csslib.methods.plop import PLOP, compute_pod_terms
from csslib.methods.regions import compute_masked_mean
from csslib.methods.registry import register
from csslib.methods.step import Phase, Step
from csslib.methods.thresholds import ThresholdSettings
from csslib.model.encoder_decoder import Output


def append_erased_copies(batch: Batch) -> Batch:
    """Return `batch` followed by copies of its images, in which labeled and ignored pixels are black and ignored."""
    erased = batch.labels != 0
    height, width = batch.photos.shape[2:]
    copies = batch.photos.clone().mul_(~resize_labels(erased, (height, width))[:, None])
    return Batch(torch.cat([batch.photos, copies]), torch.cat([batch.labels, -erased.long()]), batch.ids.repeat(2))


def consistency_loss(student: Tensor, teacher: Tensor, is_old: Tensor) -> Tensor:
    """Return the mean over the B×H×W mask `is_old` of Σ (z_c − z'_c)², for the logits of the teacher's classes c."""
    return compute_masked_mean((promote_to_float32(student[:, : teacher.shape[1]]) - teacher).square().sum(1), is_old)


def compute_pixel_weights(is_old: Tensor, is_new: Tensor) -> Tensor:
    """Return 0.5 + σ(old pixels / new pixels) on each image's old pixels, and 1 elsewhere. Masks are B×H×W."""
    ratio = is_old.sum((1, 2), keepdim=True) / is_new.sum((1, 2), keepdim=True).clamp(min=1)
    return torch.where(is_old, 0.5 + ratio.sigmoid(), 1)


@register
class RBC(PLOP):
    """Its terms are PLOP's and `consistency`."""

    name = "rbc"
    color = "#B4D96B"
    changes_first_step = False

    class Settings(ThresholdSettings):
        weigh_old: bool = option(False, "weight an image's old pixels by their ratio to its new ones", "extend")

    config: Settings

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        defaults = super().defaults(config, dataset_name)
        defaults["weights"]["consistency"] = 0.01
        return defaults | ({"weigh_old": True} if dataset_name == "ade" else {})

    def main_phase(self, step: Step) -> Phase:
        """A later step draws half batches, which the copies complete, so an epoch has twice the iterations."""
        if step.index == 0:
            return super().main_phase(step)
        half = math.ceil(step.config.batch_size / step.hardware.processes / 2) * step.hardware.processes
        phase = super().main_phase(replace(step, config=step.config.replace(batch_size=half)))
        return replace(phase, loss=lambda batch: phase.loss(append_erased_copies(batch)))

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        original, copied = labels.chunk(2)
        # A copy takes its pseudo-labels from its original.
        combined, accepted_fraction = self.add_pseudo_labels(original, teacher.logits[: len(original)])
        is_old = (original == 0) & (combined > 0)
        losses = pixel_cross_entropy(student.logits, torch.cat([combined, torch.where(copied < 0, -1, combined)]))
        if self.config.weigh_old:
            is_new = original >= teacher.logits.shape[1]
            losses = losses * torch.cat([compute_pixel_weights(is_old, is_new), torch.ones_like(original)])
        return {
            "segmentation": (accepted_fraction.repeat(2) * losses.mean((1, 2))).mean(),
            "consistency": consistency_loss(student.logits, teacher.logits, is_old.repeat(2, 1, 1)),
            **compute_pod_terms(student, teacher),
        }
