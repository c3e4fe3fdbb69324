"""Model files: safetensors whose metadata holds the architecture and the classes."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from torch.overrides import TorchFunctionMode

from csslib.errors import UserError
from csslib.model.build import build_network
from csslib.model.network import Architecture, ClassMap, Network
from csslib.runs.files import MEMORY, MODEL, get_step_directory, read_tensors, write_tensors

RANDOM_INITIALIZERS = ("uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_")


def save_step(
    run_directory: Path,
    step: int,
    network: Network,
    classes: ClassMap,
    memory: dict[str, Tensor],
    standalone: bool = False,
) -> None:
    """Write the model and memory files of a step.

    Args:
        run_directory: The run, which holds the earlier steps.
        step: The index of the step.
        network: The trained network.
        classes: The classes of its outputs.
        memory: The tensors that the next step needs.
        standalone: Whether to store every tensor, even those that are unchanged since the previous step.
    """
    directory = get_step_directory(run_directory, step)
    previous_step = None if standalone or step == 0 else step - 1
    metadata = {"architecture": asdict(network.architecture), "outputs": asdict(classes)}
    write_tensors(directory / MODEL, network.state_dict(), previous_step, **metadata)
    write_tensors(directory / MEMORY, memory, previous_step)


def load_step(run_directory: Path, step: int) -> tuple[Network, ClassMap, dict[str, Tensor]]:
    """Return the network, classes and memory of `step` in `run_directory`, on the CPU."""
    directory = get_step_directory(run_directory, step)
    return *load_network(directory / MODEL), read_tensors(directory / MEMORY)[0]


def load_network(path: Path) -> tuple[Network, ClassMap]:
    """Return the network in the model file `path`, on the CPU and in evaluation mode, and its classes."""
    tensors, metadata = read_tensors(path)
    try:
        architecture = TypeAdapter(Architecture).validate_python(metadata["architecture"])
        classes = TypeAdapter(ClassMap).validate_python(metadata["outputs"])
        with torch.random.fork_rng(devices=[]), _SkipInitialization():
            network = build_network(architecture)
            network.grow(len(classes.ids) - 1)
        network.load_state_dict(tensors)
    except (KeyError, ValidationError, RuntimeError) as error:
        raise UserError(f"{path} does not hold a csslib model: {str(error)[:200]}") from error
    return network.eval(), classes


class _SkipInitialization(TorchFunctionMode):
    """Skip initializing weights that are about to be loaded. The meta device would lose non-persistent buffers."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", None) in RANDOM_INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})
