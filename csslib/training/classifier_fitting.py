"""Fitting the new classes' weights alone, on features that are computed once: many iterations at almost no cost.

`classifier` is a linear layer or a convolution with a bias, whose first `num_old_classes` outputs stay unchanged.
Features are N×C inputs of the classifier, with C = `classifier.weight[0].numel()`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import binary_cross_entropy
from csslib.losses.replay import imagine_features, old_class_distillation, replay_loss
from csslib.training.loop import run_training_loop

BATCH_SIZE = 1024  # real features an iteration
NEGATIVE_BATCH_SIZE = 512
NEGATIVE_BATCH_COUNT = 16  # batches of negatives are generated once, and cycled
LEARNING_RATE = 0.005  # for features whose root mean square is 1
WEIGHT_DECAY = 0.02


@dataclass
class Negatives:
    """Synthetic features of the old classes, on which the classifier must keep the teacher's probabilities."""

    features: Tensor  # M×C, or K_o×M×C with `class_counts`
    teacher_logits: Tensor  # M×K_o, or K_o×M×K_o
    class_counts: Tensor | None = None  # K_o pixel counts, which weight the classes as in `replay_loss`
    weight: float = 3
    name: str = "imagined"  # of the loss term


def compute_logits(classifier: nn.Module, features: Tensor, num_classes: int | None = None) -> Tensor:
    """Return the …×K logits of …×C `features` for the first `num_classes` outputs, detached."""
    weight, bias = _get_weight_and_bias(classifier)
    return F.linear(features, weight.detach()[:num_classes], bias.detach()[:num_classes])


@torch.no_grad()
def initialize_new_classes(
    classifier: nn.Module,
    num_old_classes: int,
    background_index: int | None = 0,
    weight_offset: Tensor | float = 0,
    source: nn.Module | None = None,
) -> None:
    """Set the new outputs to the mean old weights plus `weight_offset`, and to the mean old foreground bias.

    The old values are read from `source`, by default `classifier` itself.
    """
    weight, bias = _get_weight_and_bias(source or classifier)
    new_weight = classifier.get_parameter("weight")[num_old_classes:]
    mean = weight[:num_old_classes].mean(0) + weight_offset
    new_weight.copy_(mean.unflatten(-1, new_weight.shape[1:]))
    foreground = [index for index in range(num_old_classes) if index != background_index] or [0]
    classifier.get_parameter("bias")[num_old_classes:] = bias[foreground].mean()


