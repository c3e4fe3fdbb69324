"""A run's manifest, config.json, and the directory that a plan writes to."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pooch
import timm
import torch

from csslib import __version__
from csslib.config import Config
from csslib.data.dataset import Dataset
from csslib.data.sources import UNDERWATER_CREDIT
from csslib.errors import UserError
from csslib.methods import METHODS, Method
from csslib.runs.files import FORMAT, MODEL, list_step_files
from csslib.runs.identity import build_identity, describe_differences, digest
from csslib.runs.library_code import compute_library_digest
from csslib.runs.method_code import UNTRACKABLE_PREFIX
from csslib.runs.planning import PAPER_TRAIN_SIZES, Plan, list_protocol_deviations, resolve_data_path
from csslib.runs.reports import format_unlearned_classes
from csslib.runs.run import Run, read_run
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.progress import log, log_once


def complete_manifest(config: Config, hardware: DeviceContext, manifest: dict[str, Any]) -> dict[str, Any]:
    """Return config.json: `manifest` with the format, the settings in `config`, the versions and the `hardware`."""
    versions = {
        "csslib": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "timm": timm.__version__,
    }
    settings = config.model_dump(mode="json")
    return {"format": FORMAT, "settings": settings, **manifest, "versions": versions, "hardware": hardware.describe()}


def build_manifest(
    config: Config,
    method: type[Method],
    dataset: Dataset,
    *,
    unlearned_ids: Sequence[int],
    user_settings: Sequence[str],
    num_steps: int,
    parent: Run | None = None,
) -> dict[str, Any]:
    """Describe a run for config.json. Two commands may share a run directory when their `identity` is equal.

    Args:
        config: The resolved settings.
        method: The method's class.
        dataset: The data, with its final split.
        unlearned_ids: The ids of the classes with no training pixel.
        user_settings: From `list_user_settings`.
        num_steps: The number of steps of the finished run.
        parent: The run that this one extends, if any.

    Returns:
        All of config.json but what `complete_manifest` adds.
    """
    data = {"kind": dataset.kind, "held_out": dataset.held_out} | (parent.record["data"] if parent else {})
    manifest = {
        "identity": build_identity(config, method, dataset),
        "given": user_settings,
        "library": compute_library_digest(method),
        "planned_steps": num_steps,
        "data": data | _describe_data(config, dataset, unlearned_ids, parent),
        "departures": list_protocol_deviations(config, dataset),
    }
    return link_to_parent(manifest, parent, "added by extend, from a directory of its own") if parent else manifest


def link_to_parent(manifest: dict[str, Any], parent: Run, change: str) -> dict[str, Any]:
    """Return `manifest` for a run that continues the steps of `parent` with one more, which `change` describes."""
    step = len(parent.steps)
    (model_file,) = list_step_files(step - 1, [MODEL])
    start = digest([parent.record["identity"], parent.checksums.get(model_file, parent.steps)])
    is_paper_data = parent.record["data"]["kind"] in PAPER_TRAIN_SIZES
    return manifest | {
        "identity": manifest["identity"] | {"start": start},
        "start_conditions": digest([parent.conditions, step]),
        "base_signature": parent.record["base_signature"],
        "departures": [*parent.departures, f"step {step}: {change}"] if is_paper_data else [],
    }


def build_plan_manifest(plan: Plan) -> dict[str, Any]:
    """Return the `build_manifest` of `plan`, with its tiling and its `base`."""
    unlearned_ids = []
    for step in plan.lessons:
        labeled_ids = {class_id for sample in step.train.samples for class_id in sample.pixels}
        unlearned_ids += [class_id for class_id in step.classes if class_id not in labeled_ids]
    manifest = build_manifest(
        plan.config,
        plan.method,
        plan.dataset,
        unlearned_ids=unlearned_ids,
        user_settings=plan.given,
        num_steps=len(plan.lessons),
    )
    manifest["base_signature"] = plan.base_signature()
    reason = f": {plan.tile_choice.format_reason(plan.dataset.classes)}" if plan.tile_choice else ""
    if plan.tile_size:
        advice = "tile=false processes them whole, in less time."
        manifest["data"]["notes"].append(
            f"Images are processed in tiles of about {plan.tile_size} pixels{reason}. {advice}"
        )
    elif reason:
        manifest["data"]["notes"].append(f"Images are processed whole{reason}.")
    if base := open_base_run(plan):
        manifest["identity"]["start"] = digest([base.record["identity"], base.steps[0]["iou"]])
        manifest["start_conditions"] = digest(base.conditions)
        if plan.dataset.kind in PAPER_TRAIN_SIZES:
            manifest["departures"].append("step 0: taken from another run")
    return manifest


def _describe_data(
    config: Config, dataset: Dataset, unlearned_ids: Sequence[int], parent: Run | None
) -> dict[str, Any]:
    """Return the entries of a manifest's `data` for `dataset`, appended to those of `parent`."""
    options = config.values("folder")
    if isinstance(config.class_names, str):  # a file, which must be found from any working directory
        options["class_names"] = resolve_data_path(config.class_names)
    source = {"path": config.data, "options": options, "classes": list(dataset.classes.items())}
    earlier_fingerprints = parent.record["data"]["fingerprints"] if parent else []
    return {
        "notes": list(dataset.notes),
        "unlearned": [dataset.classes[class_id] for class_id in unlearned_ids],
        "fingerprints": [*earlier_fingerprints, dataset.fingerprint.partition("/")[0]],
        "folders": [*(parent.folders if parent else []), source],
    }


