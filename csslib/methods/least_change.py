"""The least change to a linear head that fits a step's labels, even those of one image.

A change is measured on the earlier steps' features, which are known only by their Gram matrix XᵀΛX. New classes are
a ridge regression in which those features have the target 0. Corrections of known classes minimize a hinge loss, so
that a patch that is already right changes nothing. Every feature vector ends in a 1, which carries the bias, so the
last row of a sum holds its total weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

GRAM_BLOCK_SIZE = 256
MIN_STEP_WEIGHT = 0.25  # of a step's features, as a fraction of the earlier steps'
PENALTY = 0.0017  # for one image, as a fraction of the Gram matrix's trace
MAX_IMAGE_COUNT = 100  # the penalty falls no further for more images
TYPICAL_SCORE = 0.82  # of a detector on its class, in images that it was not fitted to
ONE_IMAGE_EXCESS = 0.8  # how much higher it scores on its own patches, if it was fitted to one image

CORRECTION_SHRINKAGE = 0.003  # added to the Gram matrix's diagonal, as a fraction of its mean
CORRECTION_ITERATIONS = 40


def compute_sums(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return XᵀΛX and XᵀY for N×D `features` and N×K `targets`. Λ holds the sums of the targets' rows.

    Only the upper triangle of the symmetric XᵀΛX is valid.
    """
    weighted = features * targets.sum(1, keepdim=True)
    gram = features.new_zeros(features.shape[1], features.shape[1])
    for start in range(0, len(gram), GRAM_BLOCK_SIZE):
        block = slice(start, start + GRAM_BLOCK_SIZE)
        gram[block, start:] = weighted[:, block].T @ features[:, start:]
    return gram, features.T @ targets


def compute_own_scores(weight: Tensor, cross: Tensor) -> Tensor:
    """Return each class's mean score on its own patches, from the D×K `weight` and XᵀY (`cross`)."""
    return (weight * cross).sum(0) / cross[-1].clamp(min=1e-6)


def compute_boost(old_gram: Tensor, gram: Tensor, fraction: float) -> Tensor:
    """Return the factor, at least 1, that raises the total weight in `gram` to `fraction` of that in `old_gram`."""
    return (fraction * old_gram[-1, -1] / gram[-1, -1].clamp(min=1e-6)).clamp(min=1)


def least_change(old_gram: Tensor, gram: Tensor, cross: Tensor, image_count: float) -> Tensor:
    """Solve for weights that fit a step's targets, and give about 0 on the earlier steps' features.

    Args:
        old_gram: D×D, XᵀΛX of the earlier steps. Only the upper triangle is read.
        gram: D×D, XᵀΛX of this step, likewise.
        cross: D×K, XᵀY of this step.
        image_count: Fewer images raise the penalty, since one object is seldom typical of its class.

    Returns:
        D×K weights.
    """
    boost = compute_boost(old_gram, gram, MIN_STEP_WEIGHT)
    matrix = old_gram.addcmul(gram, boost).cpu()
    matrix.diagonal().add_(PENALTY * matrix.trace() / min(max(image_count, 1), MAX_IMAGE_COUNT))
    upper = torch.linalg.cholesky(matrix, upper=True)
    return torch.cholesky_solve((boost * cross).cpu(), upper, upper=True).to(cross.device)


def as_detectors(change: Tensor, cross: Tensor, image_counts: Tensor) -> Tensor:
    """Scale each of the D×K columns of `change` to score about `TYPICAL_SCORE` on its class in unseen images.

    `cross` is the classes' D×K XᵀY, and `image_counts` the number of images that show each.
    """
    training_score = TYPICAL_SCORE + ONE_IMAGE_EXCESS / image_counts.clamp(min=1)
    return change * training_score / compute_own_scores(change, cross).clamp(min=1e-3)


@dataclass(frozen=True)
class Constraints:
    """N requirements that one output outscore some others on a patch."""

    features: Tensor  # N×D
    targets: Tensor  # N outputs
    competitors: Tensor  # N×K, true for the outputs that the target must outscore
    weights: Tensor  # N


def factorize_gram(old_gram: Tensor) -> Tensor:
    """Return the upper Cholesky factor of the earlier features' second moment, from the upper triangle of XᵀΛX."""
    moment = old_gram.cpu().double() / old_gram[-1, -1].item()
    moment.diagonal().add_(CORRECTION_SHRINKAGE * moment.diagonal().mean())
    return torch.linalg.cholesky(moment, upper=True).float()


@torch.enable_grad()
def solve_correction(
    weight: Tensor,
    constraints: Constraints,
    factor: Tensor,
    margin: float,
    penalties: Sequence[float],
    max_error: float,
    all_reduce: Callable[[Tensor], Tensor] = lambda values: values,
) -> Tensor:
    """Find the change to a head that meets `constraints`, and moves the earlier features' scores least.

    Args:
        weight: The D×K head.
        constraints: This process's constraints.
        factor: The result of `factorize_gram`.
        margin: By how much a target must outscore its competitors.
        penalties: Weights of the mean squared change of the earlier features' scores, against the squared hinge loss.
            Each is tried in turn, until few enough constraints are violated.
        max_error: This process's share of the total weight of constraints that may stay violated.
        all_reduce: Sums a tensor over the processes.

    Returns:
        The D×K change.
    """
    scores = constraints.features @ weight / margin
    # In whitened coordinates the penalty is a plain sum of squares, and L-BFGS needs few iterations.
    whitened = torch.linalg.solve_triangular(factor, constraints.features.cpu(), upper=True, left=False).to(scores)
    change = weight.new_zeros(weight.shape, requires_grad=True)

    def compute_violations() -> Tensor:
        changed = scores + whitened @ change
        return (1 + changed - changed.gather(1, constraints.targets[:, None])).relu() * constraints.competitors

    def compute_loss(penalty: float) -> Tensor:
        hinge = compute_violations().square().sum(1) @ constraints.weights
        change.grad = all_reduce(torch.autograd.grad(hinge, change)[0]) + 2 * penalty * change.detach()
        return all_reduce(hinge.detach()) + penalty * change.detach().square().sum()

    for penalty in penalties:
        optimizer = torch.optim.LBFGS([change], max_iter=CORRECTION_ITERATIONS, line_search_fn="strong_wolfe")
        optimizer.step(partial(compute_loss, penalty))
        is_wrong = compute_violations().amax(1) >= 1
        if all_reduce(is_wrong.float() @ constraints.weights - max_error) <= 0:
            break
    return margin * torch.linalg.solve_triangular(factor, change.detach().cpu(), upper=True).to(weight)


def compute_class_means(cross: Tensor) -> Tensor:
    """Return each class's mean feature, K×D, from the D×K XᵀY."""
    return (cross / cross[-1].clamp(min=1e-6)).T


def append_one(features: Tensor) -> Tensor:
    """Append a 1, which carries the bias, to the last axis of `features`."""
    return F.pad(features, (0, 1), value=1)
