"""Writing a run directory: one writer, one identity, and no change to files that are not the run's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from csslib.errors import UserError, annotate_interrupt
from csslib.runs.files import (
    CHECKPOINT,
    CONFIG,
    FORMAT,
    LOSSES,
    PARTIAL,
    RESULTS,
    STEP_FILES,
    compute_file_checksum,
    has_saved_output,
    link_or_copy,
    list_step_files,
    read_json,
    write_json,
)
from csslib.runs.identity import describe_differences
from csslib.runs.loss_log import delete_losses, write_losses
from csslib.runs.migration import upgrade_identity
from csslib.runs.run import OMIT_OVERWRITE_HINT, Run, read_run
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.progress import log

LOCK = ".lock"
IGNORED_FILES = {LOCK, CONFIG + PARTIAL, ".DS_Store", ".ipynb_checkpoints"}


def find_existing_run(path: Path, identity: dict[str, Any], overwrite: bool = False) -> Run | None:
    """Check that a run may be written to a directory.

    Args:
        path: The directory.
        identity: The identity of the requested run.
        overwrite: Whether a run in `path` is to be replaced.

    Returns:
        The run in `path` if it has this identity, or None if a new run may start there.

    Raises:
        UserError: `path` holds another run, or other files.
    """
    if not path.exists() or (path.is_dir() and all(entry.name in IGNORED_FILES for entry in path.iterdir())):
        return None
    if overwrite and is_run_directory(path):
        return None
    if not (path / CONFIG).is_file():
        raise UserError(f"{path} holds other files, and no run. `out` must be a new or empty directory.")
    run = read_run(path)
    if changes := describe_differences(upgrade_identity(run.record, identity), identity):
        if not has_saved_output(path):
            return None  # it failed before its first iteration, so nothing is lost
        raise UserError(f"{path} holds another run: {changes}. Pass a new `out`, or overwrite=True to replace it.")
    return run


def load_finished_run(run: Run, manifest: dict[str, Any]) -> Run:
    """Verify and return `run`, and log that it needs no training. `manifest` is that of the requested run."""
    run.verify()
    origin = "" if run.record.get("library") == manifest["library"] else ", which another version of csslib trained"
    log.info(f"Loaded {run.path}{origin}. overwrite=True retrains it.")
    return run


@contextmanager
def explain_resumption(path: Path, overwrite: bool) -> Iterator[None]:
    """Add to an interrupt how to resume the run in `path`. With `overwrite`, add it to a UserError too."""
    hint = OMIT_OVERWRITE_HINT if overwrite else "Run it again to resume."
    try:
        with annotate_interrupt(f"Stopped {path}. {hint}"):
            yield
    except UserError as error:
        if overwrite and has_saved_output(path):
            raise UserError(f"{error}\n{hint}") from error
        raise


@contextmanager
def lock_run(
    path: Path,
    manifest: dict[str, Any],
    hardware: DeviceContext,
    wait: bool = False,
    overwrite: bool = False,
    step_count: int = 0,
) -> Iterator[Run]:
    """Lock a run directory for writing. Under torchrun, rank 0 holds the lock for all processes.

    Args:
        path: The directory, which is created if necessary.
        manifest: The content of config.json, which is written unless the run has begun.
        hardware: This process's rank.
        wait: Whether to wait for another writer. Otherwise one is a UserError.
        overwrite: Whether to delete the run that is there.
        step_count: The number of steps requested. If the run has begun and has fewer, log that it resumes.

    Yields:
        The run, with the steps that it has so far.
    """
    with ExitStack() as stack:
        if hardware.rank == 0:
            try:
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_acquire_lock(path, wait))
                if overwrite and is_run_directory(path):
                    _delete_run_files(path)
                    write_json(path / CONFIG, manifest)
            except Timeout:
                raise UserError(f"Another process is writing to {path}. Wait for it, or pass another `out`.") from None
            except OSError as error:
                raise UserError(f"Could not write to {path}: {error.strerror}. Pass another `out`.") from error
            if (run := find_existing_run(path, manifest["identity"])) and has_saved_output(path):
                run.verify()
                if len(run.steps) < step_count:
                    log.info(f"Resuming {path} in step {len(run.steps)}.")
            else:
                write_json(path / CONFIG, manifest)
        hardware.barrier()
        with explain_resumption(path, overwrite):
            yield read_run(path)


def add_results(run: Run, steps: list[dict[str, Any]], hardware: DeviceContext) -> None:
    """Finish `steps` by adding them and their files' checksums to results.json of `run`, on rank 0 of `hardware`."""
    run.steps += steps
    if hardware.rank == 0:
        names = [CONFIG, LOSSES, *(name for step in steps for name in list_step_files(step["step"]))]
        run.checksums |= {name: compute_file_checksum(run.path / name) for name in names if (run.path / name).exists()}
        results = {"scoring": run.settings["scoring"], "steps": run.steps, "checksums": run.checksums}
        write_json(run.path / RESULTS, {"format": FORMAT, **results})
    hardware.barrier()


def copy_steps(source: Run, run: Run, hardware: DeviceContext, copy_files: bool = True) -> None:
    """Start a run with the steps of another, so that it is complete without the other.

    Args:
        source: The run whose steps, results and losses are taken.
        run: A run with no steps.
        hardware: This process's rank.
        copy_files: Whether to take the steps' files too, as hard links where possible.
    """
    step_count = len(source.steps)
    if hardware.rank == 0:
        for name in (name for step in range(step_count) for name in list_step_files(step)):
            if copy_files and (source.path / name).exists():
                link_or_copy(source.path / name, run.path / name)
        write_losses(run.path, source.losses.query(f"step < {step_count}"))
    add_results(run, source.steps, hardware)


def is_run_directory(path: Path) -> bool:
    """Return whether `path` holds a run. Either JSON file suffices, so that the other may be damaged."""
    for name, keys in ((CONFIG, {"settings", "identity"}), (RESULTS, {"scoring", "steps"})):
        with suppress(UserError):
            if read_json(path / name).keys() >= keys:
                return True
    return False


def _acquire_lock(path: Path, wait: bool) -> AbstractContextManager[object]:
    lock = FileLock(path / LOCK)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        if not wait:
            raise
    log.info(f"Waiting for another process, which is training {path}.")
    return lock.acquire()


def _delete_run_files(path: Path) -> None:
    """Delete only the files that a run writes. Other files stay, and so do the targets of symbolic links."""
    directories = [entry for entry in path.glob("step_*") if entry.name[5:].isdecimal() and entry.is_dir()]
    files = [directory / name for directory in directories if not directory.is_symlink() for name in STEP_FILES]
    for file in (path / CHECKPOINT, path / RESULTS, *files):
        file.unlink(missing_ok=True)
        file.with_name(file.name + PARTIAL).unlink(missing_ok=True)
    delete_losses(path)
    for directory in directories:
        if directory.is_symlink():
            directory.unlink()
        elif not any(directory.iterdir()):
            directory.rmdir()
