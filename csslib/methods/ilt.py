"""ILT (Michieli and Zanuttigh, 2019): distill the old outputs and the whole C5 map."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from csslib.config import Config
from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import cross_entropy, distillation
from csslib.methods.base import Method
from csslib.methods.registry import register
from csslib.model.encoder_decoder import Output


@register
class ILT(Method):
    """Its terms are `segmentation`, `kd` and `features`."""

    name = "ilt"
    color = "#999999"
    shares_background = False
    cuda_graphs = True

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        return {"weights": {"kd": 100, "features": 100}}

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        student_features = student.activate(student.stages[-1]).float()
        teacher_features = teacher.activate(teacher.stages[-1]).float()
        return {
            "segmentation": cross_entropy(student.logits, labels).mean(),
            "kd": distillation(student.logits, teacher.logits),
            "features": F.mse_loss(student_features, teacher_features),
        }
