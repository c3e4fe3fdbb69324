"""Many runs from one call. Each step 0 is trained once, finished runs are loaded, and a failure stops no other run."""

import logging
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from csslib.config import get_tags
from csslib.errors import UserError
from csslib.methods.registry import find_method, get_all_settings
from csslib.protocol import run_plan
from csslib.runs.config_resolution import parse_settings, read_resumable_manifest, restore_config
from csslib.runs.files import CONFIG
from csslib.runs.planning import Plan, plan
from csslib.runs.records import build_plan_manifest, runs_folder
from csslib.runs.run import Run
from csslib.runs.writer import find_existing_run, is_run_directory
from csslib.runtime.progress import log

UNLABELED_SETTINGS = ("method", "task", "setting", "recipe", "seed")  # tables show these already


@dataclass
class Sweep:
    """What `sweep` returns.

    Attributes:
        runs: The runs that succeeded.
        labels: Each run's label in tables, which its other seeds and tasks share.
        failures: The settings and the error message of each run that failed.
        names: Each run's name in the log: all that distinguishes it from the others.
        settings: Each run's settings, as they were passed.
    """

    runs: list[Run]
    labels: list[str]
    failures: list[tuple[dict[str, Any], str]]
    names: list[str]
    settings: list[dict[str, Any]]

    def records(self) -> list[dict[str, Any]]:
        """Return each run's scores and settings as plain data, for `csslib.results`."""
        return [run.as_record(label) for run, label in zip(self.runs, self.labels, strict=True)]

    def raise_failures(self) -> None:
        """Raise a UserError with the error messages, if any run failed."""
        if self.failures:
            messages = dict.fromkeys(message for _, message in self.failures)
            raise UserError("\n".join([f"{len(self.failures)} of the sweep's runs failed:", *messages]))


