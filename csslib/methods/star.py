"""STAR (Chen et al., 2023): one sigmoid a class, with features drawn from the old classes' statistics as negatives.

`features` is N×C and `regions` is K×N, as in `methods.regions`.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.config import TRANSFORMER_PRESETS, Config, option
from csslib.data.loader import Batch
from csslib.losses.kdd import AllReduce, shrink_labels
from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import binary_cross_entropy
from csslib.losses.replay import as_rows
from csslib.methods.base import Method
from csslib.methods.hooks import Groups, MergedState
from csslib.methods.plugins import Replay
from csslib.methods.plugins.classifier_fitting import FittingSettings
from csslib.methods.regions import build_regions, compute_masked_mean, merge_class_sums
from csslib.methods.registry import register
from csslib.methods.step import Step
from csslib.model.encoder_decoder import Output

FITTING_SAMPLES = 8192  # synthetic features for warm-up and realignment
ITERATION_SAMPLES = 1024  # synthetic features in each iteration of the main phase


def compute_statistic_sums(features: Tensor, regions: Tensor) -> Tensor:
    """Return K×(2C + 3) sums over each region of direction, direction², norm, norm² and 1. Sum them over batches."""
    directions = F.normalize(features, dim=1)
    norms = features.norm(dim=1, keepdim=True)
    return regions @ torch.cat([directions, directions**2, norms, norms**2, torch.ones_like(norms)], 1)


def compute_statistics(sums: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the unit mean direction μ and its deviation d (K×C), and the norm's mean a and deviation s (K×1)."""
    means = sums / sums[:, -1:].clamp(min=1)
    direction, squares = means[:, :-3].chunk(2, 1)
    norm = means[:, -3:-2]
    unit = F.normalize(direction, dim=1)
    direction_variance = squares - 2 * unit * direction + unit**2
    norm_variance = means[:, -2:-1] - norm**2
    return unit, direction_variance.clamp(min=0).sqrt(), norm, norm_variance.clamp(min=0).sqrt()


def synthesize_features(sums: Tensor, class_weights: Tensor, count: int) -> Tensor:
    """Return `count`×C features (μ + d ⊙ ε₁) ⊙ (a + s ε₂), with the classes in proportion to `class_weights`."""
    classes = torch.multinomial(class_weights + 1e-9, count, replacement=True)
    unit, deviation, norm, norm_deviation = (values[classes] for values in compute_statistics(sums))
    return (unit + deviation * torch.randn_like(unit)) * (norm + norm_deviation * torch.randn_like(unit))


def new_class_loss(logits: Tensor, labels: Tensor, num_old_classes: int, positive_weight: float) -> Tensor:
    """Return the binary cross-entropy of the new classes' `logits`, summed. Every other label is a negative."""
    is_positive = labels[:, None] == torch.arange(num_old_classes, logits.shape[1], device=labels.device)[:, None, None]
    is_negative = ~is_positive & (labels[:, None] >= 0)
    return binary_cross_entropy(logits[:, num_old_classes:], positive_weight * is_positive, is_negative.float())


def preservation_loss(student: Tensor, teacher: Tensor, is_old: Tensor) -> Tensor:
    """Return the MSE between the networks' N×C features, over the positions in the mask `is_old`."""
    return compute_masked_mean((student - teacher).square().mean(1), is_old)


def separation_loss(
    features: Tensor, regions: Tensor, directions: Tensor, all_reduce: AllReduce = lambda x: x
) -> Tensor:
    """Return the mean over regions of 1 / ‖the region's unit mean direction − the nearest of the old `directions`‖."""
    centers = F.normalize(all_reduce(regions @ F.normalize(features, dim=1)), dim=1)
    distances = torch.linalg.vector_norm(centers[:, None] - directions, dim=2)
    nearest = torch.where(directions.any(1), distances, torch.inf).amin(1)
    return compute_masked_mean(1 / nearest.clamp(min=1e-3), all_reduce(regions.sum(1)) > 0)


def build_unlabeled_regions(teacher: Tensor, labels: Tensor) -> Tensor:
    """Return K_o regions of the unlabeled pixels: the `teacher`'s best class if its logit exceeds 0.5, else 0."""
    best, predicted = teacher[:, 1:].max(1)
    classes = torch.where(shrink_labels(labels, best.shape[1:]) == 0, (predicted + 1) * (best > 0.5), -1)
    return build_regions(classes, teacher.shape[1], best.shape[1:])


