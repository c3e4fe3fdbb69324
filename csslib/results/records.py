"""Runs, run directories and sweeps as plain records, and as the data frame behind every table and plot."""

import json
import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import pandas as pd

from csslib.errors import UserError
from csslib.metrics import SCORES, list_step_scores
from csslib.results.grouping import append_suffixes, describe_differences, get_conditions
from csslib.runs.files import CONFIG
from csslib.runs.run import Run, read_run

Record = dict[str, Any]
SHARED_STEP_0 = re.compile(r"-step0-[0-9a-f]{10}$")  # matches the directory name of a step 0 that runs share
EVALUATION_CONDITIONS = ("data", "holdout", "scoring")  # scores are comparable only if these are equal


@runtime_checkable
class HasRecords(Protocol):
    """The result of `csslib.sweep`."""

    def records(self) -> list[Record]:
        """Return one record per run."""


SingleSource = Run | HasRecords | Record | str | PathLike[str]
Source = SingleSource | Iterable[SingleSource]


def load_records(runs: Source) -> list[Record]:
    """Return the scores and settings of each run as plain data.

    Args:
        runs: A run, a record, a sweep, the directory of a run or of a sweep, or an iterable of these. A sweep's
            shared step 0 is not a run, and is skipped.
    """
    if isinstance(runs, dict):
        return [runs]
    if isinstance(runs, Run):
        return [runs.as_record() | {"given": runs.record.get("given", [])}]
    if isinstance(runs, HasRecords):
        return runs.records()
    if isinstance(runs, str | PathLike):
        return _load_directory(Path(runs).expanduser())
    return [record for source in runs if not _is_shared_step_0(source) for record in load_records(source)]


def as_frame(runs: Source) -> pd.DataFrame:
    """Return a data frame with one row per step of each run.

    Args:
        runs: Anything that `load_records` takes.

    Returns:
        Each record's fields and each step's scores. `last` marks a run's last step, and `final` marks it only if
        the run is finished.
    """
    records = [record for record in load_records(runs) if record.get("steps")]
    if not records:
        raise UserError("None of `runs` has a finished step.")
    rows = []
    for record in records:
        steps = record["steps"]
        is_finished = record.get("finished", True)
        run_columns = {
            "label": record["label"] + (", edited" if "edit" in steps[-1] else ""),
            "data_name": record.get("data_name", record.get("data", "")),
            "conditions": get_conditions(record),
            "specified": record.get("given", []),
            "protocol": _describe_protocol(record),
            "minutes": _sum_training_minutes(record),
            "unfinished": "" if is_finished else f"stopped after step {steps[-1]['step']}",
        }
        for step, scores in zip(steps, list_step_scores(steps), strict=True):
            is_last = step is steps[-1]
            rows.append(record | step | scores | run_columns | {"last": is_last, "final": is_finished and is_last})
    frame = pd.DataFrame(rows)
    differences = describe_differences(frame, ["protocol"], EVALUATION_CONDITIONS)
    frame["protocol"] = append_suffixes(frame.protocol, differences)
    return frame.astype({name: float for name in SCORES if name in frame})


def build_named_frame(runs: Source) -> pd.DataFrame:
    """Return `as_frame(runs)` with a column `name`, which runs share only if they differ in their seed alone."""
    frame = as_frame(runs)
    has_later_steps = frame.groupby(["label", "recipe", "method"]).step.transform("any")
    recipe = frame.recipe.where(has_later_steps & (frame.recipe.nunique() > 1), "")
    protocol = frame.protocol.where(pd.Series(frame.protocol.nunique() > 1, frame.index), "")
    differences = describe_differences(frame.assign(shown_recipe=recipe), ["label", "shown_recipe", "protocol"])
    return frame.assign(name=append_suffixes(frame.label, recipe, protocol, differences, frame.unfinished))


def _load_directory(directory: Path) -> list[Record]:
    """Load the run in `directory` and those in its subdirectories. Of runs with equal settings, keep the newest."""
    files = [*directory.glob(CONFIG), *directory.glob(f"*/{CONFIG}")]
    files.sort(key=lambda file: (file.stat().st_mtime, file))
    paths = [file.parent for file in files if file.parent == directory or not _is_shared_step_0(file.parent)]
    if not paths:
        raise UserError(f"{directory} is not a run directory and contains none. Give the `out` of a run or a sweep.")
    records = load_records(map(read_run, paths))
    records.sort(key=lambda record: record["finished"])  # an unfinished run never replaces a finished one
    newest = {json.dumps([record["conditions"], record["seed"]], sort_keys=True): record for record in records}
    return list(newest.values())


def _is_shared_step_0(source: SingleSource) -> bool:
    return isinstance(source, str | PathLike) and bool(SHARED_STEP_0.search(Path(source).name))


def _sum_training_minutes(record: Record) -> float:
    """Sum over all steps: CPU time for a record of figures/measure.py, and wall time for a run."""
    seconds = [step.get("cpu_seconds", step.get("seconds")) for step in record["steps"]]
    return float("nan") if None in seconds else (sum(seconds) + record.get("token_seconds", 0)) / 60


def _describe_protocol(record: Record) -> str:
    is_extended = any("extension" in step for step in record["steps"])
    task = "extended" if is_extended else record["task"] or "one step"
    order = f", order {' '.join(map(str, record['order']))}" if record.get("order") else ""
    return f"{task}{' disjoint' * (record['setting'] == 'disjoint')}{order}"
