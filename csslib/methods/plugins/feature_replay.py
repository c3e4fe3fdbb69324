"""One Gaussian of decoder features for each class, and feature replay from them (after STAR, Chen et al., 2023)."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.config import Config, option
from csslib.data.dataset import Dataset
from csslib.data.loader import Batch
from csslib.errors import UserError
from csslib.losses.kdd import shrink_labels
from csslib.losses.objective import LossDict
from csslib.losses.replay import as_rows, draw_features, gaussians, moment, replay_loss
from csslib.methods.hooks import Groups, MergedState, Plugin
from csslib.methods.rehearsal import collect_features
from csslib.methods.step import Step
from csslib.model.encoder_decoder import Output
from csslib.training.classifier_fitting import estimate_drift

STATISTICS = ("class_counts", "class_means", "class_factors")  # K, K×C and K×C×C, in `step.memory`
REPLAY_SAMPLES = 64  # for each old class in each iteration


class ClassStatistics(Plugin):
    """Fits a Gaussian to each class that a step adds, and in step 0 to the background, for replay and `extend`."""

    cuda_graphs = True
    initial_means: Tensor | None = None

    class Settings(Config):
        class_statistics: bool = option(
            True, "store a Gaussian of each class's features, for replay, extend and edit", "gradient", "step 0"
        )

    @classmethod
    def is_on(cls, config: Settings) -> bool:
        return config.class_statistics

    def before_step(self, step: Step) -> None:
        self.initial_means = step.memory.get("class_means")

    def remember(self, step: Step) -> None:
        num_classes = step.old + step.new
        first_class = step.old if step.index else 0
        stored_count = len(step.memory.get("class_counts", ()))
        if stored_count == num_classes:  # a shared step 0 has them already
            return
        if stored_count != first_class:  # an earlier step stored none, and its images are gone
            step.memory = {name: values for name, values in step.memory.items() if name not in STATISTICS}
            return
        network = step.network.for_inference()
        if self.initial_means is not None and torch.equal(self.initial_means, step.memory["class_means"]):
            features, _ = collect_features(step, step.get_teacher(), network)  # no phase has compensated the drift
            move_gaussians(step.memory, *estimate_drift(*features))
        width = network.classifier.in_channels + 1
        moments = torch.zeros(num_classes - first_class, width, width, device=step.hardware.device)
        for images, labels in step.one_pass(step.config.loss_stride):
            feature_map = step.encode(network, images)
            flattened = as_rows(feature_map)
            labels = shrink_labels(labels, feature_map.shape[2:]).flatten()
            for index in labels[labels >= first_class].unique().tolist():  # one at a time: there may be a thousand
                moments[index - first_class] += moment(flattened[labels == index])
        if not (step.has_background or step.index):
            moments[0] = 0  # those pixels belong to future classes
        fitted = zip(*map(gaussians, step.all_reduce(moments).split(16)), strict=True)
        for name, chunks in zip(STATISTICS, fitted, strict=True):
            earlier = [step.memory[name]] if step.index else []
            step.memory[name] = torch.cat([*earlier, *(chunk.to(step.hardware.device) for chunk in chunks)])

    @classmethod
    def merge_state(cls, memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
        if not memory.keys() >= set(STATISTICS):
            return {}
        merged = [_merge_gaussians(*(memory[name][list(group)] for name in STATISTICS)) for group in groups]
        return dict(zip(STATISTICS, map(torch.stack, zip(*merged, strict=True)), strict=True))


class ReplaySettings(Config):
    """The setting of feature replay, which classifier fitting reads too."""

    replay: float = option(0, "the weight of feature replay; 0 for none", "later", "extend", ge=0)


class Replay(Plugin):
    """Trains the classifier on draws from the old classes' Gaussians, which are negatives for the new classes."""

    Settings = ReplaySettings
    config: ReplaySettings
    cuda_graphs = True

    @classmethod
    def is_on(cls, config: ReplaySettings) -> bool:
        return config.replay > 0

    @classmethod
    def validate_inputs(cls, config: ReplaySettings, dataset: Dataset) -> None:
        validate_statistics_enabled(config, "replay")

    def before_step(self, step: Step) -> None:
        get_statistics(step, "replay")

    def extra_loss(self, step: Step, batch: Batch, student: Output, teacher: Output | None) -> LossDict:
        counts, means, factors = get_statistics(step, "replay")
        synthetic_features = student.activate(draw_features(means, factors, REPLAY_SAMPLES))
        student_logits = F.linear(synthetic_features, *step.network.classifier_rows())
        teacher_logits = F.linear(synthetic_features, *step.get_teacher().classifier_rows())
        return {"replay": replay_loss(student_logits, teacher_logits, counts)}

    def weights(self, step: Step) -> dict[str, float]:
        return {"replay": self.config.replay}


def validate_statistics_enabled(config: Config, setting: str) -> None:
    """Raise a UserError if `config` disables the class statistics that the nonzero `setting` needs."""
    if not getattr(config, "class_statistics", True):
        raise UserError(
            f"class_statistics=False cannot go with {setting}={getattr(config, setting)}. Give {setting}=0."
        )


def get_statistics(step: Step, setting: str) -> list[Tensor]:
    """Return the old classes' `STATISTICS`, or raise a UserError that names the `setting` that needs them."""
    if len(step.memory.get("class_counts", ())) != step.old:
        raise UserError(
            f"{setting} needs class statistics, which step {step.index - 1} did not store. Give {setting}=0."
        )
    return [step.memory[name] for name in STATISTICS]


def move_gaussians(memory: dict[str, Tensor], matrix: Tensor, shift: Tensor) -> None:
    """Map the Gaussians in `memory`, if it has any, to the student's features, by the result of `estimate_drift`."""
    if "class_means" in memory:
        memory["class_means"] = F.linear(memory["class_means"], matrix, shift)
        memory["class_factors"] = matrix @ memory["class_factors"]


def _merge_gaussians(counts: Tensor, means: Tensor, factors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and Cholesky factor of the union of several Gaussians' pixels."""
    if len(counts) == 1 or not counts.any():
        return counts[0], means[0], factors[0]
    fractions = (counts / counts.sum()).double()
    mean = fractions @ means.double()
    spread = torch.cat([factors.double(), (means.double() - mean)[..., None]], 2)
    covariance = (fractions[:, None, None] * (spread @ spread.mT)).sum(0)
    return counts.sum(), mean.float(), torch.linalg.cholesky(covariance).float()