@register
class STAR(Method):
    """Its terms are `segmentation`, `keep` and `apart`. It stores `compute_statistic_sums` of each class."""

    name = "star"
    color = "#C01616"
    rule = "sigmoid"
    shares_background = False
    stored_state = "statistics"
    trains_first_step = True
    plugins = tuple(plugin for plugin in Method.plugins if plugin is not Replay)

    class Settings(FittingSettings):
        positive_weight: float = option(4, "the weight of a pixel of an output's own class", "extend", gt=0)

    config: Settings

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        defaults = {"positive_weight": 30 if dataset_name == "ade" else 4, "weights": {"keep": 5, "apart": 0.05}}
        if config.preset in TRANSFORMER_PRESETS:  # as published, the encoder has a tenth of the decoder's learning rate
            return defaults | {"positive_weight": 2, "later_encoder_lr": config.later_lr / 10}
        if config.preset != "paper":
            return defaults
        lr, epochs = (0.025, 100) if dataset_name == "ade" else (0.01, 60)
        later = {"later_encoder_lr": lr / 100, "later_lr": lr / 10, "later_classifier_lr": lr}
        return defaults | later | {"lr": lr, "encoder_lr": lr / 10, "epochs": epochs, "freeze_statistics": True}

    @classmethod
    def get_unused_settings(cls, config: Config) -> dict[str, str]:
        return {"replay": "star replays features in its own way"}

    @torch.no_grad()
    def before_step(self, step: Step) -> None:
        """Count the pixels of each old class, and of the background, that the step's images lack."""
        if step.index == 0:
            return
        teacher = step.get_teacher()
        sums = step.memory["statistic_sums"]
        counts = torch.zeros(step.old + 1, device=step.hardware.device)
        for images, labels in step.one_pass(step.config.loss_stride):
            with step.hardware.autocast():
                logits = teacher.classify([step.encode(teacher, images)], (1, 1)).coarse
            counts += F.pad(build_unlabeled_regions(logits, labels).sum(1), (0, 1), value=logits[:, 0].numel())
        counts, total = step.all_reduce(counts).split([step.old, 1])  # k_c, and all pixels
        # Overlapped steps share images, and the earlier background included the classes that are new now.
        overlap = float(step.config.setting == "overlapped")
        earlier_background = sums[0, -1] * max(0, 1 - 0.01 * overlap * step.new)
        self.missing_counts = (sums[1:, -1] - overlap * counts[1:]).clamp(min=0)
        self.synthetic_weight = float(self.missing_counts.sum() / total)  # u
        self.background_repeats = max(0, float(earlier_background / counts[0].clamp(min=1)) - overlap / 2)  # ρ
        self.background_count = earlier_background + counts[0] * (1 - overlap / 2)
        if self.synthetic_weight:
            step.negatives = synthesize_features(sums[1:], self.missing_counts, FITTING_SAMPLES)

    def loss(self, student: Output, teacher: Output | None, labels: Tensor) -> LossDict:
        """Every term is in `extra_loss`, which can read the statistics."""
        return {}

    def extra_loss(self, step: Step, batch: Batch, student: Output, teacher: Output | None) -> LossDict:
        real_loss = new_class_loss(student.logits, batch.labels, step.old, self.config.positive_weight)
        if not teacher:
            return {"segmentation": real_loss}
        sums = step.memory["statistic_sums"][1:]
        student_features = as_rows(student.activate(student.decoded))
        teacher_features = as_rows(teacher.activate(teacher.decoded))
        old_regions = build_unlabeled_regions(teacher.coarse, batch.labels)
        new_regions = build_regions(batch.labels, step.old + step.new, student.decoded.shape[2:])[step.old :]
        with torch.autocast(student_features.device.type, enabled=False):
            synthetic_features = synthesize_features(sums, self.missing_counts, ITERATION_SAMPLES)
            synthetic_logits = F.linear(synthetic_features, *step.network.classifier_rows())
            repeats = self.background_repeats * old_regions[0]  # background by both the label and the teacher
            negative_loss = self.synthetic_weight * binary_cross_entropy(synthetic_logits[:, step.old :], 0, 1)
            negative_loss += binary_cross_entropy(as_rows(student.coarse)[:, step.old :], 0, repeats[:, None])
            return {
                "segmentation": (real_loss + negative_loss) / (1 + self.synthetic_weight + repeats.mean()),
                "keep": preservation_loss(student_features, teacher_features, old_regions[1:].any(0)),
                "apart": separation_loss(student_features, new_regions, compute_statistics(sums)[0], step.all_reduce),
            }

    @torch.no_grad()
    def after_step(self, step: Step) -> None:
        """Multiply the new classes' odds by `positive_weight`, if realignment has refitted them without it."""
        is_refitted = self.config.realign and self.config.later_warmup if step.index else self.config.warmup
        if is_refitted:
            step.network.classifier.get_parameter("bias")[step.old :] += math.log(self.config.positive_weight)

    def remember(self, step: Step) -> None:
        num_classes = step.old + step.new
        earlier = step.memory.get("statistic_sums", torch.empty(0))
        if len(earlier) == num_classes:  # a step 0 from `base` has them already
            return
        network = step.network.for_inference()
        sums = torch.zeros(num_classes, 2 * network.classifier.in_channels + 3, device=step.hardware.device)
        for images, labels in step.one_pass(step.config.loss_stride):
            features = network.activate(step.encode(network, images))
            sums += compute_statistic_sums(as_rows(features), build_regions(labels, num_classes, features.shape[2:]))
        sums = step.all_reduce(sums)
        if step.index:
            sums[: step.old] = earlier
            sums[0, -1] = self.background_count  # the only value of the background's row that is read
        step.memory["statistic_sums"] = sums

    @classmethod
    def merge_state(cls, memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
        return merge_class_sums(memory, "statistic_sums", groups)
