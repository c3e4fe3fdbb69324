"""The paper's method (Song, Zhang and Shi, 2023): the SGD and KDD losses, over MiB's."""

from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from csslib.config import TRANSFORMER_PRESETS, Config, Listed, option
from csslib.losses.distance import Distance
from csslib.losses.objective import LossDict, SGDKDDLoss
from csslib.methods.base import Method, scale_weights
from csslib.methods.mib import DistillationSettings, get_stable_kd_weight
from csslib.methods.registry import register
from csslib.methods.step import Step
from csslib.methods.thresholds import ThresholdSettings, compute_entropy_thresholds
from csslib.model.encoder_decoder import Output
from csslib.runtime.hardware import CPU, DeviceContext

Kernel = Annotated[int, Field(ge=1, le=64)]
LOSS_SETTINGS = {"kernels", "pooling", "distance", "kdd_tap", "kdd_mean", "segmentation_loss", "kd_on_new"}


@register
class SgdKdd(Method):
    """Scale-hybrid Group Distillation with Knowledge Disentangling Distillation."""

    name = "sgd_kdd"
    color = "#0072B2"
    cuda_graphs = True

    class Settings(ThresholdSettings, DistillationSettings):
        kernels: Annotated[tuple[Kernel, Kernel, Kernel], Listed] = option(
            (8, 4, 2), "the SGD loss's window size for C2 and C3, for C4, and for C5", "later", "extend", "list"
        )
        pooling: Literal["group", "strip", "spatial", "channel", "spatial_channel", "max"] = option(
            "group", "the SGD loss's pooling", "later", "extend"
        )
        distance: Distance = option(
            "smooth", "of the SGD and KDD losses: ‖s − t‖, or ‖s − t‖² / ‖t‖²", "later", "extend"
        )
        kdd_tap: Literal["before", "after"] = option(
            "before", "KDD reads the decoder before or after its activation", "later", "extend"
        )
        kdd_mean: Literal["region", "map"] = option(
            "region",
            "KDD averages over a class's pixels in the batch, or over each image's whole map",
            "later",
            "extend",
        )
        segmentation_loss: Literal["unbiased", "hard", "plain"] = option(
            "unbiased",
            "MiB's cross-entropy; MiB's on rejected pseudo-labels only; or eq. 12 with those ignored",
            "later",
            "extend",
        )

    config: Settings

    def __init__(self, config: Config, hardware: DeviceContext = CPU) -> None:
        super().__init__(config, hardware)
        settings = config.model_dump(include=LOSS_SETTINGS)
        settings["weights"] = {name: config.weights[name] for name in ("sgd", "kdd")}  # 0 skips a term
        self.criterion = SGDKDDLoss(None, ignore_index=-1, all_reduce=hardware.all_reduce, **settings)

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        if config.recipe == "stable":
            sgd, kdd = (30, 3) if config.preset in TRANSFORMER_PRESETS else (3, 1)
            return {"distance": "smooth", "weights": {"kd": get_stable_kd_weight(config), "sgd": sgd, "kdd": kdd}}
        published = {"distance": "plain", "segmentation_loss": "hard", "kdd_mean": "map"}
        return published | {"weights": {"kd": 10, "sgd": 0.05, "kdd": 1}}

    @classmethod
    def get_unused_settings(cls, config: Settings) -> dict[str, str]:
        unused = (
            {} if config.pooling in ("group", "max") else {"kernels": f"{config.pooling} pooling has no kernel size"}
        )
        for term, names in {"kd": ["kd_on_new"], "sgd": ["kernels", "pooling"], "kdd": ["kdd_tap", "kdd_mean"]}.items():
            unused |= {name: f"the {term} weight is 0" for name in names if not config.weights[term]}
        if not (config.weights["sgd"] or config.weights["kdd"]):
            unused["distance"] = "both its weights are 0"
        return unused

    def before_step(self, step: Step) -> None:
        self.thresholds = compute_entropy_thresholds(step, self.config.threshold)

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        # As a buffer, the thresholds would have a static shape, and every step would compile the loss again.
        return self.criterion.compute_terms(student, teacher, labels, self.thresholds)

    def weights(self, step: Step) -> dict[str, float]:
        is_scaled = self.config.distance == "plain"
        return scale_weights(step, self.config.weights, "sgd") if is_scaled else self.config.weights


@register
class SgdKddPlus(SgdKdd):
    """The paper's losses with feature replay, which gives the new classes true negatives. `extend` uses it."""

    name = "sgd_kdd_plus"
    color = "#56B4E9"
    stored_state = "Gaussians"
    cuda_graphs = True

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        defaults = super().defaults(config, dataset_name) | {"kd_on_new": False}
        if config.recipe == "published":  # the tiny backbone has yet to learn its features, and fusion would undo that
            return defaults | {"replay": 12, "fusion": config.backbone != "tiny"}
        # Replay weights the classes itself, so there is no prior to correct.
        return defaults | {"replay": 6, "prior": 0, "balance": 0.2 if config.preset == "laptop" else 0}
