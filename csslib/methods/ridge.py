"""A frozen backbone and a closed-form head (after ACIL and SegACIL): one pass a step, and no backpropagation."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.architectures.ridge import RidgeNetwork
from csslib.config import Config
from csslib.losses.ridge import solve
from csslib.methods.base import Method
from csslib.methods.closed_form import LinearHead
from csslib.methods.hooks import Groups, MergedState
from csslib.methods.least_change import compute_boost, compute_class_means, compute_own_scores
from csslib.methods.registry import register
from csslib.methods.step import Step
from csslib.model.build import DINOV2_S

PENALTY = 20.0  # γ, in step 0
MIN_OWN_SCORE = 0.1  # a class that scores less on its own patches is scaled up no further
MIN_STORED_WEIGHT = 0.04  # of a step in the stored Gram matrix, as a fraction of the earlier steps'


@register
class Ridge(Method):
    """Stores one Gram matrix, with which each step solves for the head. See docs/ridge.md."""

    name = "ridge"
    head = "ridge"
    plugins = ()
    closed_form = True
    shares_background = False
    stored_state = "a Gram matrix"
    color = "#332288"

    @classmethod
    def defaults(cls, config: Config, kind: str) -> dict[str, Any]:
        return {} if config.backbone == "tiny" else {"backbone": DINOV2_S, "size": 336}

    @classmethod
    def merge_state(cls, memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
        """The Gram matrix does not depend on the classes. Format 1's other sums are no longer read."""
        return {"gram": memory["gram"], "cross": None, "usual_score": None} if "gram" in memory else {}

    def fit(self, step: Step, loop: Callable[[], None]) -> None:
        network = cast(RidgeNetwork, step.network)
        head_class = RidgeHead if step.index else FirstHead
        gram = head_class(network, step.memory, step.old, step.has_background).fit_step(step)
        if step.index:
            gram = step.memory["gram"] + compute_boost(step.memory["gram"], gram, MIN_STORED_WEIGHT) * gram
        step.memory = {"gram": gram}


class RidgeHead(LinearHead[RidgeNetwork]):
    """The head in a later step. Scores lie near 0..1, and sum to about 1."""

    score_unit = 0.3

    def get_weight(self) -> Tensor:
        return self.network.weight

    def set_weight(self, weight: Tensor) -> None:
        self.network.weight = weight.contiguous()

    def flatten_features(self, feature_maps: Tensor) -> Tensor:
        return self.network.describe(feature_maps)

    @cached_property
    def old_gram(self) -> Tensor:
        return self.state["gram"]

    def score_features(self, features: Tensor, grid: Sequence[int], images: Tensor) -> Tensor:
        return self.network.score_descriptions(features, grid, images)

    def append_detectors(self, old_weight: Tensor, detectors: Tensor, cross: Tensor, is_own_scale: bool) -> Tensor:
        """A new class's score is subtracted from the old outputs that it was mistaken for, or else counted twice."""
        if is_own_scale:
            return torch.cat([old_weight, 2 * detectors], 1)
        mistaken_for = F.normalize((compute_class_means(cross) @ old_weight).clamp(min=0), p=1)
        return torch.cat([old_weight - detectors @ mistaken_for, detectors], 1)


class FirstHead(RidgeHead):
    """The head in step 0, a plain ridge regression."""

    def solve(
        self, old_weight: Tensor, gram: Tensor, cross: Tensor, image_counts: Sequence[int], is_own_scale: bool = False
    ) -> Tensor:
        weight = solve(gram, cross, PENALTY)
        return weight / compute_own_scores(weight, cross).clamp(min=MIN_OWN_SCORE).sqrt()  # rare classes shrink most
