"""UCD (Yang et al., 2023): MiB, with a contrastive loss that pulls each pixel towards its class in both networks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.config import Config, option
from csslib.data.loader import Batch
from csslib.losses.kdd import shrink_labels
from csslib.losses.objective import LossDict
from csslib.losses.replay import as_rows
from csslib.methods.mib import DistillationSettings, MiB, get_stable_kd_weight
from csslib.methods.regions import compute_masked_mean
from csslib.methods.registry import register
from csslib.methods.step import Step
from csslib.model.encoder_decoder import Output

TEMPERATURE = 0.07


def contrastive_loss(
    student: Tensor, teacher: Tensor, probabilities: Tensor, labels: Tensor, max_anchors: int
) -> Tensor:
    """Return the mean over anchors i, and over their positives j, of −w_ij ln(e_ij / (e_ij + n_i)).

    e_ij = exp(cosine / 0.07), and n_i sums it over the features with another label. w_ij = q_i · q_j, or 1 for a new
    class.

    Args:
        student: N×C features. The anchors are drawn from those that have a class.
        teacher: N×C features, of which those of old classes join the student's as positives and negatives.
        probabilities: The teacher's q, N×K_o.
        labels: N class indices; the background and ignored pixels are excluded.
        max_anchors: Limits the anchors, so that the matrix grows with N and not with its square.
    """
    num_old_classes = probabilities.shape[1]
    is_foreground = labels > 0
    is_old = is_foreground & (labels < num_old_classes)
    queries = F.normalize(student[is_foreground], dim=1)
    keys = torch.cat([queries, F.normalize(teacher[is_old], dim=1)]).detach()
    key_labels = torch.cat([labels[is_foreground], labels[is_old]])
    key_probabilities = torch.cat([probabilities[is_foreground], probabilities[is_old]])
    anchors = torch.randperm(len(queries), device=queries.device)[:max_anchors]
    is_same = key_labels[anchors, None] == key_labels
    is_positive = is_same & (anchors[:, None] != torch.arange(len(keys), device=queries.device))
    weights = torch.where(key_labels < num_old_classes, key_probabilities[anchors] @ key_probabilities.T, 1)
    similarity = (queries[anchors] / TEMPERATURE) @ keys.T
    negatives = (similarity.exp() * ~is_same).sum(1, keepdim=True)
    losses = (weights * is_positive * (negatives * (-similarity).exp()).log1p()).sum(1)
    return compute_masked_mean(losses / is_positive.sum(1).clamp(min=1), is_positive.any(1))


@register
class UCD(MiB):
    """Its terms are MiB's and `contrast`, on the decoder's features."""

    name = "ucd"
    color = "#117733"

    class Settings(DistillationSettings):
        anchors: int = option(512, "the pixels of each batch that are contrasted with all the rest", "extend", ge=1)

    config: Settings

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        kd = get_stable_kd_weight(config) if config.recipe == "stable" else 10
        return {"weights": {"kd": kd, "contrast": 0.01}}

    @classmethod
    def get_unused_settings(cls, config: Config) -> dict[str, str]:
        return super().get_unused_settings(config) | (
            {} if config.weights["contrast"] else {"anchors": "contrast is 0"}
        )

    def extra_loss(self, step: Step, batch: Batch, student: Output, teacher: Output | None) -> LossDict:
        assert teacher
        student_features = as_rows(student.activate(student.decoded))
        teacher_features = as_rows(teacher.activate(teacher.decoded))
        labels = shrink_labels(batch.labels, student.decoded.shape[2:]).flatten()
        with torch.autocast(labels.device.type, enabled=False):
            probabilities = as_rows(teacher.coarse).softmax(1)
            labels = torch.where(labels == 0, probabilities.argmax(1), labels)
            loss = contrastive_loss(student_features, teacher_features, probabilities, labels, self.config.anchors)
        return {"contrast": loss}
