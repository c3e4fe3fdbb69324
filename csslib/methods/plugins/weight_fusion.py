"""Endpoints weight fusion (EWF, Xiao et al., 2023)."""

import math

import torch

from csslib.config import Config, option
from csslib.methods.hooks import Plugin
from csslib.methods.step import PhaseFactory, Step


class Fusion(Plugin):
    """Keeps sqrt(new classes / all classes) of a later step's change to each old weight and BatchNorm statistic."""

    cuda_graphs = True
    changes_first_step = False

    class Settings(Config):
        fusion: bool = option(False, "average each later step's weights with those it started from", "later", "extend")

    @classmethod
    def is_on(cls, config: Settings) -> bool:
        return config.fusion

    def before_step(self, step: Step) -> None:
        self.initial_state = {name: values.clone() for name, values in step.network.state_dict().items()}

    def phases(self, step: Step, stages: list[PhaseFactory]) -> list[PhaseFactory]:
        return [*stages, self.fuse_weights] if step.index else stages

    @torch.no_grad()
    def fuse_weights(self, step: Step) -> None:
        """Interpolate between the student's initial and trained weights."""
        fraction = math.sqrt(step.new / (step.old + step.new))
        for name, values in step.network.state_dict().items():
            if values.is_floating_point():
                indices = slice(step.old) if name.startswith("classifier.") else slice(None)
                values[indices] = self.initial_state[name][indices].lerp(values[indices], fraction)
