"""The hooks that methods and plugins share, in the order in which a step calls them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from csslib.config import Config
from csslib.data.dataset import Dataset
from csslib.data.loader import Batch
from csslib.losses.objective import LossDict
from csslib.methods.step import PhaseFactory, Step
from csslib.model.encoder_decoder import Output
from csslib.model.network import DecisionRule
from csslib.runtime.hardware import CPU, DeviceContext

Groups = Sequence[Sequence[int]]  # for each output after an edit, the earlier outputs that it merges
MergedState = dict[str, Tensor | None]  # entries of `step.memory`; None for one that an edit discards


class Plugin:
    """Base class of add-ons that work with any method, and of `Method` itself. Every hook is optional.

    Args:
        config: The run's settings, which include the fields of `Settings`.
        hardware: This process's device and rank.
    """

    Settings: ClassVar[type[Config]] = Config  # subclass Config to declare your own, with `config.option`
    trains_first_step: ClassVar[bool] = False  # whether the hooks marked * run in step 0, which is then not shared
    # Declare False to share step 0 although the class overrides one of `base.FIRST_STEP_HOOKS`. It is not inherited.
    changes_first_step: ClassVar[bool] = False
    rule: ClassVar[DecisionRule] = "softmax"  # how the model turns scores into classes
    keep_on_cpu: ClassVar[tuple[str, ...]] = ()  # entries of `step.memory` that are too large for the device
    cuda_graphs: ClassVar[bool] = False  # opt in if an iteration reads no tensor's value and keeps no state in Python

    def __init__(self, config: Config, hardware: DeviceContext = CPU) -> None:
        self.config = config
        self.hardware = hardware

    # In the class methods, `config` is an instance of the subclass's own `Settings`.

    @classmethod
    def is_on(cls, config: Any) -> bool:
        """Return whether a run with this `config` uses the plugin."""
        return True

    @classmethod
    def get_unused_settings(cls, config: Any) -> dict[str, str]:
        """Return its settings that have no effect under `config`, each with the reason. Giving one is an error."""
        return {}

    @classmethod
    def validate_inputs(cls, config: Any, dataset: Dataset) -> None:
        """Raise a UserError if a step could not be trained with `config` on `dataset`. It runs before step 0."""

    def start_outputs(self, step: Step) -> None:
        """* Initialize the last `step.new` outputs of `step.network`, which are random at first."""

    def before_step(self, step: Step) -> None:
        """* Prepare, for example by adding to `step.modules`. On resuming, it runs before the checkpoint is read."""

    def phases(self, step: Step, stages: list[PhaseFactory]) -> list[PhaseFactory]:
        """Return the step's phase factories, given the `stages` so far. On resuming, finished ones are not called."""
        return stages

    def batches(self, step: Step, batches: Iterator[Batch]) -> Iterator[Batch]:
        """* Modify or replace the main phase's `batches`. Draw with torch, which is seeded for each iteration."""
        return batches

    def extra_loss(self, step: Step, batch: Batch, student: Output, teacher: Output | None) -> LossDict:
        """* Return further terms of the main phase, which may use the whole `batch`, the memory and `step.forward`."""
        return {}

    def weights(self, step: Step) -> dict[str, float]:
        """* Return each term's factor; 1 if not named."""
        return {}

    def after_step(self, step: Step) -> None:
        """Modify the trained network, in every step, before it is scored and saved."""

    def remember(self, step: Step) -> None:
        """Put what later steps need in `step.memory`. It runs last in every step, and on a shared step 0 too."""

    @classmethod
    def merge_state(cls, memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
        """Return its own entries of any run's `memory`, as if each of the `groups` had been labeled as one class."""
        return {}
