"""SPPFA (Lin et al., 2022): preserve the structure of the old classes' features, and align them through a projector.

`student`, `teacher` and `features` are N×C, and `regions` is K×N, as in `methods.regions`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from csslib.config import Config, option
from csslib.data.loader import Batch, load_training_batches
from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import cross_entropy
from csslib.losses.pseudo_labels import combine_labels, pseudo_labels, quantile_thresholds
from csslib.losses.replay import as_rows
from csslib.methods.base import Method
from csslib.methods.hooks import Groups, MergedState, Plugin
from csslib.methods.regions import (
    attraction_loss,
    average_over_regions,
    build_regions,
    compute_masked_mean,
    compute_region_means,
    merge_class_sums,
    predict_old_labels,
)
from csslib.methods.registry import register
from csslib.methods.step import Phase, PhaseFactory, Step
from csslib.methods.thresholds import count_entropies
from csslib.model.encoder_decoder import Output


def compute_clamped_thresholds(histogram: Tensor) -> Tensor:
    """Return each class's 80th percentile in an `entropy_histogram`, clamped to 0.1 to 0.5 of the maximum entropy."""
    max_entropy = math.log(len(histogram))
    return quantile_thresholds(histogram, 0.8).clamp(0.1 * max_entropy, 0.5 * max_entropy)


def alignment_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean absolute difference of the L2-normalized features."""
    return F.l1_loss(F.normalize(student, dim=1), F.normalize(teacher, dim=1))


def inter_class_loss(student: Tensor, teacher: Tensor, regions: Tensor, image_count: int) -> Tensor:
    """Return the MSE between the networks' cosine matrices of the mean features of every (image, region)."""
    regions = regions.unflatten(1, (image_count, -1)).transpose(0, 1)
    sums = ((regions @ features.unflatten(0, (image_count, -1)))[regions.any(2)] for features in (student, teacher))
    student_cosines, teacher_cosines = map(_compute_cosines, sums)  # sums have the directions of the means
    return (student_cosines - teacher_cosines).square().sum() / max(1, student_cosines.numel())


def intra_class_loss(student: Tensor, teacher: Tensor, regions: Tensor) -> Tensor:
    """Return the mean over regions and their positions of ‖(h − the region's mean h) − (h' − its mean h')‖²."""
    difference = student - teacher
    centered = difference - regions.T @ compute_region_means(difference.detach(), regions)
    return average_over_regions(centered.square().sum(1), regions)


def separation_loss(features: Tensor, regions: Tensor, margin: float) -> Tensor:
    """Return the mean over ordered pairs of regions of max(0, margin − their means' cosine distance); 0 if the same."""
    hinge = F.relu(margin - 1 + _compute_cosines(compute_region_means(features, regions)))
    is_present = regions.any(1) & regions.any(1)[:, None]
    return compute_masked_mean(hinge * (1 - torch.eye(len(hinge), device=features.device)), is_present)


def _compute_cosines(features: Tensor) -> Tensor:
    return F.normalize(features, dim=1) @ F.normalize(features, dim=1).T


def _build_convolutions(*layers: tuple[int, int, int, int]) -> nn.Sequential:
    """Each layer is (input channels, output channels, kernel size, dilation), and ends in a leaky ReLU."""
    modules: list[nn.Module] = []
    for inputs, outputs, kernel, dilation in layers:
        modules += [nn.Conv2d(inputs, outputs, kernel, padding="same", dilation=dilation), nn.LeakyReLU(0.1)]
    return nn.Sequential(*modules)