def build_targets(label_weights: Tensor, unlabeled_weights: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return N×K soft labels: `label_weights`, plus the N `unlabeled_weights` split by the N×K_o `teacher_logits`."""
    pseudo = teacher_logits.softmax(1) * unlabeled_weights[:, None]
    return label_weights + F.pad(pseudo, (0, label_weights.shape[1] - pseudo.shape[1]))


def generate_negatives(
    classifier: nn.Module,
    num_old_classes: int,
    features: Tensor,
    unlabeled_weights: Tensor,
    activate: Callable[[Tensor], Tensor] = lambda x: x,
    background_index: int | None = 0,
) -> Negatives:
    """Return negatives from `imagine_features`, which needs no stored data. `activate` precedes the classifier."""
    old_weight = _get_weight_and_bias(classifier)[0].detach()[:num_old_classes]
    count = NEGATIVE_BATCH_COUNT * NEGATIVE_BATCH_SIZE
    synthetic = activate(imagine_features(features, unlabeled_weights, old_weight, count, background_index))
    return Negatives(synthetic, compute_logits(classifier, synthetic, num_old_classes))


class ClassifierFit:
    """The criterion, optimizer and batches of `fit_classifier`, for a caller that checkpoints the loop.

    Args:
        classifier: The expanded classifier.
        features: N×C real features.
        targets: N×K weighted soft labels; see `build_targets`.
        negatives: Synthetic features of the old classes, if there are any.
        num_old_classes: The number of leading outputs that stay unchanged; 0 fits all of them.
        weight_offset: Added to the mean old weights, towards which the new weights decay.
        sigmoid: Whether each foreground class has its own sigmoid, instead of sharing a softmax.
    """

    def __init__(
        self,
        classifier: nn.Module,
        features: Tensor,
        targets: Tensor,
        negatives: Negatives | None,
        num_old_classes: int,
        weight_offset: Tensor | float = 0,
        sigmoid: bool = False,
    ) -> None:
        self.features = features
        self.targets = targets
        self.negatives = negatives
        self.num_old_classes = num_old_classes
        self.first_new = max(1, num_old_classes)  # the background is never a new class
        self.sigmoid = sigmoid
        self.scale = features.square().mean().sqrt().clamp(min=1e-3).item()
        old_weight = _get_weight_and_bias(classifier)[0].detach()[:num_old_classes]
        self.decay_center = old_weight.mean(0) + weight_offset if num_old_classes else 0
        self.optimizer = torch.optim.Adam(classifier.parameters(), LEARNING_RATE / self.scale, fused=True)
        self.weights = {"decay": WEIGHT_DECAY / max(1, targets.shape[1] - self.first_new) ** 0.5}
        if negatives:
            self.weights[negatives.name] = negatives.weight

    def sample_batches(self, iterations: range) -> Iterator[tuple[Tensor, slice]]:
        """Yield the indices of the real features and of the negatives, for each of the `iterations`."""
        for iteration in iterations:
            indices = torch.randint(len(self.features), (BATCH_SIZE,))
            yield indices, slice(iteration % NEGATIVE_BATCH_COUNT, None, NEGATIVE_BATCH_COUNT)

    def compute_terms(self, classifier: nn.Module, batch: tuple[Tensor, slice]) -> LossDict:
        """Return the unweighted terms for a `batch` from `sample_batches`."""
        indices, negative_indices = batch
        weight, bias = _get_weight_and_bias(classifier)
        new_weight = weight[self.num_old_classes :]
        weight = torch.cat([weight.detach()[: self.num_old_classes], new_weight])
        bias = torch.cat([bias.detach()[: self.num_old_classes], bias[self.num_old_classes :]])
        logits = F.linear(self.features[indices], weight, bias)
        terms = {
            "segmentation": self._compute_real_loss(logits, self.targets[indices]),
            "decay": (self.scale * (new_weight - self.decay_center)).square().sum(),
        }
        if negatives := self.negatives:
            logits = F.linear(negatives.features[..., negative_indices, :], weight, bias)
            teacher_logits = negatives.teacher_logits[..., negative_indices, :]
            terms[negatives.name] = self._compute_negative_loss(logits, teacher_logits, negatives.class_counts)
        return terms

    def _compute_real_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not self.sigmoid:
            return F.cross_entropy(logits, targets)
        positives = targets[:, self.first_new :]
        return binary_cross_entropy(logits[:, self.first_new :], positives, targets.sum(1, keepdim=True) - positives)

    def _compute_negative_loss(self, logits: Tensor, teacher_logits: Tensor, class_counts: Tensor | None) -> Tensor:
        if self.sigmoid:
            return binary_cross_entropy(logits[..., self.first_new :].flatten(0, -2), 0, 1)
        if class_counts is None:
            return old_class_distillation(logits, teacher_logits).mean()
        return replay_loss(logits, teacher_logits, class_counts)


def fit_classifier(
    classifier: nn.Module,
    features: Tensor,
    targets: Tensor,
    negatives: Negatives | None = None,
    *,
    num_old_classes: int,
    num_iterations: int = 150,
) -> LossDict:
    """Fit the new outputs of `classifier` in place, and return the last terms. `ClassifierFit` has the arguments."""
    fit = ClassifierFit(classifier, features, targets, negatives, num_old_classes)
    batches = fit.sample_batches(range(num_iterations))
    return run_training_loop(classifier, fit.compute_terms, fit.optimizer, batches, num_iterations, weights=fit.weights)


def estimate_drift(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """Return the C×C matrix and the shift that best map N×C features `before` to `after`, shrunk to the identity."""
    inputs = F.pad(before.cpu(), (0, 1), value=1).double()
    penalty = (1e-3 * len(inputs) + 1) * torch.eye(inputs.shape[1])
    change = torch.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ (after - before).cpu().double()).float()
    return (torch.eye(before.shape[1]) + change[:-1].T).to(before.device), change[-1].to(before.device)


@torch.no_grad()
def correct_prior(classifier: nn.Module, num_old_classes: int, image_fraction: float, power: float) -> None:
    """Multiply the new classes' odds by `image_fraction` ** `power`: a step's images overrepresent them."""
    classifier.get_parameter("bias")[num_old_classes:] += power * math.log(image_fraction)


def _get_weight_and_bias(classifier: nn.Module) -> tuple[Tensor, Tensor]:
    return classifier.get_parameter("weight").flatten(1).float(), classifier.get_parameter("bias").float()
