"""An edit as one more step of a new run."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from csslib.config import validate
from csslib.errors import UserError
from csslib.methods.registry import merge_states
from csslib.metrics import summarize_iou
from csslib.model.network import ClassMap
from csslib.runs.files import FORMAT, SAMPLE_HASHES, get_step_directory, write_json
from csslib.runs.records import link_to_parent
from csslib.runs.run import Run, read_run
from csslib.runs.serialization import load_step, save_step
from csslib.runs.writer import add_results, copy_steps, lock_run
from csslib.runtime.hardware import CPU
from csslib.runtime.progress import log
from csslib.tools.edit.classes import ClassEdit, Groups
from csslib.tools.edit.heads import regroup_network


def edit(
    run: str | Path | Run,
    *,
    out: str | Path,
    rename: Mapping[str, str] | None = None,
    remove: Iterable[str] | None = None,
    merge: Mapping[str, Iterable[str]] | None = None,
    step: int | None = None,
    overwrite: bool = False,
) -> Run:
    """Rename, remove and merge a run's classes. `run` itself is never changed.

    Args:
        run: A run, or its directory.
        out: The new run's directory. It gets the earlier steps, and the edited model as one more.
        rename: {old name: new name}.
        remove: Classes that become background.
        merge: {name: the classes that become it}.
        step: The index of the step to edit; the last by default.
        overwrite: Whether to replace another run in `out`.

    Returns:
        The new run. `evaluate` and `extend` still accept data that uses the earlier names.

    Example:
        >>> csslib.edit("runs/a", rename={"cat": "lynx"}, merge={"vehicle": ["car", "bus"]}, out="runs/b")
    """
    start_time = time.monotonic()
    changes = ClassEdit.from_arguments(rename or {}, remove or [], merge or {})
    overwrite = validate({"overwrite": overwrite}).overwrite
    parent = read_run(run)
    out = Path(out).expanduser()
    if out.resolve().is_relative_to(parent.path.resolve()):
        raise UserError(f"`out` must lie outside {parent.path}, which edit never changes.")
    index = parent.resolve_step_index(step) + 1
    parent = replace(parent.verify(), steps=parent.steps[:index])

    network, old_classes, memory = load_step(parent.path, index - 1)
    classes, groups = changes.apply(old_classes)
    if len(groups) < len(old_classes.ids):
        network, memory, memory_groups = regroup_network(parent, groups)
        memory = merge_memory(memory, memory_groups)

    with lock_run(out, _build_manifest(parent, changes, out), CPU, overwrite=overwrite) as edited:
        if not edited.steps:
            copy_steps(parent, edited, CPU)
        if len(edited.steps) == index:
            save_step(out, index, network, classes, memory)
            write_json(get_step_directory(out, index) / SAMPLE_HASHES, {"format": FORMAT, "trained_on": []})
            result = {"step": index, "classes": [], "train_images": 0, "edit": asdict(changes)}
            result |= _inherit_scores(parent.steps[-1], old_classes, classes)
            add_results(edited, [result | {"seconds": round(time.monotonic() - start_time, 2)}], CPU)
    return edited


def merge_memory(memory: dict[str, Tensor], groups: Groups) -> dict[str, Tensor]:
    """Return a method's `memory` as if each of `groups` had been one class, without entries that no method merges."""
    merged = merge_states(memory, groups)
    if unknown_names := sorted(memory.keys() - merged.keys()):
        log.warning(f"The edited run's memory leaves out {', '.join(unknown_names)}: no merge_state handles them.")
    return {name: values for name, values in merged.items() if values is not None}


def _inherit_scores(last_step: dict[str, Any], old_classes: ClassMap, classes: ClassMap) -> dict[str, Any]:
    """A renamed model keeps its scores. Any other has none until it is evaluated."""
    is_rename = len(classes.ids) == len(old_classes.ids)
    iou = [last_step["iou"].get(name) for name in old_classes.names] if is_rename else [None] * len(classes.ids)
    scores = summarize_iou(iou, classes.names, classes.first, classes.has_background) | {"val_images": 0}
    return scores | ({name: last_step[name] for name in ("old", "new", "all", "val_images")} if is_rename else {})


def _build_manifest(parent: Run, changes: ClassEdit, out: Path) -> dict[str, Any]:
    """Return the config.json of `parent` with its settings and data, so that later steps run as they would have."""
    manifest = parent.record | {
        "format": FORMAT,
        "settings": parent.settings | {"out": str(out), "last_step": None},
        "identity": parent.record["identity"] | {"edit": asdict(changes)},
        "planned_steps": len(parent.steps) + 1,
        "data": parent.record["data"] | {"unlearned": []},
    }
    return link_to_parent(manifest, parent, "classes changed by edit")