class Projection(Plugin):
    """Fits an autoencoder to the teacher's C5. Its encoder then projects both networks' C5, for `align`."""

    changes_first_step = False

    class Settings(Config):
        projector: int = option(50, "iterations on the autoencoder that begin each later step", "later", "extend", ge=1)

    config: Settings

    def before_step(self, step: Step) -> None:
        channels = step.network.get_backbone_channels()
        half = channels // 2
        quarter = channels // 4
        for name in ("teacher", "student"):
            step.modules[name] = _build_convolutions((channels, quarter, 1, 1), *[(quarter, quarter, 3, 2)] * 2)
        decoder = _build_convolutions((quarter, half, 3, 1), (half, channels, 3, 1))
        step.modules["back"] = decoder[:-1] if step.network.architecture.head == "vit" else decoder  # tokens are signed
        self.autoencoder = nn.Sequential(step.modules["teacher"], step.modules["back"]).requires_grad_(False)

    def phases(self, step: Step, stages: list[PhaseFactory]) -> list[PhaseFactory]:
        return [self.build_projector_phase, self.copy_projector, *stages] if step.index else stages

    def build_projector_phase(self, step: Step) -> Phase:
        """Use SGD at the paper preset, as published, and elsewhere Adam, which needs far fewer iterations."""
        teacher = step.get_teacher()

        def load_batches(iterations: range) -> Iterator[Batch]:
            return load_training_batches(step.data, step.config, step.hardware, step.index, iterations)

        def compute_terms(batch: Batch) -> LossDict:
            with step.hardware.autocast():
                target = teacher.activate(step.forward(teacher, batch.photos, (1, 1)).stages[-1])
                return {"reconstruction": F.mse_loss(self.autoencoder(target).float(), target.float())}

        parameters = self.autoencoder.requires_grad_(True).parameters()
        is_paper = step.config.preset == "paper"
        return Phase(
            "projector",
            self.config.projector,
            torch.optim.SGD(parameters, 0.1, 0.9) if is_paper else torch.optim.Adam(parameters, 0.001),
            compute_terms,
            load_batches,
            schedule=lambda progress: 1 if progress < 0.75 else 0.1,
        )

    def copy_projector(self, step: Step) -> None:
        """Give the student a trainable copy of the projector, and freeze the teacher's."""
        self.autoencoder.requires_grad_(False)
        step.modules["student"].load_state_dict(step.modules["teacher"].state_dict())

    def extra_loss(self, step: Step, batch: Batch, student: Output, teacher: Output | None) -> LossDict:
        assert teacher
        student_features = as_rows(step.modules["student"](student.activate(student.stages[-1])))
        teacher_features = as_rows(step.modules["teacher"](teacher.activate(teacher.stages[-1])))
        return {"align": alignment_loss(student_features, teacher_features)}


@register
class SPPFA(Method):
    """Its terms are `segmentation`, `align`, `inter`, `intra`, `pull` and `push`. It stores a prototype a class."""

    name = "sppfa"
    color = "#AA44FF"
    shares_background = False
    stored_state = "prototypes"
    plugins = (*Method.plugins, Projection)

    class Settings(Config):
        margin: float = option(0.5, "classes are pushed apart to this cosine distance", "extend", gt=0, le=2)

    config: Settings

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        paper = {"projector": 3000 if dataset_name == "ade" else 1500, "later_lr": 0.0007}
        weights = {"align": 30, "inter": 10, "intra": 0.1, "pull": 0.01, "push": 0.01}
        return (paper if config.preset == "paper" else {}) | {"weights": weights}

    def before_step(self, step: Step) -> None:
        """Compute the thresholds, and add a row of `decoder_sums` for each new class. The last column is the count."""
        self.thresholds = compute_clamped_thresholds(count_entropies(step, include_labeled=True))
        sums = step.memory.get("decoder_sums", torch.zeros(0, step.network.classifier.in_channels + 1))
        step.memory["decoder_sums"] = F.pad(sums, (0, 0, 0, step.old + step.new - len(sums))).to(step.hardware.device)

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        return {"segmentation": cross_entropy(student.logits, self._add_pseudo_labels(labels, teacher)).mean()}

    def extra_loss(self, step: Step, batch: Batch, student: Output, teacher: Output | None) -> LossDict:
        assert teacher
        sums = step.memory["decoder_sums"]
        size = student.decoded.shape[2:]
        student_features = as_rows(student.activate(student.decoded))
        teacher_features = as_rows(teacher.activate(teacher.decoded))
        old_regions = build_regions(predict_old_labels(batch.labels, teacher.logits), step.old, size)
        regions = build_regions(self._add_pseudo_labels(batch.labels, teacher), len(sums), size)
        first_class = int(step.config.setting == "overlapped")  # there the background hides future classes
        with torch.autocast(student_features.device.type, enabled=False):
            sums += step.all_reduce(regions @ F.pad(student_features.detach(), (0, 1), value=1))
            prototypes = sums[first_class:, :-1] / sums[first_class:, -1:].clamp(min=1)
            return {
                "inter": inter_class_loss(student_features, teacher_features, old_regions, len(batch.photos)),
                "intra": intra_class_loss(student_features, teacher_features, old_regions),
                "pull": attraction_loss(student_features, regions[first_class:], prototypes),
                "push": separation_loss(student_features, regions, self.config.margin),
            }

    @classmethod
    def merge_state(cls, memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
        return merge_class_sums(memory, "decoder_sums", groups)

    def _add_pseudo_labels(self, labels: Tensor, teacher: Output) -> Tensor:
        return combine_labels(labels, pseudo_labels(teacher.logits, self.thresholds), rejected_label=-1)
