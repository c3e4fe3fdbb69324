"""Feature replay: synthetic features substitute for the old images (after STAR, Chen et al., NeurIPS 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def as_rows(features: Tensor) -> Tensor:
    """Flatten B×C×h×w `features` to B·h·w×C, in float32."""
    return features.float().permute(0, 2, 3, 1).flatten(0, 2)


def moment(features: Tensor) -> Tensor:
    """Return Σ [x, 1][x, 1]ᵀ over N×C `features` x. Sum it over the batches."""
    augmented = F.pad(features, (0, 1), value=1)
    return augmented.T @ augmented


def gaussians(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return K pixel counts, K×C means and K×C×C Cholesky factors of the covariances, from K stacked `moments`."""
    moments = moments.cpu().double()
    counts = moments[:, -1, -1]
    averaged = moments / counts.clamp(min=1)[:, None, None]
    means = averaged[:, -1, :-1]
    covariances = averaged[:, :-1, :-1] - means[:, :, None] * means[:, None, :]
    # A class with fewer pixels than channels has a singular covariance, which rounding can make indefinite.
    jitter = 1e-6 + 1e-5 * averaged[:, :-1, :-1].diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    factors = torch.linalg.cholesky(covariances + jitter * torch.eye(means.shape[1]))
    return counts.float(), means.float(), factors.float().contiguous()


def draw_features(means: Tensor, factors: Tensor, samples: int) -> Tensor:
    """Return K×`samples`×C draws from the Gaussians with K×C `means` and K×C×C covariance `factors`."""
    noise = torch.randn(len(means), samples, means.shape[1], device=means.device)
    return means[:, None] + noise @ factors.mT


def imagine_features(
    features: Tensor, unlabeled_weights: Tensor, weight: Tensor, samples: int, background_index: int | None = 0
) -> Tensor:
    """Return `samples`×C synthetic features that an old classifier assigns to its classes, from no stored data.

    Each is one of the N×C `features`, drawn in proportion to the N `unlabeled_weights`, and shifted along a foreground
    class's row of the K×C classifier `weight`.
    """
    origins = features[torch.multinomial(unlabeled_weights + 1e-9, samples, replacement=True)]
    foreground = torch.tensor([index for index in range(len(weight)) if index != background_index] or [0])
    directions = F.normalize(weight - weight.mean(0), dim=1)[foreground[torch.randint(len(foreground), (samples,))]]
    spread = (features - features.mean(0)).norm(dim=1).mean()
    return origins + directions * spread * torch.empty_like(origins[:, :1]).uniform_(0.75, 2.25)


def old_class_distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the cross-entropy of …×K `student` logits against …×K_o `teacher` logits, with 0 for each new class."""
    return -(teacher.float().softmax(-1) * student.float().log_softmax(-1)[..., : teacher.shape[-1]]).sum(-1)


def replay_loss(student: Tensor, teacher: Tensor, counts: Tensor) -> Tensor:
    """Return `old_class_distillation` on the logits of `draw_features`, weighted by the root of the pixel `counts`.

    The background counts as the rarest class: the step's images show plenty, and its Gaussian hides future classes.
    """
    weights = torch.cat([torch.where(counts > 0, counts, torch.inf).amin().minimum(counts[:1]), counts[1:]]).sqrt()
    return (old_class_distillation(student, teacher).mean(1) * weights).sum() / weights.sum().clamp(min=1)
