"""The paper's whole objective, as one module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, Protocol, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from csslib.losses.distance import Distance
from csslib.losses.kdd import AllReduce, kdd_loss
from csslib.losses.pixelwise import cross_entropy, unbiased_cross_entropy, unbiased_distillation
from csslib.losses.pooling import POOLINGS
from csslib.losses.pseudo_labels import combine_labels, entropy_histogram, pseudo_labels, quantile_thresholds
from csslib.losses.sgd import sgd_loss

LossDict = dict[str, Tensor]  # scalar loss terms by name
DEFAULT_WEIGHTS = {"segmentation": 1.0, "kd": 100.0, "sgd": 3.0, "kdd": 1.0}


class SegmenterOutput(Protocol):
    """What the loss reads from one network's forward pass."""

    stages: list[Tensor]  # B×C×h×w backbone feature maps, shallowest first
    decoded: Tensor  # B×C×h×w decoder features
    logits: Tensor  # B×K×H×W; resized bilinearly if the labels have another size

    @property
    def activate(self) -> Callable[[Tensor], Tensor]:
        """The activation that follows the decoder; needed only with kdd_tap="after"."""


class SGDKDDLoss(nn.Module):
    """Pseudo-labeled cross-entropy, MiB's output distillation, and the SGD and KDD losses.

    Args:
        num_old_classes: The teacher's class count, background included. The student's new classes follow them.
            With None, it is not validated.
        background_index: The label of pixels that may show any old class. With None, the model has no background
            class, and `ignore_index` marks those pixels.
        ignore_index: The label of pixels that the segmentation and KDD terms skip. They skip negative labels too.
        weights: Overrides of `DEFAULT_WEIGHTS`. With weight 0, "sgd" or "kdd" is not computed.
        kernels: The SGD loss's window sizes, aligned with the deepest stages.
        pooling: The SGD loss's pooling, a key of `POOLINGS`.
        distance: Of both feature losses: "plain" for L2, or "smooth" for relative squared L2.
        kdd_tap: Whether KDD reads the decoder features "before" or "after" their activation.
        kdd_mean: Whether KDD averages over a class's "region" in the batch, or over each image's whole "map".
        segmentation_loss: "unbiased" for MiB's cross-entropy; "hard" for MiB's on rejected pseudo-labels only; or
            "plain" for eq. 12, which ignores those.
        kd_on_new: Whether output distillation covers the labeled pixels too.
        all_reduce: Sums a tensor over the training processes.

    Example:
        >>> criterion = SGDKDDLoss(num_old_classes=21)
        >>> criterion.fit_thresholds(teacher, loader)
        >>> losses = criterion(student(images), teacher(images), labels)
        >>> sum(losses.values()).backward()
    """

    thresholds: Tensor | None  # τ_c of eq. 8, background first

    def __init__(
        self,
        num_old_classes: int | None,
        background_index: int | None = 0,
        ignore_index: int = 255,
        *,
        weights: Mapping[str, float] | None = None,
        kernels: Sequence[int] = (8, 4, 2),
        pooling: str = "group",
        distance: Distance = "smooth",
        kdd_tap: Literal["before", "after"] = "before",
        kdd_mean: Literal["region", "map"] = "region",
        segmentation_loss: Literal["unbiased", "hard", "plain"] = "unbiased",
        kd_on_new: bool = False,
        all_reduce: AllReduce = lambda x: x,
    ) -> None:
        super().__init__()
        _validate_choice("pooling", pooling, list(POOLINGS))
        _validate_choice("distance", distance, get_args(Distance))
        _validate_choice("kdd_tap", kdd_tap, ("before", "after"))
        _validate_choice("kdd_mean", kdd_mean, ("region", "map"))
        _validate_choice("segmentation_loss", segmentation_loss, ("unbiased", "hard", "plain"))
        for name in weights or {}:
            _validate_choice("a key of weights", name, list(DEFAULT_WEIGHTS))
        if background_index is not None and num_old_classes is not None:
            _validate_choice("background_index", background_index, range(num_old_classes))
        if background_index is None and kd_on_new:
            raise ValueError("kd_on_new=True needs a background_index: it would distill the new classes away.")
        self.num_old_classes = num_old_classes
        self.background_index = background_index
        self.ignore_index = ignore_index
        self.weights = DEFAULT_WEIGHTS | dict(weights or {})
        self.kernels = tuple(kernels)
        self.pooling = pooling
        self.distance = distance
        self.kdd_tap = kdd_tap
        self.kdd_mean = kdd_mean
        self.segmentation_loss = segmentation_loss
        self.kd_on_new = kd_on_new
        self.all_reduce = all_reduce
        self.register_buffer("thresholds", None, persistent=False)

    @torch.no_grad()
    def fit_thresholds(self, teacher: nn.Module, loader: Iterable[Sequence[Tensor]]) -> None:
        """Set each old class's threshold to the `teacher`'s median entropy on the (images, labels) of `loader`."""
        device = next(teacher.parameters()).device
        histogram = None
        for images, labels, *_ in loader:
            logits = self._convert_logits(teacher(images.to(device)).logits, labels.shape[1:])
            counts = entropy_histogram(logits, self._convert_labels(labels.to(device)))
            histogram = counts if histogram is None else histogram + counts
        if histogram is None:
            raise ValueError("loader yielded no batch.")
        self.thresholds = quantile_thresholds(self.all_reduce(histogram))

    def forward(self, student: SegmenterOutput, teacher: SegmenterOutput, labels: Tensor) -> LossDict:
        """Return the weighted terms by name, for B×H×W `labels`. No gradient reaches the `teacher`."""
        return {name: self.weights[name] * term for name, term in self.compute_terms(student, teacher, labels).items()}

    def compute_terms(
        self, student: SegmenterOutput, teacher: SegmenterOutput, labels: Tensor, thresholds: Tensor | None = None
    ) -> LossDict:
        """Return the terms of `forward`, unweighted. `thresholds` replaces those from `fit_thresholds`."""
        thresholds = self.thresholds if thresholds is None else thresholds
        if thresholds is None:
            raise RuntimeError("Call fit_thresholds(teacher, loader) before computing the loss.")
        if self.num_old_classes not in (None, teacher.logits.shape[1]):
            raise ValueError(f"num_old_classes={self.num_old_classes}, but the teacher has {teacher.logits.shape[1]}.")
        student_logits = self._convert_logits(student.logits, labels.shape[1:])
        teacher_logits = self._convert_logits(teacher.logits.detach(), labels.shape[1:])
        labels = self._convert_labels(labels)
        num_old_classes = teacher_logits.shape[1]

        pseudo = pseudo_labels(teacher_logits, thresholds)  # eq. 8
        combined = combine_labels(labels, pseudo, -1 if self.segmentation_loss == "plain" else 0)  # eq. 11
        if self.segmentation_loss == "plain":
            terms = {"segmentation": cross_entropy(student_logits, combined).mean()}  # eq. 12
        else:
            is_background = pseudo == 0 if self.segmentation_loss == "hard" else None
            terms = {"segmentation": unbiased_cross_entropy(student_logits, combined, num_old_classes, is_background)}
        terms["kd"] = unbiased_distillation(student_logits, teacher_logits, None if self.kd_on_new else labels <= 0)
        if self.weights["sgd"]:
            teacher_stages = [stage.detach() for stage in teacher.stages]
            terms["sgd"] = sgd_loss(student.stages, teacher_stages, self.kernels, self.distance, self.pooling)  # eq. 7
        if self.weights["kdd"]:
            features = self._get_decoder_features(student), self._get_decoder_features(teacher).detach()
            whole_map = self.kdd_mean == "map"
            terms["kdd"] = kdd_loss(*features, combined, num_old_classes, self.distance, self.all_reduce, whole_map)
        return terms

    def _get_decoder_features(self, output: SegmenterOutput) -> Tensor:
        return output.decoded if self.kdd_tap == "before" else output.activate(output.decoded)

    def _convert_logits(self, logits: Tensor, size: Sequence[int]) -> Tensor:
        """Resize to `size`, and move the background to channel 0. A model without one gets one of probability 0."""
        logits = resize_logits(logits, size)
        if (index := self.background_index) is None:
            return F.pad(logits, (0, 0, 0, 0, 1, 0), value=-1e4)
        return torch.cat([logits[:, index, None], logits[:, :index], logits[:, index + 1 :]], 1) if index else logits

    def _convert_labels(self, labels: Tensor) -> Tensor:
        """Renumber to match `_convert_logits`, with 0 for unlabeled pixels and −1 for ignored ones."""
        labels = labels.long()
        if (index := self.background_index) is None:
            return torch.where(labels == self.ignore_index, 0, torch.where(labels < 0, -1, labels + 1))
        converted = torch.where(labels == index, 0, labels + (labels < index)) if index else labels
        return converted.masked_fill((labels < 0) | (labels == self.ignore_index), -1)


def resize_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Return B×K×h×w `logits` resized bilinearly to `size`."""
    return logits if logits.shape[2:] == size else F.interpolate(logits, size, mode="bilinear")


def _validate_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be in {allowed}, not {value!r}.")
