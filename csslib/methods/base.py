"""The base class of continual methods, and their main phase: gradient descent on the whole network."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from pydantic import create_model
from torch import Tensor

from csslib.config import Config
from csslib.data.dataset import Dataset
from csslib.data.loader import Batch, count_epoch_iterations, load_training_batches
from csslib.errors import UserError
from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import cross_entropy
from csslib.methods.hooks import Plugin
from csslib.methods.plugins import PLUGINS, STATISTICS, ClassStatistics
from csslib.methods.step import Phase, PhaseFactory, Step, count_iterations
from csslib.methods.validation import merge_terms
from csslib.model.encoder_decoder import Output
from csslib.model.network import Architecture, ClassMap
from csslib.runtime.compilation import compile_loss
from csslib.runtime.hardware import CPU, DeviceContext
from csslib.training.loop import compute_polynomial_decay, compute_warmup_decay

FIRST_STEP_HOOKS = {"after_step", "fit", "main_phase", "optimiser", "phases", "stages"}  # these run in step 0 too


class Method(Plugin):
    """Base class of continual methods. Override `loss`; the other hooks, here and in `Plugin`, are optional.

    Example:
        >>> class Mine(csslib.Method):
        ...     def loss(self, student, teacher, labels):
        ...         return {"segmentation": unbiased_cross_entropy(student.logits, labels, teacher.logits.shape[1])}
        >>> csslib.train(data="shapes", method=Mine)
    """

    name: ClassVar[str]
    plugins: ClassVar[tuple[type[Plugin], ...]] = PLUGINS  # their settings enable them
    head: ClassVar[str | None] = None  # the network type, if it is not the backbone's default
    trains_jointly: ClassVar[bool] = False  # whether it trains every class in one step
    closed_form: ClassVar[bool] = False  # whether `fit` solves for later steps, with no teacher and no plugin
    needs_teacher: ClassVar[bool] = True  # whether the main phase runs the teacher
    shares_background: ClassVar[bool] = True  # whether new outputs start as in MiB, instead of at random
    stored_state: ClassVar[str] = ""  # what a later step needs besides the model, as the leaderboard names it
    needs_extra_images: ClassVar[bool] = False  # whether it trains on images other than the current step's
    image_directory_settings: ClassVar[tuple[str, ...]] = ()  # directories whose content is part of a run's identity
    color: ClassVar[str | None] = None  # in charts, as #RRGGBB
    changes_first_step = False

    def __init__(self, config: Config, hardware: DeviceContext = CPU) -> None:
        super().__init__(config, hardware)
        self.parts: list[Plugin] = [self, *(plugin(config, hardware) for plugin in self._get_enabled_plugins(config))]
        self.on_cpu = {name for part in self.parts for name in part.keep_on_cpu}

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        """Return settings that the user may override, given the preset, recipe and task in `config`."""
        return {}

    @classmethod
    def validate_inputs(cls, config: Any, dataset: Dataset) -> None:
        """Validate for the method and its plugins. An override calls this too."""
        if not getattr(config, "class_statistics", True) and cls.stored_state and not cls.trains_jointly:
            raise UserError(f"class_statistics=False cannot go with {config.method}, which stores {cls.stored_state}.")
        for plugin in cls._get_enabled_plugins(config):
            plugin.validate_inputs(config, dataset)

    @classmethod
    def validate_state(cls, memory: Mapping[str, Tensor]) -> None:
        """Raise a UserError if the method cannot extend a run whose last step stored `memory`."""

    @classmethod
    def calibrate_classes(cls, classes: ClassMap, architecture: Architecture, image_counts: Sequence[int]) -> ClassMap:
        """Return `classes` with any temperatures for the last ones, which `extend` adds from `image_counts` images."""
        return classes

    def start_outputs(self, step: Step) -> None:
        if step.index and self.shares_background:
            step.network.share_background(step.new)

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        """Return a later step's named, unweighted terms. `labels` is B×H×W output indices, with −1 where ignored."""
        return compute_supervised_loss(student, teacher, labels)

    def weights(self, step: Step) -> dict[str, float]:
        return self.config.weights

    def optimiser(self, step: Step) -> torch.optim.Optimizer:
        """Return AdamW, or the reference implementations' SGD with Nesterov momentum and weight decay throughout."""
        groups = build_parameter_groups(step)
        if step.config.optimiser == "adamw":
            return torch.optim.AdamW(groups, fused=True)
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True)

    def fit(self, step: Step, loop: Callable[[], None]) -> None:
        """Override to replace gradient descent. `loop` runs the phases."""
        loop()

    def stages(self, step: Step) -> list[PhaseFactory]:
        """Return the factories of the main phase and of the phases that the method and its plugins add."""
        factories: list[PhaseFactory] = [self.main_phase]
        for part in self.parts:
            factories = part.phases(step, factories)
        return factories

    def get_active_parts(self, step: Step) -> list[Plugin]:
        """Return the parts whose hooks marked * run in `step`: of the method itself and its enabled plugins."""
        if step.index == 0:
            return [part for part in self.parts if part.trains_first_step]
        return [] if self.closed_form else self.parts

    def main_phase(self, step: Step) -> Phase:
        """Return the phase that trains the whole network on the step's images, with `loss` and every `extra_loss`."""
        config = step.config
        parts = self.get_active_parts(step)
        method_loss: Callable[..., LossDict] = self.loss if self in parts else compute_supervised_loss
        method_loss = compile_loss(method_loss, config)  # its teacher is None in step 0, and without `needs_teacher`
        optimizer = self.optimiser(step)
        weights = {name: weight for part in parts for name, weight in part.weights(step).items()}
        step.network.start_training(freeze_statistics=step.index > 0 and config.freeze_statistics)

        def load_batches(iterations: range) -> Iterator[Batch]:
            batches: Iterator[Batch] = load_training_batches(step.data, config, step.hardware, step.index, iterations)
            for part in parts:
                batches = part.batches(step, batches)
            return batches

        def compute_terms(batch: Batch) -> LossDict:
            size = batch.labels.shape[1:]
            with step.hardware.autocast():
                teacher = None
                if step.teacher is not None and self.needs_teacher:
                    teacher = step.forward(step.teacher, batch.photos, size)
                student = step.forward(step.network, batch.photos, size)
                results = [method_loss(student, teacher, batch.labels)]
                results += [part.extra_loss(step, batch, student, teacher) for part in parts]
            return merge_terms(results, weights if step.index else {})

        return Phase(
            "main",
            count_iterations(config, step.index, len(step.data), step.new),
            optimizer,
            compute_terms,
            load_batches,
            weights,
            schedule=compute_warmup_decay if config.optimiser == "adamw" else compute_polynomial_decay,
            clip=config.clip if step.index else 0,
            epoch=count_epoch_iterations(len(step.data), config),
            cuda_graphs=all(vars(type(part)).get("cuda_graphs") for part in parts),  # a subclass must opt in again
        )

    def update_memory(self, step: Step) -> None:
        """Run each part's `remember`, and discard inherited class statistics that no plugin keeps current."""
        if not any(isinstance(part, ClassStatistics) for part in self.parts):
            step.memory = {name: values for name, values in step.memory.items() if name not in STATISTICS}
        for part in self.parts:
            part.remember(step)

    @classmethod
    @cache
    def get_settings_model(cls) -> type[Config]:
        """Return `Config` with the settings of this method and of its plugins."""
        models = dict.fromkeys(part.Settings for part in (cls, *cls.plugins))
        leaves = [model for model in models if sum(issubclass(other, model) for other in models) == 1]
        return create_model("Config", __base__=tuple(leaves))

    @classmethod
    def get_used_settings(cls) -> list[str]:
        """Return the names of the settings that can affect this method."""
        model = cls.get_settings_model()
        unused = (model.names("gradient") if cls.head else []) + (model.names("later") if cls.trains_jointly else [])
        return [name for name in model.model_fields if name not in unused]

    @classmethod
    def shares_first_step(cls, config: Config) -> bool:
        """Return whether its step 0 under `config` is the default one, so that another method's can be reused."""
        parts = [cls, *cls._get_enabled_plugins(config)]
        namespaces = [vars(base) for part in parts for base in part.__mro__]
        is_changed = any(names.get("changes_first_step", names.keys() & FIRST_STEP_HOOKS) for names in namespaces)
        return not is_changed and not any(part.trains_first_step for part in parts)

    @classmethod
    def is_built_in(cls) -> bool:
        """Return whether it is part of csslib, so that other processes can import it."""
        return cls.__module__.startswith("csslib.")

    @classmethod
    def _get_enabled_plugins(cls, config: Config) -> list[type[Plugin]]:
        return [plugin for plugin in cls.plugins if plugin.is_on(config)]


