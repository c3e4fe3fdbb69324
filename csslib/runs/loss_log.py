"""losses.csv: each loss term of each iteration, and the check that the terms are finite."""

import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from csslib.errors import UserError
from csslib.runs.files import LOSSES, write_atomically
from csslib.runs.migration import upgrade_losses
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.progress import log_once

GPU_READ_INTERVAL = 20  # iterations between reads of the losses, since each read synchronizes with the GPU
FALLBACK_LOSSES = LOSSES + ".newer"  # used while losses.csv is open in another program, which on Windows locks it


class IterationLoss(NamedTuple):
    """The unweighted loss terms of one iteration, which is counted from 1 within its phase."""

    iteration: int
    terms: dict[str, float]


def read_losses(run_directory: Path) -> pd.DataFrame:
    """Return the log of `run_directory`: `step`, `phase`, `iteration`, `seconds` into the step, and the terms."""
    for name in (FALLBACK_LOSSES, LOSSES):
        with suppress(FileNotFoundError):
            return upgrade_losses(pd.read_csv(run_directory / name))
    return pd.DataFrame({"step": [], "phase": pd.Series(dtype=str), "iteration": []})


def write_losses(run_directory: Path, losses: pd.DataFrame) -> None:
    """Replace the log of `run_directory` with `losses`. If the file is locked, they stay in `FALLBACK_LOSSES`."""
    with write_atomically(run_directory / FALLBACK_LOSSES) as temporary:
        losses.to_csv(temporary, index=False, float_format="%.6g")
    try:
        (run_directory / FALLBACK_LOSSES).replace(run_directory / LOSSES)
    except OSError:
        log_once(f"{run_directory / LOSSES} is open in another program. Until it is closed, see {FALLBACK_LOSSES}.")


def delete_losses(run_directory: Path) -> None:
    """Delete the log of `run_directory`. If the file is locked, an empty `FALLBACK_LOSSES` supersedes it."""
    (run_directory / FALLBACK_LOSSES).unlink(missing_ok=True)
    try:
        (run_directory / LOSSES).unlink(missing_ok=True)
    except PermissionError:
        write_losses(run_directory, read_losses(run_directory)[:0])


class LossLog:
    """The rows that one step adds to losses.csv.

    Args:
        run_directory: The run.
        step: The index of the step.
        hardware: This process's device. The terms are averaged over all processes.
        kept_row_count: How many of the step's existing rows to keep, when it resumes from a checkpoint.
    """

    def __init__(self, run_directory: Path, step: int, hardware: DeviceContext, kept_row_count: int = 0) -> None:
        losses = read_losses(run_directory)
        self.run_directory = run_directory
        self.step = step
        self.hardware = hardware
        self.kept_row_count = kept_row_count
        self.existing_rows = pd.concat([losses[losses.step < step], losses[losses.step == step][:kept_row_count]])
        self.rows: list[dict[str, float | str]] = []
        self.pending: list[dict[str, Tensor]] = []

    def __len__(self) -> int:
        return self.kept_row_count + len(self.rows)

    def append(
        self, phase: str, iteration: int, terms: dict[str, Tensor], seconds: float, flush: bool
    ) -> list[IterationLoss]:
        """Add the terms of one iteration.

        Args:
            phase: The name of the phase.
            iteration: The iteration within the phase, from 1.
            terms: Scalars on the device.
            seconds: The time since the step started.
            flush: Whether to read the pending terms from a GPU now, and not only every `GPU_READ_INTERVAL` calls.

        Returns:
            The iterations that this call read, all with finite terms; none if they are still pending.
        """
        self.pending.append({name: term.float().clone() for name, term in terms.items()})
        if self.hardware.device.type != "cpu" and len(self.pending) < GPU_READ_INTERVAL and not flush:
            return []
        stacked = torch.stack([term for pending_terms in self.pending for term in pending_terms.values()])
        values = iter((self.hardware.all_reduce(stacked) / self.hardware.processes).tolist())
        losses = []
        for index, names in enumerate(self.pending, iteration - len(self.pending) + 1):
            floats = {name: next(values) for name in names}
            for name, value in floats.items():
                if not math.isfinite(value):
                    raise build_divergence_error(f"The loss term {name!r} became {value}", self.step, index)
            self.rows.append({"step": self.step, "phase": phase, "iteration": index, "seconds": seconds, **floats})
            losses.append(IterationLoss(index, floats))
        self.pending = []
        return losses

    def write(self) -> None:
        """Write all rows to losses.csv."""
        write_losses(self.run_directory, pd.concat([self.existing_rows, pd.DataFrame(self.rows)]))


def build_divergence_error(cause: str, step: int, iteration: int) -> UserError:
    """Return the error for a value that is not finite, as `cause` describes it, in `iteration` of `step`."""
    return UserError(
        f"{cause} in step {step}, iteration {iteration}. The last finite checkpoint is kept. "
        "Try a lower learning rate or loss weight, with a new `out`."
    )
