"""Log messages and progress bars. Importing this module configures nothing in `logging`."""

import logging
import os
import sys
import threading
import time
from functools import cache
from typing import Any

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 15  # between progress lines, where no bar is drawn
LOSS_SMOOTHING = 0.1  # the weight of the newest value in the running loss


class ConsoleLogger(logging.LoggerAdapter[logging.Logger]):
    """Print messages, unless the application has configured `logging` to receive them.

    That is the case once the wrapped logger has a handler, or an ancestor has one and INFO is enabled.

    Attributes:
        prefix: Prepended to each message.
    """

    prefix = ""

    @property
    def level(self) -> int:
        """The level that was set on the wrapped logger, or NOTSET."""
        return self.logger.level

    def isEnabledFor(self, level: int) -> bool:
        """Return whether `level` is shown. The default is INFO, and WARNING on torchrun's ranks above 0."""
        default_level = logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING
        return level >= (self.logger.level or default_level)

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        """Print `msg % args`, or pass it to the application's handlers."""
        if not self.isEnabledFor(level):
            return
        logger = self.logger
        message = self.prefix + (str(msg) % args if args else str(msg))
        if logger.handlers or (logger.hasHandlers() and logger.isEnabledFor(logging.INFO)):
            logger.handle(logger.makeRecord(logger.name, level, "", 0, message, (), None))
        else:  # Jupyter would render standard error as a warning
            print(message, file=sys.stdout if "ipykernel" in sys.modules else sys.stderr, flush=True)


log = ConsoleLogger(logging.getLogger("csslib"))


@cache
def log_once(message: str) -> None:
    """Log `message` at most once in this process."""
    log.info(message)


class _Bar(tqdm):
    _lock = threading.RLock()  # creating tqdm's multiprocessing lock would fix the program's start method


class Progress:
    """A bar in terminals and JupyterLab, and a periodic log line elsewhere.

    Args:
        title: What is running, such as "step 1 main".
        iterations: The iterations that remain.
    """

    def __init__(self, title: str, iterations: range) -> None:
        self.title = title
        self.iterations = iterations
        self.completed_count = 0
        self.running_loss: float | None = None
        self.start_time = time.monotonic()
        self.last_log_time = self.start_time
        self.bar = None
        in_jupyterlab = "JPY_SESSION_NAME" in os.environ and "ipykernel" in sys.modules  # papermill does not set it
        if log.isEnabledFor(logging.INFO) and (in_jupyterlab or sys.stderr.isatty()):
            self.bar = _Bar(
                desc=log.prefix + title,
                initial=iterations.start,
                total=iterations.stop,
                file=sys.stdout if in_jupyterlab else sys.stderr,
                leave=False,
                mininterval=0.5,
            )

    def add_loss(self, loss: float) -> None:
        """Add `loss` to the exponential moving average that is shown."""
        previous = loss if self.running_loss is None else self.running_loss
        self.running_loss = previous + LOSS_SMOOTHING * (loss - previous)

    def advance(self) -> None:
        """Count one completed iteration."""
        self.completed_count += 1
        loss_text = "" if self.running_loss is None else f"loss {self.running_loss:.4g}"
        if self.bar is not None:
            self.bar.set_postfix_str(loss_text, refresh=False)
            self.bar.update()
        elif (now := time.monotonic()) - self.last_log_time > LOG_INTERVAL_SECONDS:
            position = self.iterations.start + self.completed_count
            remaining_seconds = (now - self.start_time) / self.completed_count * (self.iterations.stop - position)
            parts = [f"{position}/{self.iterations.stop}", loss_text, f"{tqdm.format_interval(remaining_seconds)} left"]
            log.info(f"{self.title}: {', '.join(filter(None, parts))}")
            self.last_log_time = now

    def close(self) -> None:
        """Remove the bar."""
        if self.bar is not None:
            self.bar.close()
