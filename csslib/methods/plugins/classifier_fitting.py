"""Warm-up and realignment: `training.classifier_fitting` before and after the main phase, as resumable phases."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.config import option
from csslib.losses.replay import draw_features
from csslib.methods.hooks import Plugin
from csslib.methods.plugins.feature_replay import ReplaySettings, get_statistics, move_gaussians
from csslib.methods.rehearsal import collect_features
from csslib.methods.step import Phase, PhaseFactory, Step
from csslib.training.classifier_fitting import (
    NEGATIVE_BATCH_COUNT,
    NEGATIVE_BATCH_SIZE,
    ClassifierFit,
    Negatives,
    build_targets,
    compute_logits,
    estimate_drift,
    generate_negatives,
    initialize_new_classes,
)

MAX_ITERATIONS = 10**15


class FittingSettings(ReplaySettings):
    """The settings of warm-up and realignment."""

    warmup: int = option(
        0, "iterations on the classifier alone that begin step 0, and end it", "step 0", ge=0, le=MAX_ITERATIONS
    )
    later_warmup: int = option(
        0, "iterations on the new outputs alone that begin each later step", "later", "extend", ge=0, le=MAX_ITERATIONS
    )
    realign: int = option(
        400,
        "with replay or later_warmup: iterations on the new outputs alone that end each later step",
        "later",
        "extend",
        ge=0,
        le=MAX_ITERATIONS,
    )


class FittingPlugin(Plugin):
    """Base class of the plugins that fit a step's outputs alone."""

    Settings = FittingSettings
    config: FittingSettings

    def build_phase(
        self,
        step: Step,
        name: str,
        num_iterations: int,
        features: list[Tensor],
        label_weights: Tensor,
        drift: tuple[Tensor, Tensor] | None = None,
    ) -> Phase:
        """Return the phase `name`, given the results of `collect_features` for the teacher first and the student last.

        `drift` maps the teacher's features to the student's, if they differ.
        """
        network = step.network
        student_features = network.activate(features[-1])
        targets = label_weights
        negatives = None
        if step.index:
            teacher_logits = compute_logits(step.get_teacher().classifier, network.activate(features[0]))
            targets = build_targets(F.pad(label_weights[:, 1:], (1, 0)), label_weights[:, 0], teacher_logits)
            negatives = self._build_negatives(step, student_features, label_weights[:, 0], drift)
        fit = ClassifierFit(
            network.classifier,
            student_features,
            targets,
            negatives,
            num_old_classes=step.old if step.index else 0,
            weight_offset=step.head_start,
            sigmoid=network.architecture.rule == "sigmoid",
        )
        compute_terms = partial(fit.compute_terms, network.classifier)
        return Phase(name, num_iterations, fit.optimizer, compute_terms, fit.sample_batches, fit.weights)

    def _build_negatives(
        self, step: Step, features: Tensor, unlabeled_weights: Tensor, drift: tuple[Tensor, Tensor] | None
    ) -> Negatives:
        """Draw from the Gaussians under `replay`; else from `step.negatives`; else from the classifier's weights."""
        classifier = step.network.classifier
        activate = step.network.activate
        if self.config.replay:
            counts, means, factors = get_statistics(step, "replay")
            drawn = draw_features(means, factors, NEGATIVE_BATCH_COUNT * max(1, NEGATIVE_BATCH_SIZE // step.old))
            teacher_logits = compute_logits(step.get_teacher().classifier, activate(drawn))
            moved = F.linear(drawn, *drift) if drift else drawn
            return Negatives(activate(moved), teacher_logits, counts, self.config.replay, "replay")
        if step.negatives is None:
            return generate_negatives(classifier, step.old, features, unlabeled_weights, activate)
        drawn = step.negatives[torch.randint(len(step.negatives), (NEGATIVE_BATCH_COUNT * NEGATIVE_BATCH_SIZE,))]
        return Negatives(drawn, compute_logits(classifier, drawn, step.old))


class Warmup(FittingPlugin):
    """Fits a step's outputs before any feature changes. It replaces the method's initialization of them.

    As copies of the background, the new outputs would tie with it on all content that their step does not show.
    Step 0 repeats the fit after its main phase, which weights all pixels equally and so erodes small objects.
    """

    cuda_graphs = True
    changes_first_step = False  # `warmup` is among the settings that identify a shared step 0

    @classmethod
    def is_on(cls, config: FittingSettings) -> bool:
        return bool(config.warmup or config.later_warmup)

    @torch.no_grad()
    def start_outputs(self, step: Step) -> None:
        if self.config.later_warmup:
            classifier = step.network.classifier
            teacher_classifier = step.get_teacher().classifier
            initialize_new_classes(classifier, step.old, weight_offset=step.head_start, source=teacher_classifier)
            classifier.get_parameter("bias")[0] = teacher_classifier.get_parameter("bias")[0]  # MiB's lowers it

    def phases(self, step: Step, stages: list[PhaseFactory]) -> list[PhaseFactory]:
        if step.index == 0 and self.config.warmup:
            build_phase = partial(self.build_warmup_phase, num_iterations=self.config.warmup)
            return [build_phase, *stages, partial(build_phase, name="realign")]
        if step.index and self.config.later_warmup:
            return [partial(self.build_warmup_phase, num_iterations=self.config.later_warmup), *stages]
        return stages

    def build_warmup_phase(self, step: Step, num_iterations: int, name: str = "warmup") -> Phase:
        """Return a phase on the current features, which in a later step are still the teacher's."""
        network = step.teacher or step.network.for_inference()
        return self.build_phase(step, name, num_iterations, *collect_features(step, network))


class Realignment(FittingPlugin):
    """Fits a later step's outputs again once the features have changed, and maps the old Gaussians to them."""

    cuda_graphs = True
    changes_first_step = False

    @classmethod
    def is_on(cls, config: FittingSettings) -> bool:
        return bool(config.realign and (config.replay or config.later_warmup))

    @classmethod
    def get_unused_settings(cls, config: FittingSettings) -> dict[str, str]:
        return {} if config.replay or config.later_warmup else {"realign": "replay and later_warmup are 0"}

    def phases(self, step: Step, stages: list[PhaseFactory]) -> list[PhaseFactory]:
        return [*stages, self.build_realignment_phase, self.apply_drift] if step.index else stages

    def build_realignment_phase(self, step: Step) -> Phase:
        """Estimate the affine map from the teacher's features to the student's, and replay through it."""
        features, label_weights = collect_features(step, step.get_teacher(), step.network.for_inference())
        self.drift = estimate_drift(*features)
        return self.build_phase(step, "realign", self.config.realign, features, label_weights, self.drift)

    def apply_drift(self, step: Step) -> None:
        """Map the old classes' Gaussians to the student's features, after the phase's last checkpoint."""
        move_gaussians(step.memory, *self.drift)
