"""Callbacks that receive the loss terms and the scores of `csslib.train`."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from csslib.errors import UserError

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Callback:
    """Base class of the objects in `csslib.train(callbacks=[...])`. Every method is optional.

    Callbacks are not part of a run's identity. They run in the calling process; in a script under torchrun, on rank 0.

    Example:
        >>> class PrintScores(csslib.Callback):
        ...     def on_step_end(self, step, scores):
        ...         print(step, scores["all"])
        >>> csslib.train(data="shapes", callbacks=[PrintScores()])
    """

    def on_iteration_end(self, step: int, phase: str, iteration: int, terms: Mapping[str, float]) -> None:
        """Receive the loss of one iteration. On a GPU the calls come 20 at a time, when the losses are read.

        Args:
            step: The index of the step.
            phase: The name of the phase, such as "main".
            iteration: The iteration within the phase, from 1.
            terms: The unweighted loss terms by name, as in losses.csv.
        """

    def on_step_end(self, step: int, scores: Mapping[str, Any]) -> None:
        """Receive the scores of a step that has been saved.

        Args:
            step: The index of the step.
            scores: Its entry in results.json: `iou` by class name, and the means `old`, `new` and `all`, in percent.
                A score is None where no validation image shows its classes.
        """

    def on_train_end(self) -> None:
        """Release resources. This is also called after an error or an interrupt."""


class TensorBoardCallback(Callback):
    """Write TensorBoard scalars: `step_N/PHASE/TERM` by iteration, and `miou/MEAN` and `iou/CLASS` by step.

    Args:
        log_directory: Where the event files are written.

    Example:
        >>> csslib.train(data="shapes", callbacks=[csslib.TensorBoardCallback("logs/shapes")])
    """

    def __init__(self, log_directory: str | Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise UserError("TensorBoardCallback requires the tensorboard package: pip install tensorboard") from error
        self.log_directory = Path(log_directory).expanduser()
        self._writer_class = SummaryWriter

    @cached_property
    def writer(self) -> "SummaryWriter":
        """The event writer. It is created on first use, so that `log_directory` may lie inside a new `out`."""
        return self._writer_class(str(self.log_directory))

    def on_iteration_end(self, step: int, phase: str, iteration: int, terms: Mapping[str, float]) -> None:
        for name, value in terms.items():
            self.writer.add_scalar(f"step_{step}/{phase}/{name}", value, iteration)

    def on_step_end(self, step: int, scores: Mapping[str, Any]) -> None:
        scalars = {f"miou/{name}": scores[name] for name in ("old", "new", "all")}
        scalars |= {f"iou/{name}": value for name, value in scores["iou"].items()}
        for tag, value in scalars.items():
            if value is not None:
                self.writer.add_scalar(tag, value, step)
        self.writer.flush()

    def on_train_end(self) -> None:
        if "writer" in vars(self):
            self.writer.close()
            del self.writer
