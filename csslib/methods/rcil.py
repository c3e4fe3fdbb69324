"""RCIL, the paper's "RCN" (Zhang et al., 2022): MiB, the RC module, and spatial and channel pooled distillation."""

from typing import Any

import torch
from torch import Tensor

from csslib.config import Config
from csslib.losses.objective import LossDict
from csslib.losses.pooling import channel_pool, spatial_pool
from csslib.losses.sgd import pooled_distance
from csslib.methods.base import scale_weights
from csslib.methods.mib import MiB
from csslib.methods.plop import merge_new_logits
from csslib.methods.registry import register
from csslib.methods.step import Step
from csslib.model.encoder_decoder import Output
from csslib.model.network import is_transformer


@register
class RCIL(MiB):
    """Its terms are MiB's, `pooled` and `pooled_last`."""

    name = "rcil"
    color = "#CC79A7"
    cuda_graphs = True

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        features, last = (5e-6, 5e-7) if dataset_name == "ade" else (0.01, 0.0005)
        kd, scale = (30, 0.001) if config.recipe == "stable" else (100, 1)
        has_convolutions = not is_transformer(config.backbone)  # on a transformer, only the losses apply
        return {"rc": has_convolutions, "weights": {"kd": kd, "pooled": features * scale, "pooled_last": last * scale}}

    @torch.no_grad()
    def start_outputs(self, step: Step) -> None:
        """RCIL's code copies the background's weights, but shifts no bias: the new biases stay random."""
        if step.config.recipe == "stable":
            return super().start_outputs(step)
        step.network.classifier.weight[step.old :] = step.network.classifier.weight[0]

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        # RCIL's code reads the maps after the activation, and gives the small weight to the last of each list.
        maps = zip([*student.stages, student.decoded], [*teacher.stages, teacher.decoded], strict=True)
        pairs = [(student.activate(student_map), teacher.activate(teacher_map)) for student_map, teacher_map in maps]
        logits = (merge_new_logits(student.coarse, teacher.coarse.shape[1]), teacher.coarse)
        spatial = torch.stack([pooled_distance(*pair, spatial_pool) for pair in [*pairs, logits]]) / 6
        channel = torch.stack([pooled_distance(*pair, channel_pool) for pair in pairs]) / 5
        return {
            **super().loss(student, teacher, labels),
            "pooled": spatial[:-1].sum() + channel[:-1].sum(),
            "pooled_last": spatial[-1] + channel[-1],
        }

    def weights(self, step: Step) -> dict[str, float]:
        return scale_weights(step, self.config.weights, "pooled", "pooled_last")
