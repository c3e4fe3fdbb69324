"""Corrections of the classifier's biases for class frequency."""

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.config import Config, option
from csslib.data.dataset import Dataset
from csslib.data.tiles import count_images
from csslib.methods.hooks import Plugin
from csslib.methods.plugins.feature_replay import get_statistics, validate_statistics_enabled
from csslib.methods.step import PhaseFactory, Step
from csslib.training.classifier_fitting import correct_prior


def compute_logit_offsets(counts: Tensor, power: float) -> Tensor:
    """Return K bias offsets that multiply each class's odds by (max(`counts`) / its pixel count) ** power."""
    return power * torch.where(counts > 0, counts.max() / counts, 1).log()


class LogitAdjustment(Plugin):
    """Raises the odds of step 0's rare classes as step 1 starts (Menon et al., 2021). Distillation preserves them."""

    cuda_graphs = True

    class Settings(Config):
        balance: float = option(
            0,
            "before step 1, multiply each class's odds by this power of its inverse frequency; 0 for none",
            "later",
            "extend",
            ge=0,
            le=1,
        )

    config: Settings

    @classmethod
    def is_on(cls, config: Settings) -> bool:
        return config.balance > 0

    @classmethod
    def validate_inputs(cls, config: Settings, dataset: Dataset) -> None:
        validate_statistics_enabled(config, "balance")

    @torch.no_grad()
    def start_outputs(self, step: Step) -> None:
        if step.index == 1:
            offsets = compute_logit_offsets(get_statistics(step, "balance")[0], self.config.balance)
            step.get_teacher().classifier.get_parameter("bias").add_(offsets)
            step.network.classifier.get_parameter("bias").add_(F.pad(offsets, (0, step.new)))


class PriorCorrection(Plugin):
    """Ends a later step by multiplying its classes' odds by (its image count / the largest step's) ** `prior`."""

    cuda_graphs = True
    changes_first_step = False

    class Settings(Config):
        prior: float = option(
            0,
            "multiply a later step's classes' odds by this power of its fraction of the images",
            "later",
            "extend",
            ge=0,
            le=2,
        )

    config: Settings

    @classmethod
    def is_on(cls, config: Settings) -> bool:
        return config.prior > 0

    def phases(self, step: Step, stages: list[PhaseFactory]) -> list[PhaseFactory]:
        return [*stages, self.correct_biases] if step.index else stages

    def correct_biases(self, step: Step) -> None:
        """Lower the new biases. Steps may overlap, so the largest one represents the whole data set."""
        image_count = count_images(step.data)
        fraction = image_count / max([image_count, *step.earlier_image_counts])
        correct_prior(step.network.classifier, step.old, fraction, self.config.prior)
