"""What `extend` did to a model: the scores of the classes that it trained, and how far the old ones moved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from csslib.architectures.ridge import RidgeNetwork
from csslib.config import Config
from csslib.data.dataset import IGNORE, Sample
from csslib.data.loader import one_pass
from csslib.data.scenario import StepDataset, filter_by_classes
from csslib.data.tiles import split_into_tiles
from csslib.inference.evaluation import match_class_names, score_model
from csslib.inference.segmenter import Segmenter
from csslib.inference.sliding_window import predict_outputs
from csslib.losses.replay import draw_features
from csslib.losses.ridge import symmetrize_gram
from csslib.methods.least_change import compute_class_means
from csslib.methods.plugins import STATISTICS
from csslib.metrics import confusion_matrix, mean_iou, summarize_iou
from csslib.model.encoder_decoder import EncoderDecoder
from csslib.runs.reports import describe_missed_classes
from csslib.runtime.hardware import CPU
from csslib.runtime.progress import log
from csslib.training.classifier_fitting import estimate_drift

IMAGES_PER_CLASS = 10  # training images on which both models are run
SYNTHETIC_COUNT = 2**14  # features drawn from the stored statistics
MAX_DRIFT_PATCHES = 2**15
MIN_RECALL = 0.01  # a class that is found in less of its own labeled pixels was not learned


@dataclass(frozen=True)
class Comparison:
    """Compares an extended model with its parent.

    Attributes:
        before: The parent's model.
        state: The state that the parent's step stored.
        train: The step's training images.
        old_data: Labeled images of the old classes, as `select_evaluation_samples` returns them.
        config: The step's settings.
        changes_features: Whether the step trains more than the head.
    """

    before: Segmenter
    state: Mapping[str, Tensor]
    train: StepDataset
    old_data: tuple[StepDataset, dict[str, Any]] | None
    config: Config
    changes_features: bool

    def score_step(self, after: Segmenter, held_out: StepDataset) -> dict[str, Any]:
        """Return the step's entries for results.json. Old classes are scored on `old_data` alone."""
        class_map = after.outputs
        old_names = self.before.outputs.names
        held_out_iou = score_model(after, held_out, self.config)["iou"]
        iou = {name: value for name, value in held_out_iou.items() if name not in old_names}
        improved = {}
        if corrected := sorted({output for output in self.train.outputs.values() if output < len(old_names)}):
            iou_before = score_model(self.before, self._restrict_to_old(held_out), self.config)["iou"]
            for name in (old_names[output] for output in corrected):
                improved[name] = {"before": iou_before[name], "after": held_out_iou[name]}
        forgetting = None
        if self.old_data:
            old_iou, forgetting = self._measure_forgetting(after, *self.old_data)
            iou |= old_iou
        values = [iou.get(name) for name in class_map.names]
        scores = summarize_iou(values, class_map.names, class_map.first, class_map.has_background)
        extension = {"moved": self._measure_held_out(after, held_out), "improved": improved, "forgetting": forgetting}
        extension |= self._measure_classes(after)
        return scores | ({} if self.old_data else {"all": None}) | {"extension": extension}

    def _measure_forgetting(
        self, after: Segmenter, data: StepDataset, counts: dict[str, Any]
    ) -> tuple[dict[str, float | None], dict[str, Any]]:
        """The old classes' IoU on `data` after the step, and the step's `forgetting` entry."""
        iou_before = score_model(self.before, data, self.config, keep=True)["iou"]
        data = replace(data, outputs=match_class_names(data.dataset, after.outputs))
        iou_after = score_model(after, data, self.config, keep=True)["iou"]
        old_iou = {name: iou_after[name] for name in iou_before}
        return old_iou, {
            "before": mean_iou(iou_before.values()),
            "after": mean_iou(old_iou.values()),
            "background_before": iou_before[after.outputs.names[0]] if after.outputs.has_background else None,
            "new": {name: value for name, value in iou_after.items() if name not in old_iou and value is not None},
            "val_images": len(data),
            **counts,
        }

    def _measure_held_out(self, after: Segmenter, held_out: StepDataset) -> float | None:
        """The percentage of held-out pixels outside the new classes whose predicted class changed."""
        counts = self._count_transitions(after, held_out, held_out.samples, only_old_labels=True)[0]
        return 100 * (1 - counts.trace() / counts.sum()).item() if counts.any() else None

    def _measure_classes(self, after: Segmenter) -> dict[str, Any]:
        """The entries `moved_by_class` and `missed`."""
        names = after.outputs.names
        samples: dict[Sample, None] = {}
        for class_id in self.train.outputs:
            samples |= dict.fromkeys(filter_by_classes(self.train.samples, [class_id])[:IMAGES_PER_CLASS])
        selected = list(samples) or self.train.samples[:IMAGES_PER_CLASS]
        on_images, by_label = self._count_transitions(after, self.train, selected)
        on_statistics = self._count_synthetic_transitions(after, replace(self.train, samples=selected))
        moved = {
            names[output]: {
                "images": _compute_moved_percentage(on_images, output),
                "statistics": _compute_moved_percentage(on_statistics, output),
            }
            for output in range(int(after.outputs.closed), len(self.before.outputs.ids))
        }
        is_missed = by_label.diagonal() < MIN_RECALL * by_label.sum(1)
        missed = [name for output, name in enumerate(names) if output and is_missed[output]]
        if missed:
            log.warning(describe_missed_classes(missed))
        return {"moved_by_class": moved, "missed": missed}

    def _count_transitions(
        self, after: Segmenter, data: StepDataset, samples: Iterable[Sample], only_old_labels: bool = False
    ) -> tuple[Tensor, Tensor]:
        """K×K pixel counts of `samples` by the predictions before and after, and by label and prediction after."""
        num_classes = len(after.outputs.ids)
        transitions = torch.zeros(num_classes, num_classes, dtype=torch.int64)
        by_label = torch.zeros_like(transitions)
        for sample in samples:
            image, mask = replace(data, samples=[sample])[0]
            labels = torch.from_numpy(mask)
            old_outputs, new_outputs = (_predict_outputs(model, image) for model in (self.before, after))
            if only_old_labels:
                old_outputs[(labels < 0) | (labels >= len(self.before.outputs.ids))] = IGNORE
            transitions += confusion_matrix(new_outputs, old_outputs, num_classes)
            by_label += confusion_matrix(new_outputs, labels, num_classes)
        return transitions, by_label

    @torch.no_grad()
    def _count_synthetic_transitions(self, after: Segmenter, data: StepDataset) -> Tensor | None:
        """K×K counts of draws from the stored statistics by the predictions before and after; None with none stored."""
        old_network, new_network = self.before.network, after.network
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            if isinstance(old_network, RidgeNetwork) and isinstance(new_network, RidgeNetwork):
                scores = _draw_ridge_scores(self.state["gram"], old_network.weight.cpu(), new_network.weight.cpu())
            elif self.state.keys() >= set(STATISTICS):
                counts, means, factors = (self.state[name] for name in STATISTICS)
                drawn = draw_features(means, factors, SYNTHETIC_COUNT // len(counts))[counts > 0].flatten(0, 1)
                moved = F.linear(drawn, *self._estimate_drift(after, data)) if self.changes_features else drawn
                scores = (_classify_features(self.before, drawn), _classify_features(after, moved))
            else:
                return None
        start = int(after.outputs.closed)
        old_outputs, new_outputs = (values[:, start:].argmax(1) + start for values in scores)
        return confusion_matrix(new_outputs, old_outputs, len(after.outputs.ids))

    def _estimate_drift(self, after: Segmenter, data: StepDataset) -> tuple[Tensor, Tensor]:
        """The affine map from the parent's features to the extended model's, fitted on `data`."""
        data = split_into_tiles(data, after.tile)
        features: tuple[list[Tensor], list[Tensor]] = ([], [])
        for batch in one_pass(data, self.config, CPU):
            for model, parts in zip((self.before, after), features, strict=True):
                patches = model.network.encode(model.hardware.to_device(batch[0])).movedim(1, -1).flatten(0, 2)
                parts.append(
                    patches[:: 1 + len(patches) * len(data) // len(batch[0]) // MAX_DRIFT_PATCHES].float().cpu()
                )
        return estimate_drift(*map(torch.cat, features))

    def _restrict_to_old(self, data: StepDataset) -> StepDataset:
        old_count = len(self.before.outputs.ids)
        return replace(data, outputs={key: output for key, output in data.outputs.items() if output < old_count})


def _predict_outputs(model: Segmenter, image: Image.Image) -> Tensor:
    """H×W output indices. The frozen layers' result is cached, since both models and the training share it."""
    blocks = model.score_image(image, keep_prefix=True)
    return torch.cat([predict_outputs(block.scores, block.size).cpu() for block in blocks])


def _classify_features(model: Segmenter, features: Tensor) -> Tensor:
    """N×K scores of N×C decoder features."""
    network = model.network
    assert isinstance(network, EncoderDecoder)
    logits = F.linear(network.activate(features), *(values.cpu() for values in network.classifier_rows()))
    return F.pad(logits[:, 1:], (1, 0)) if network.architecture.rule == "sigmoid" else logits


def _draw_ridge_scores(gram: Tensor, old_weight: Tensor, new_weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both heads' scores on draws from one Gaussian for each class, with a shared covariance.

    A head W solves XᵀΛX W ≈ XᵀY, so the Gram matrix and the old head give back the classes' sizes and means.
    """
    moment = symmetrize_gram(gram) / gram[-1, -1]
    cross = moment @ old_weight.double()
    cross = cross[:, cross[-1] > 1e-6]
    weight = torch.cat([old_weight, new_weight], 1).double()
    means = compute_class_means(cross) @ weight
    variances, axes = torch.linalg.eigh(
        weight.T @ moment @ weight - means.T @ (F.normalize(cross[-1], 1, 0)[:, None] * means)
    )
    factor = axes * variances.clamp(min=0).sqrt()
    scores = draw_features(means.float(), factor.float(), SYNTHETIC_COUNT // len(means)).flatten(0, 1)
    return scores[:, : old_weight.shape[1]], scores[:, old_weight.shape[1] :]


def _compute_moved_percentage(transitions: Tensor | None, output: int) -> float | None:
    """Of the pixels that were predicted as `output`; None if there were none."""
    if transitions is None or not transitions[output].any():
        return None
    return 100 * (1 - transitions[output, output] / transitions[output].sum()).item()
