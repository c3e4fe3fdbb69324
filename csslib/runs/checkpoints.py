"""checkpoint.safetensors: everything that an unfinished step needs in order to resume."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from csslib.errors import UserError
from csslib.methods.step import Phase, Step
from csslib.runs.files import CHECKPOINT, CONFIG, PARTIAL, compute_file_checksum, read_tensors, write_tensors
from csslib.runs.loss_log import IterationLoss, LossLog, build_divergence_error
from csslib.runs.migration import upgrade_checkpoint
from csslib.runtime.callbacks import Callback
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.progress import Progress

CHECKPOINT_COST = 0.05  # the fraction of the training time that checkpoints may take


class Checkpointer:
    """Save and restore one step, and report its losses to losses.csv, the progress bar and the callbacks.

    Only rank 0 writes. Call `close` when the step ends or fails.

    Args:
        run_directory: The run.
        step: The index of the step.
        hardware: This process's device and rank.
        callbacks: They receive the terms of each iteration.
    """

    def __init__(
        self, run_directory: Path, step: int, hardware: DeviceContext, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.path = run_directory / CHECKPOINT
        self.hardware = hardware
        self.callbacks = callbacks
        self.start_time = time.monotonic()
        self.next_checkpoint = self.start_time
        self.saved_epoch = 0
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, Any] = {"stage": 0, "done": 0, "logged": 0}
        manifest_path = run_directory / CONFIG
        self.run_checksum = (
            compute_file_checksum(manifest_path) if manifest_path.exists() else None
        )  # a dry run has none
        if self.path.exists():
            self._read_checkpoint(step)
        self.log = LossLog(run_directory, step, hardware, self.metadata["logged"])
        self.progress: Progress | None = None
        self.writer = ThreadPoolExecutor(1)
        self.pending_write: Future[None] | None = None

    @property
    def seconds(self) -> float:
        """The time spent on this step, including before an interruption."""
        return time.monotonic() - self.start_time

    def restore(self, step: Step) -> int:
        """Restore the network, modules and memory of `step`, and return the index of the stage to resume."""
        if self.tensors:
            step.network.load_state_dict(self._get_tensors("network"))
            step.modules.load_state_dict(self._get_tensors("modules"))
            step.load_memory(self._get_tensors("memory"))
        return self.metadata["stage"]

    def restore_optimizer(self, step: Step, phase: Phase, stage: int) -> int:
        """Start `phase`: restore its optimizer if the checkpoint is of `stage`, and return its completed iterations."""
        iteration = self.metadata["done"] if stage == self.metadata["stage"] else 0
        for name, parameter in _get_named_parameters(step, phase).items() if iteration else ():
            for key, saved in self._get_tensors(f"optimiser.{name}").items():
                # Fused optimizers need state in the parameter's memory format.
                state = torch.empty_like(parameter) if saved.shape == parameter.shape else saved.to(parameter.device)
                phase.optimiser.state[parameter][key] = state.copy_(saved)
        self.tensors = {}
        self.saved_epoch = iteration // phase.epoch
        self._close_progress()
        self.progress = Progress(f"step {step.index} {phase.name}", range(iteration, phase.updates))
        return iteration

    def record(self, step: Step, phase: Phase, stage: int, iteration: int, terms: dict[str, Tensor]) -> None:
        """Report the `terms` of `iteration`, counted from 1. After an epoch, save if `CHECKPOINT_COST` allows."""
        is_last = iteration == phase.updates
        epoch = iteration // phase.epoch
        losses = self.log.append(phase.name, iteration, terms, self.seconds, flush=is_last)
        self._report_losses(step, phase, losses)
        start_time = time.monotonic()
        if is_last:
            self._close_progress()
        elif not losses or epoch <= self.saved_epoch or start_time < self.next_checkpoint:
            return
        self.saved_epoch = epoch
        weights = [tensor for tensor in step.network.state_dict().values() if tensor.is_floating_point()]
        if not torch.nn.utils.get_total_norm(weights, math.inf).isfinite():
            raise build_divergence_error("A weight stopped being finite", step.index, iteration)
        if self.hardware.rank == 0:
            if self.pending_write:
                self.pending_write.result()
            self.log.write()
            if not is_last:
                self._write_checkpoint(step, phase, stage, iteration)
                self.next_checkpoint = start_time + (time.monotonic() - start_time) / CHECKPOINT_COST

    def close(self) -> None:
        """Remove the progress bar, and wait for a checkpoint that is being written."""
        self._close_progress()
        self.writer.shutdown()

    def _close_progress(self) -> None:
        if self.progress:
            self.progress.close()

    def _report_losses(self, step: Step, phase: Phase, losses: list[IterationLoss]) -> None:
        for iteration, terms in losses:
            if self.progress:
                self.progress.add_loss(sum(phase.weights.get(name, 1) * value for name, value in terms.items()))
            for callback in self.callbacks:
                callback.on_iteration_end(step.index, phase.name, iteration, terms)
        if self.progress:
            self.progress.advance()

    def _read_checkpoint(self, step: int) -> None:
        hint = f"Delete it to restart step {step}."
        tensors, metadata = read_tensors(self.path, hint)
        if metadata.get("run", self.run_checksum) != self.run_checksum:
            raise UserError(f"{self.path} belongs to another run. {hint}")
        if metadata["step"] == step:
            self.tensors, self.metadata = upgrade_checkpoint(tensors, metadata)
            self.start_time -= metadata["seconds"]

    def _write_checkpoint(self, step: Step, phase: Phase, stage: int, iteration: int) -> None:
        states = {"network": step.network.state_dict(), "modules": step.modules.state_dict(), "memory": step.memory}
        for name, parameter in _get_named_parameters(step, phase).items():
            states[f"optimiser.{name}"] = phase.optimiser.state.get(parameter, {})
        tensors = {
            f"{prefix}.{name}": value
            for prefix, state in states.items()
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
        metadata: dict[str, Any] = {"run": self.run_checksum, "step": step.index, "stage": stage, "done": iteration}
        metadata |= {"logged": len(self.log), "seconds": self.seconds}
        if self.hardware.device.type == "cpu":
            write_tensors(self.path, tensors, **metadata)
        else:  # the GPU continues while a copy is written
            copies = {name: tensor.contiguous().to("cpu", copy=True) for name, tensor in tensors.items()}
            self.pending_write = self.writer.submit(write_tensors, self.path, copies, **metadata)

    def _get_tensors(self, group: str) -> dict[str, Tensor]:
        prefix = f"{group}."
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}


def delete_checkpoint(run_directory: Path, hardware: DeviceContext) -> None:
    """Delete the checkpoint of a finished step from `run_directory`, on rank 0 of `hardware`."""
    if hardware.rank == 0:
        for name in (CHECKPOINT, CHECKPOINT + PARTIAL):
            (run_directory / name).unlink(missing_ok=True)
    hardware.barrier()


def _get_named_parameters(step: Step, phase: Phase) -> dict[str, Tensor]:
    """Return the optimizer's parameters: the network's by name, and any other by index."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in step.network.named_parameters()}
    parameters = (parameter for group in phase.optimiser.param_groups for parameter in group["params"])
    return {names.get(parameter, str(index)): parameter for index, parameter in enumerate(parameters)}