def compute_supervised_loss(student: Output, teacher: Output | None, labels: Tensor) -> LossDict:
    """Return the cross-entropy of the `student` on B×H×W `labels`, which trains step 0."""
    return {"segmentation": cross_entropy(student.logits, labels).mean()}


def build_parameter_groups(step: Step) -> list[dict[str, Any]]:
    """Return optimizer groups for the encoder, decoder, classifier and `step.modules`. Learning rate 0 freezes one."""
    config = step.config
    default_rate = config.later_lr if step.index else config.lr
    learning_rates = {
        step.network.encoder: config.later_encoder_lr if step.index else config.encoder_lr,
        step.network.decoder: None,
        step.network.classifier: config.later_classifier_lr if step.index else None,
        step.modules: None,
    }
    groups = []
    for module, learning_rate in learning_rates.items():
        learning_rate = default_rate if learning_rate is None else learning_rate
        if learning_rate == 0:
            module.requires_grad_(False)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        groups.append({"params": parameters, "lr": learning_rate})
    return groups


def scale_weights(step: Step, weights: dict[str, float], *names: str) -> dict[str, float]:
    """Return `weights` with the named ones multiplied by PLOP's factor, sqrt(all classes / new classes)."""
    factor = math.sqrt((step.old + step.new) / step.new)
    return {name: weight * (factor if name in names else 1) for name, weight in weights.items()}