def log_notes(data: dict[str, Any]) -> None:
    """Log every note in a manifest's `data`, and warn of the classes that cannot be learned."""
    for note in data["notes"]:
        (log_once if note == UNDERWATER_CREDIT else log.info)(note)
    if note := format_unlearned_classes(data):
        log.warning(note)


def open_base_run(plan: Plan) -> Run | None:
    """Return the `base` run of `plan`, if any, or raise a UserError if its step 0 is incompatible."""
    if not (config := plan.config).base:
        return None
    base = read_run(config.base)
    base.resolve_step_index(0)
    if config.overwrite and config.out and Path(config.out).expanduser().resolve() == base.path.resolve():
        raise UserError(f"{base.path} is this run's base, so it cannot be overwritten. Give another `out`.")
    if changes := describe_differences(base.record["base_signature"], plan.base_signature()):
        raise UserError(f"{base.path} cannot be this run's base: {changes}.")
    if not plan.method.shares_first_step(config) and base.settings["method"] != config.method:
        raise UserError(f"{config.method} has a step 0 of its own, so its base must be a run of it too.")
    if (rule := METHODS.get(base.settings["method"], plan.method).rule) != plan.method.rule:
        raise UserError(f"{base.path} has {rule} outputs, which {config.method} cannot train.")
    return base


def compute_cache_key(manifest: dict[str, Any]) -> str:
    """Return a digest of all in `manifest` that could change a run's results, csslib's own code included."""
    return digest([manifest["identity"], manifest["library"]])


def resolve_run_directory(plan: Plan, manifest: dict[str, Any], root: Path) -> Path:
    """Return the `out` of `plan`, or else a directory under `root` named after the cache key of `manifest`."""
    if plan.config.out:
        return Path(plan.config.out).expanduser()
    if "LOCAL_RANK" in os.environ and manifest["identity"].get("code", "").startswith(UNTRACKABLE_PREFIX):
        raise UserError("Give this run an `out`: the processes cannot agree on a directory for this method.")
    method = "".join(filter(str.isidentifier, plan.config.method))
    return root / f"{plan.dataset.kind}-{plan.config.task or 'all'}-{method}-{compute_cache_key(manifest)}"


def runs_folder() -> Path:
    """Return the parent directory of the runs that are given no `out`."""
    return Path(os.environ.get("CSSLIB_RUNS") or pooch.os_cache("csslib") / "runs").expanduser()
