"""Run a function in several processes under torchrun, and forward rank 0's events to the caller.

torchrun is a subprocess because its in-process API replaces the caller's signal handlers. Each worker executes this
module, and writes its events to standard output as JSON lines.
"""

import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

import torch

from csslib.config import Config
from csslib.errors import UserError
from csslib.runtime.callbacks import Callback
from csslib.runtime.devices import choose_device
from csslib.runtime.progress import log

WorkerFunction = Callable[[dict[str, Any], Sequence[Callback]], object]


def validate_process_count(config: Config) -> None:
    """Raise a UserError if this machine cannot run `config.processes` processes on `config.device`."""
    requested = f"processes={config.processes}"
    device_type = choose_device(config.device)
    if sys.platform == "win32":
        raise UserError(f"{requested} requires Linux or macOS. On Windows, omit it, or train under WSL.")
    if device_type == "mps":
        raise UserError(f"{requested}, but processes cannot share an Apple GPU. Omit it, or pass device=cpu.")
    if device_type == "cuda" and config.processes > torch.cuda.device_count():
        raise UserError(f"{requested}, but this machine has {torch.cuda.device_count()} GPUs.")


def launch_workers(
    function: WorkerFunction, arguments: dict[str, Any], process_count: int, callbacks: Sequence[Callback]
) -> None:
    """Call `function(arguments, callbacks)` in each worker, and wait for all of them.

    Args:
        function: A module-level function.
        arguments: JSON-serializable data.
        process_count: The number of workers.
        callbacks: They stay in this process, and receive the events of rank 0.

    Raises:
        UserError: The first one that a worker raised.
        RuntimeError: A worker failed otherwise. The message ends with its standard error.
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    worker = ["-m", __name__, f"{function.__module__}:{function.__name__}", json.dumps(arguments)]
    command = [*torchrun, f"--nproc-per-node={process_count}", *worker]
    user_errors = []
    with (
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as process,
    ):
        try:
            for line in process.stdout or ():
                match json.loads(line) if line.startswith(b'["') else None:
                    case ["log", level, message]:
                        log.log(level, message)
                    case ["error", message]:
                        user_errors.append(message)
                    case [method_name, *values]:
                        for callback in callbacks:
                            getattr(callback, method_name)(*values)
            process.wait()
        finally:
            process.terminate()  # after an interrupt; torchrun then terminates its workers
        if user_errors:
            raise UserError(user_errors[0])
        if process.returncode:
            stderr.seek(0)
            raise RuntimeError(f"torchrun failed:\n{b''.join(stderr.readlines()[-200:]).decode(errors='replace')}")


class _EventWriter(Callback, logging.Handler):
    """Write a worker's log records and callback events to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def write_event(self, *event: object) -> None:
        print(json.dumps(event), file=self.stream, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ["RANK"] == "0":
            self.write_event("log", record.levelno, record.getMessage())

    def on_iteration_end(self, step: int, phase: str, iteration: int, terms: Mapping[str, float]) -> None:
        self.write_event("on_iteration_end", step, phase, iteration, terms)

    def on_step_end(self, step: int, scores: Mapping[str, Any]) -> None:
        self.write_event("on_step_end", step, scores)


def _run_worker(function_name: str, arguments: str) -> None:
    events = _EventWriter(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # what other libraries print goes to standard error
    log.logger.addHandler(events)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the loader's processes are shut down
    try:
        pkgutil.resolve_name(function_name)(json.loads(arguments), [events])
    except UserError as error:
        events.write_event("error", str(error))
        sys.exit(2)


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
