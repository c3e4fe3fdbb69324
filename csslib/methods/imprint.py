"""Weight imprinting (after Qi et al., 2018): a trained network's classifier is solved for, and no feature changes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from csslib.config import Config
from csslib.errors import UserError
from csslib.inference.calibration import add_temperature_scales
from csslib.losses.replay import draw_features
from csslib.methods.base import Method
from csslib.methods.closed_form import LinearHead
from csslib.methods.least_change import append_one, compute_class_means
from csslib.methods.plugins import STATISTICS, ClassStatistics, Realignment, Warmup
from csslib.methods.registry import register
from csslib.methods.step import Step
from csslib.model.encoder_decoder import EncoderDecoder
from csslib.model.network import Architecture, ClassMap

SYNTHETIC_COUNT = 2**15  # features drawn from the class Gaussians, in place of the old images
DETECTOR_THRESHOLD = 0.35  # the score at which a new class ties with the outputs that it was mistaken for
DETECTOR_GAIN = 10.0  # logits for each unit of a detector's score


@register
class Imprint(Method):
    """`extend` uses it for a few images, for strokes, and for corrections of known classes. See docs/ridge.md."""

    name = "imprint"
    plugins = (Warmup, Realignment, ClassStatistics)  # the first two for step 0
    closed_form = True
    changes_first_step = False
    stored_state = "Gaussians"
    color = "#00B8B8"

    @classmethod
    def get_used_settings(cls) -> list[str]:
        later = cls.get_settings_model().names("later")
        return [name for name in super().get_used_settings() if name not in later or name == "max_photos"]

    @classmethod
    def get_unused_settings(cls, config: Config) -> dict[str, str]:
        unused = [name for name in type(config).model_fields if name not in cls.get_used_settings()]
        return dict.fromkeys(unused, "imprint solves for a later step, and has no updates")

    @classmethod
    def validate_state(cls, memory: Mapping[str, Tensor]) -> None:
        validate_statistics(memory)

    @classmethod
    def calibrate_classes(cls, classes: ClassMap, architecture: Architecture, image_counts: Sequence[int]) -> ClassMap:
        return add_temperature_scales(classes, architecture, image_counts)

    def fit(self, step: Step, loop: Callable[[], None]) -> None:
        if step.index:
            self.imprint(step)
        else:
            loop()

    def imprint(self, step: Step) -> None:
        """Solve for the classifier of a later `step`."""
        ClassifierHead(step.network, step.memory, step.old, step.has_background).fit_step(step)


class ClassifierHead(LinearHead[EncoderDecoder]):
    """The classifier of a network that was trained by gradient descent. Its scores are logits."""

    def get_weight(self) -> Tensor:
        weight, bias = self.network.classifier_rows()
        return torch.cat([weight, bias[:, None]], 1).detach().T

    def set_weight(self, weight: Tensor) -> None:
        classifier = nn.Conv2d(len(weight) - 1, weight.shape[1], 1, device="meta")
        parameters = {"weight": weight[:-1].T.contiguous()[..., None, None], "bias": weight[-1].clone()}
        classifier.load_state_dict(parameters, assign=True)
        self.network.classifier = classifier

    def flatten_features(self, feature_maps: Tensor) -> Tensor:
        return append_one(self.network.activate(feature_maps.float()).flatten(2).mT)

    @cached_property
    def old_gram(self) -> Tensor:
        """Of draws from the old classes' Gaussians, each class weighted by the square root of its pixel count."""
        validate_statistics(self.state)
        counts, means, factors = (self.state[name][: self.num_old_classes] for name in STATISTICS)
        with torch.random.fork_rng(devices=[]):  # the same draws on every device, and in the painting preview
            torch.default_generator.manual_seed(0)
            drawn = draw_features(means.cpu(), factors.cpu(), SYNTHETIC_COUNT // len(counts)).to(means.device)
        drawn = append_one(self.network.activate(drawn))
        weights = counts.sqrt() * counts.sum() / (counts.sqrt().sum() * drawn.shape[1]).clamp(min=1)
        features = (drawn * weights.sqrt()[:, None, None]).flatten(0, 1)
        return features.T @ features

    def score_features(self, features: Tensor, grid: Sequence[int], images: Tensor) -> Tensor:
        return self.network.score(features[..., :-1].mT.unflatten(2, grid), images)  # activating twice changes nothing

    def append_detectors(self, old_weight: Tensor, detectors: Tensor, cross: Tensor, is_own_scale: bool) -> Tensor:
        """A new logit is that of the old outputs that the class was mistaken for, raised or lowered by its detector."""
        mistaken_for = (compute_class_means(cross) @ old_weight).softmax(1)
        new_weight = old_weight @ mistaken_for.T + DETECTOR_GAIN * detectors
        new_weight[-1] -= DETECTOR_GAIN * DETECTOR_THRESHOLD
        return torch.cat([old_weight, new_weight], 1)


def validate_statistics(state: Mapping[str, Tensor]) -> None:
    """Raise a `UserError` if a step's `state` has no class Gaussians."""
    if not state.keys() >= set(STATISTICS):
        raise UserError(
            "This run stored no class statistics, which `imprint` and painting need to protect its classes. "
            "`extend` can still add new classes to it, with `method` left out."
        )
