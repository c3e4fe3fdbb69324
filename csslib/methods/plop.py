"""PLOP (Douillard et al., 2021): pseudo-labels, and strip-pooled distillation of every stage (Local POD)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from csslib.config import TRANSFORMER_PRESETS, Config
from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import cross_entropy
from csslib.losses.pooling import strip_pool
from csslib.losses.pseudo_labels import combine_labels, pseudo_labels
from csslib.losses.sgd import pooled_distance
from csslib.methods.base import Method, scale_weights
from csslib.methods.registry import register
from csslib.methods.step import Step
from csslib.methods.thresholds import ThresholdSettings, compute_entropy_thresholds
from csslib.model.encoder_decoder import Output


def merge_new_logits(logits: Tensor, num_old_classes: int) -> Tensor:
    """Return the student's B×K×h×w `logits` in the teacher's shape: the new classes' are added to the background's."""
    background = logits[:, :1] + logits[:, num_old_classes:].sum(1, keepdim=True)
    return torch.cat([background.to(logits.dtype), logits[:, 1:num_old_classes]], dim=1)


def compute_pod_terms(student: Output, teacher: Output) -> LossDict:
    """Return the strip-pooled distances of five feature maps and of the logits, each weighted by a sixth."""
    pairs = zip(*([*output.stages, output.activate(output.decoded)] for output in (student, teacher)), strict=True)
    distances = [pooled_distance(student_map, teacher_map, strip_pool) for student_map, teacher_map in pairs]
    logits = merge_new_logits(student.coarse, teacher.coarse.shape[1])
    return {
        "pod": torch.stack(distances).sum() / 6,
        "pod_logits": pooled_distance(logits, teacher.coarse, strip_pool) / 6,
    }


@register
class PLOP(Method):
    """Its terms are `segmentation`, `pod` and `pod_logits`."""

    name = "plop"
    color = "#009E73"
    Settings: ClassVar[type[Config]] = ThresholdSettings
    config: ThresholdSettings
    cuda_graphs = True

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        features, logits = (0.001, 0.00001) if dataset_name == "ade" else (0.01, 0.0005)
        is_tuned = config.recipe == "stable" and config.preset not in TRANSFORMER_PRESETS  # for ResNets
        scale = 0.03 if is_tuned else 1
        return {"threshold": "shipped", "weights": {"pod": features * scale, "pod_logits": logits * scale}}

    def before_step(self, step: Step) -> None:
        self.thresholds = compute_entropy_thresholds(step, self.config.threshold)

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        combined, accepted_fraction = self.add_pseudo_labels(labels, teacher.logits)
        segmentation = (accepted_fraction * cross_entropy(student.logits, combined)).mean()
        return {"segmentation": segmentation, **compute_pod_terms(student, teacher)}

    def add_pseudo_labels(self, labels: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Return `labels` with pseudo-labels, and ν: the fraction of each image's unlabeled pixels that got one."""
        combined = combine_labels(labels, pseudo_labels(teacher, self.thresholds), rejected_label=-1)
        is_unlabeled = labels == 0
        return combined, (is_unlabeled & (combined >= 0)).sum((1, 2)) / (is_unlabeled.sum((1, 2)) + 1e-6)

    def weights(self, step: Step) -> dict[str, float]:
        return scale_weights(step, self.config.weights, "pod", "pod_logits")