def expand(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return every combination of those `settings` that are lists or comma-separated strings."""
    fields = get_all_settings()
    choices = {}
    for name, value in settings.items():
        tags = get_tags(fields[name]) if name in fields else set()
        is_path = name == "pretrained" or tags & {"place", "folder"}
        if isinstance(value, str) and not (is_path or "list" in tags) and ("," in value or value.startswith("[")):
            value = [item.strip(" '\"") for item in value.strip("[]() ").split(",")]  # papermill's -p passes "a,b"
        is_swept = isinstance(value, list | tuple | range)
        if is_swept and "list" in tags:
            is_swept = all(isinstance(item, list | tuple | dict) for item in value)
        if is_swept and name == "data":  # a pair of PyTorch data sets is one value
            is_swept = all(isinstance(item, str | Path | list | tuple) for item in value)
        choices[name] = value if is_swept else [value]
    combinations = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    return _drop_unused_settings(combinations)


def _drop_unused_settings(combinations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep a setting only for the methods that use it. One that none uses stays, so that it is rejected."""
    used_names = [find_method(settings.get("method"))[1].get_used_settings() for settings in combinations]
    used_by_any = {name for names in used_names for name in names}
    distinct = []
    for settings, names in zip(combinations, used_names, strict=True):
        kept = {name: value for name, value in settings.items() if name in names or name not in used_by_any}
        if kept not in distinct:
            distinct.append(kept)
    return distinct


def sweep(
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    jobs: int = 1,
    out: str | Path | None = None,
    **settings: Any,
) -> Sweep:
    """Train each combination of the settings that are lists.

    Args:
        variants: {label: settings}. Each is combined with `settings`, and overrides them.
        jobs: How many runs train at once, which keeps a large GPU busy with small models.
        out: The directory that gets one subdirectory a run; the cache by default. Runs that are already there are
            loaded or resumed, even after an upgrade, unless `overwrite` is true.
        settings: Those of `csslib.train`.

    Returns:
        The runs, and the failures.

    Example:
        >>> csslib.sweep(data="shapes", method=["mib", "plop"], seed=[0, 1, 2], out="runs/comparison")
    """
    labeled_settings = [
        (label, combination)
        for label, overrides in (variants or {"": {}}).items()
        for combination in expand({**settings, **overrides})
    ]
    combinations = [combination for _, combination in labeled_settings]
    for combination in combinations:
        parse_settings(combination)  # a misspelled setting fails before any training
    root = Path(out).expanduser() if out else runs_folder()
    if out and is_run_directory(root):
        raise UserError(f"out={root} holds a single run. A sweep's `out` must be another directory.")
    swept_names = [name for name in settings if len(expand({name: settings[name]})) > 1]
    label_names = [name for name in swept_names if name not in UNLABELED_SETTINGS]
    run_names = [" ".join([label, *_format_settings(each, swept_names)]).strip() for label, each in labeled_settings]
    outcomes = dict(train_combinations(combinations, root, jobs, bool(out), run_names))
    result = Sweep([], [], [], [], [])
    for index, (label, combination) in enumerate(labeled_settings):
        outcome = outcomes[index]
        if isinstance(outcome, Run):
            label = label or outcome.settings["method"]
            result.runs.append(outcome)
            result.labels.append(" ".join([label, *_format_settings(combination, label_names)]))
            result.names.append(run_names[index])
            result.settings.append(combination)
        else:
            result.failures.append((combination, outcome))
            log.warning(f"{_format_prefix(run_names[index])}Failed: {outcome}")
    return result


def train_or_sweep(**settings: Any) -> Sweep:
    """Call `sweep` if `settings` have several combinations, or else `train`, whose `out` is the run directory."""
    combinations = expand(settings)
    if len(combinations) == 1:
        run = run_plan(plan(**combinations[0]))
        return Sweep([run], [run.settings["method"]], [], [run.settings["method"]], combinations)
    result = sweep(**settings)
    if not result.runs:
        result.raise_failures()
    return result


def train_combinations(
    combinations: list[dict[str, Any]], root: Path, jobs: int = 1, keep_earlier: bool = False, names: Sequence[str] = ()
) -> Iterator[tuple[int, Run | str]]:
    """Train several runs.

    Args:
        combinations: The settings of each run.
        root: The directory of the runs that have no `out`.
        jobs: How many runs train at once.
        keep_earlier: Whether to load or resume a run that another version of csslib began with the same settings.
        names: The log prefix of each run.

    Yields:
        As each run ends, its index, and the run or its error message.
    """
    named = list(enumerate(zip(combinations, names or [""] * len(combinations), strict=True)))
    try_run = partial(_try_run, root.expanduser(), keep_earlier)
    if jobs == 1:
        yield from ((index, try_run(settings, name)) for index, (settings, name) in named)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _init_worker) as pool:
        indices = {pool.submit(try_run, {"workers": 0} | settings, name): index for index, (settings, name) in named}
        yield from ((indices[future], future.result()) for future in as_completed(indices))


def _try_run(root: Path, keep_earlier: bool, settings: dict[str, Any], name: str) -> Run | str:
    log.prefix = _format_prefix(name)
    try:
        earlier_plan = _find_earlier_plan(root, settings) if keep_earlier and not settings.get("out") else None
        return run_plan(earlier_plan or plan(**settings), root)
    except Exception as error:
        return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    finally:
        log.prefix = ""


def _format_settings(settings: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Return strings such as "seed=1". A method that is a class is shown by its name."""
    return [f"{name}={getattr(settings[name], '__name__', settings[name])}" for name in names if name in settings]


def _format_prefix(name: str) -> str:
    return f"[{name}] " if name else ""


def _find_earlier_plan(root: Path, settings: dict[str, Any]) -> Plan | None:
    """Return the plan that resumes the newest run under `root` that `settings` started, on the same data."""
    manifests = [file for file in root.glob(f"*/{CONFIG}") if "-step0-" not in file.parent.name]
    for file in sorted(manifests, key=lambda file: -file.stat().st_mtime):
        candidate = settings | {"out": file.parent}
        with suppress(UserError):  # it is another run's directory
            if restore_config(candidate, read_resumable_manifest(candidate)):
                earlier_plan = plan(**candidate)
                if find_existing_run(file.parent, build_plan_manifest(earlier_plan)["identity"]):
                    return earlier_plan
    return None


def _init_worker() -> None:
    torch.set_num_threads(1)
    log.setLevel(logging.WARNING)
