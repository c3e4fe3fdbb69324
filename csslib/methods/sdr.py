"""SDR (Michieli and Zanuttigh, 2021): MiB's losses, with the last encoder map clustered around class prototypes.

`features` is N×C and `regions` is K×N, as in `methods.regions`.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.config import Config
from csslib.data.loader import Batch
from csslib.losses.objective import LossDict
from csslib.losses.replay import as_rows
from csslib.methods.base import compute_supervised_loss
from csslib.methods.hooks import Groups, MergedState
from csslib.methods.mib import MiB, get_stable_kd_weight
from csslib.methods.regions import (
    attraction_loss,
    build_regions,
    compute_masked_mean,
    compute_region_means,
    merge_class_sums,
    predict_old_labels,
)
from csslib.methods.registry import register
from csslib.methods.step import Step
from csslib.model.encoder_decoder import Output


def matching_loss(features: Tensor, regions: Tensor, prototypes: Tensor) -> Tensor:
    """Return the mean over regions of MSE(the region's mean feature, its row of the K×C `prototypes`)."""
    return compute_masked_mean((compute_region_means(features, regions) - prototypes).square().mean(1), regions.any(1))


def repulsion_loss(features: Tensor, regions: Tensor) -> Tensor:
    """Return the mean over pairs of regions of 1 / ‖the difference of their mean features‖."""
    means = compute_region_means(features, regions)[regions.any(1)]
    distances = torch.linalg.vector_norm(means[:, None] - means, dim=2)
    return compute_masked_mean(1 / distances.clamp(min=1e-6), distances > 0)


def sparsity_loss(features: Tensor, regions: Tensor) -> Tensor:
    """Return the mean over positions of Σ exp(g) / Σ g, where g is a channel's magnitude over its region's peak."""
    magnitudes = features.abs()  # a transformer's features may be negative
    largest = regions.T @ (regions * magnitudes.amax(1)).amax(1, keepdim=True)
    scaled = magnitudes / largest.clamp(min=1e-6) * (largest > 0)
    return compute_masked_mean(scaled.exp().sum(1) / scaled.sum(1).clamp(min=1e-6), scaled.any(1))


@register
class SDR(MiB):
    """Stores each class's pixel count and mean feature, which it accumulates from step 0 on."""

    name = "sdr"
    color = "#882255"
    stored_state = "prototypes"
    trains_first_step = True

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        kd = get_stable_kd_weight(config) if config.recipe == "stable" else 100
        return {"weights": {"kd": kd, "match": 0.01, "attract": 0.001, "repel": 0.001, "sparse": 0.001}}

    def start_outputs(self, step: Step) -> None:
        if step.config.recipe == "stable":  # as published, they stay random
            super().start_outputs(step)

    def before_step(self, step: Step) -> None:
        """Add a row of `prototype_sums` for each new class. The last column is the pixel count."""
        sums = step.memory.get("prototype_sums", torch.zeros(0, step.network.get_backbone_channels() + 1))
        step.memory["prototype_sums"] = F.pad(sums, (0, 0, 0, step.old + step.new - len(sums))).to(step.hardware.device)

    def loss(self, student: Output, teacher: Output | None, labels: Tensor) -> LossDict:
        return super().loss(student, teacher, labels) if teacher else compute_supervised_loss(student, teacher, labels)

    def extra_loss(self, step: Step, batch: Batch, student: Output, teacher: Output | None) -> LossDict:
        sums = step.memory["prototype_sums"]
        size = student.stages[-1].shape[2:]
        features = as_rows(student.activate(student.stages[-1]))
        regions = build_regions(batch.labels, len(sums), size)
        first_class = 0 if step.index == 0 and step.config.setting == "disjoint" else 1  # else label 0 hides classes
        is_tracked = torch.arange(len(sums), device=features.device)[:, None] >= first_class
        with torch.autocast(features.device.type, enabled=False):
            sums[first_class:] += step.all_reduce(regions @ F.pad(features.detach(), (0, 1), value=1))[first_class:]
            prototypes = sums[:, :-1] / sums[:, -1:].clamp(min=1)
            has_prototype = sums[:, -1:] > 0
            terms = {
                "attract": attraction_loss(features, regions * has_prototype * is_tracked, prototypes),
                "repel": repulsion_loss(features, regions),
                "sparse": sparsity_loss(features, regions),
            }
            if teacher:
                old_regions = build_regions(predict_old_labels(batch.labels, teacher.logits), len(sums), size)
                terms["match"] = matching_loss(features, old_regions * has_prototype, prototypes)
        return terms

    @classmethod
    def merge_state(cls, memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
        return merge_class_sums(memory, "prototype_sums", groups)
