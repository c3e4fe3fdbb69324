"""One learning step of a method: freeze the teacher, expand the classifier and run the phases. It writes no file."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from csslib.data.scenario import StepDataset
from csslib.data.tiles import split_into_tiles
from csslib.errors import UserError
from csslib.losses.objective import LossDict
from csslib.methods import Method, Phase, Step
from csslib.model.build import build_network
from csslib.model.encoder_decoder import EncoderDecoder
from csslib.model.network import ClassMap, Network
from csslib.presets import architecture
from csslib.runtime.compilation import CudaGraphFunction
from csslib.training.loop import Backward, build_backward, run_training_loop


class StepState(NamedTuple):
    """What a step passes to the next one, and what its caller saves."""

    network: Network
    classes: ClassMap
    memory: dict[str, Tensor]


class StepCheckpointer(Protocol):
    """Logs, saves and restores an unfinished step, as `runs.checkpoints.Checkpointer` does."""

    def restore(self, step: Step, /) -> int:
        """Restore the network, modules and memory, and return the index of the phase to resume."""

    def restore_optimizer(self, step: Step, phase: Phase, phase_index: int, /) -> int:
        """Restore the phase's optimizer, and return the number of its completed iterations."""

    def record(self, step: Step, phase: Phase, phase_index: int, completed: int, terms: LossDict, /) -> None:
        """Log an iteration, and save a checkpoint if one is due."""


def train_step(
    index: int,
    method: Method,
    data: StepDataset,
    classes: ClassMap,
    previous: tuple[Network, ClassMap, dict[str, Tensor]] | None = None,
    earlier_image_counts: Sequence[int] = (),
    checkpointer: StepCheckpointer | None = None,
) -> StepState:
    """Train one step. Every random draw is a function of the seed, the step, the phase and the iteration.

    Args:
        index: The step's index, from 0.
        method: The method, with its settings and device.
        data: The step's training images.
        classes: The network's classes after this step.
        previous: The state after step `index` − 1, which is modified; None in step 0.
        earlier_image_counts: The number of training images of each earlier step.
        checkpointer: Resumes the step from a checkpoint, and records its iterations.

    Returns:
        The trained network on the method's device, `classes`, and the method's memory.
    """
    step = build_step(index, method, data, classes, previous, earlier_image_counts)
    method.fit(step, partial(_run_phases, method, step, checkpointer))
    for part in method.parts:
        part.after_step(step)
    method.update_memory(step)
    return StepState(step.network, classes, step.memory)


def build_step(
    index: int,
    method: Method,
    data: StepDataset,
    classes: ClassMap,
    previous: tuple[Network, ClassMap, dict[str, Tensor]] | None = None,
    earlier_image_counts: Sequence[int] = (),
) -> Step:
    """Return a step that is ready for its first phase. `train_step` describes the arguments."""
    config = method.config
    hardware = method.hardware
    expected = architecture(config, type(method))
    method.validate_inputs(config, data.dataset)
    hardware.seed(config.seed * 1000 + index)
    teacher = None
    memory: dict[str, Tensor] = {}
    if previous is None:
        network = build_network(expected, config.pretrained)
        num_old_classes = 1
    else:
        network, old_classes, memory = previous
        num_old_classes = len(old_classes.ids)
        if (rule := network.architecture.rule) != expected.rule:
            raise UserError(f"This model has {rule} outputs, which {config.method} cannot train. Use its own method.")
        if not (method.closed_form or method.head):
            teacher = hardware.prepare_teacher(cast(EncoderDecoder, network).for_inference())
        network.consolidate()
    network.grow(len(classes.ids) - num_old_classes)

    step = _create_step(
        index, method, data, StepState(hardware.prepare_student(network), classes, memory), num_old_classes
    )
    step.teacher = teacher
    step.earlier_image_counts = earlier_image_counts
    for part in method.get_active_parts(step):
        part.start_outputs(step)
    for part in method.get_active_parts(step):
        part.before_step(step)
    hardware.prepare_student(step.modules)
    return step


def adopt_first_step(
    method: Method, data: StepDataset, state: tuple[Network, ClassMap, dict[str, Tensor]]
) -> StepState:
    """Return another run's step 0 `state` with the memory that `method` builds from step 0's `data`."""
    network, classes, memory = state
    step = _create_step(0, method, data, StepState(method.hardware.prepare_module(network), classes, memory), 1)
    method.update_memory(step)
    return StepState(step.network, classes, step.memory)


def build_phase_backward(step: Step, phase: Phase) -> Backward[Any]:
    """Return the forward and backward pass of a `phase` as training runs it, to test or time it alone."""
    backward = build_backward(phase.loss, phase.optimiser, phase.weights, phase.clip, step.hardware.average_gradients)
    return CudaGraphFunction(backward) if _uses_cuda_graph(step, phase) else backward


def _create_step(index: int, method: Method, data: StepDataset, state: StepState, num_old_classes: int) -> Step:
    output_tiles = state.classes.get_output_tiles()
    step = Step(
        index,
        method.config,
        method.hardware,
        split_into_tiles(data, output_tiles.get(num_old_classes, state.network.architecture.tile)),
        cast(EncoderDecoder, state.network),  # any other network belongs to a method with its own `head`
        teacher=None,
        old=num_old_classes,
        new=len(state.classes.ids) - num_old_classes,
        has_background=state.classes.has_background,
        on_cpu=method.on_cpu,
        output_tiles=output_tiles,
    )
    step.load_memory(state.memory)
    return step


def _run_phases(method: Method, step: Step, checkpointer: StepCheckpointer | None) -> None:
    first_index = checkpointer.restore(step) if checkpointer else 0
    for phase_index, build_phase in enumerate(method.stages(step)[first_index:], first_index):
        step.hardware.seed(hash((step.config.seed, step.index, phase_index)) % 2**32)
        if phase := build_phase(step):
            _run_phase(step, phase, phase_index, checkpointer)


def _run_phase(step: Step, phase: Phase, phase_index: int, checkpointer: StepCheckpointer | None) -> None:
    start = checkpointer.restore_optimizer(step, phase, phase_index) if checkpointer else 0
    # Closing ends the loader's processes, even while a traceback references this frame.
    with closing(_generate_seeded_batches(step, phase, phase_index, range(start, phase.updates))) as batches:
        run_training_loop(
            step.network,
            lambda _, batch: phase.loss(batch),
            phase.optimiser,
            batches,
            phase.updates,
            weights=phase.weights,
            schedule=phase.schedule,
            max_grad_norm=phase.clip,
            start_iteration=start,
            on_iteration=partial(checkpointer.record, step, phase, phase_index) if checkpointer else None,
            reduce_gradients=step.hardware.average_gradients,
            wrap_backward=CudaGraphFunction if _uses_cuda_graph(step, phase) else None,
        )
    for buffer in step.network.buffers():  # CPU processes have no SyncBatchNorm, so their statistics differ
        step.hardware.broadcast(buffer)


def _generate_seeded_batches(step: Step, phase: Phase, phase_index: int, iterations: range) -> Generator[Any]:
    """Reseed before each batch, so that a resumed run and every process draw the same random numbers."""
    batches = phase.batches(iterations)
    try:
        for iteration in iterations:
            step.hardware.seed(hash((step.config.seed, step.index, phase_index, iteration)) % 2**32)
            yield next(batches)
    finally:
        del batches


def _uses_cuda_graph(step: Step, phase: Phase) -> bool:
    is_enabled = step.config.cuda_graphs and step.config.checkpointing is not True
    return phase.cuda_graphs and is_enabled and step.hardware.is_single_gpu
