"""What the notebooks need besides plots: their parameters, and a step's tensors to experiment on."""

import ast
import difflib
import re
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from csslib.data.loader import one_pass
from csslib.data.scenario import StepDataset
from csslib.errors import UserError, describe_unknown_name
from csslib.methods.registry import get_all_settings
from csslib.model.network import Network
from csslib.runs.planning import Plan
from csslib.runs.run import Run
from csslib.runs.serialization import load_network
from csslib.runtime.hardware import CPU
from csslib.tutorial.sample_batch import SampleBatch
from csslib.viz.predictions import get_attribution

PAPERMILL_HEADER = "# Parameters\n"  # the first line of the cell that papermill injects


def parameters(namespace: MutableMapping[str, Any], allowed: Iterable[str] | None = None) -> dict[str, Any]:
    """Return the current values of a notebook's parameters cell, with papermill's overrides.

    Args:
        namespace: The notebook's `globals()`. A parameter whose line has been deleted is set to None in it.
        allowed: The valid names; those of `csslib.train` by default. Any other name is a UserError.

    Returns:
        The parameters that are not None.

    Example:
        >>> csslib.train(**notebook.parameters(globals()))
    """
    names = list(get_all_settings() if allowed is None else allowed)
    cells = _find_parameter_cells(namespace.get("In", []), names)
    if cells:
        values: dict[str, Any] = dict.fromkeys(() if allowed is None else names)
        for cell in cells:
            if cell.is_active and (invalid := [name for name in cell.assignments if name not in names]):
                raise UserError("\n".join(describe_unknown_name("parameter", name, names) for name in invalid))
            for name in cell.assignments.keys() & names:
                values[name] = cell.get_value(name, namespace) if cell.is_active else None
        namespace.update(values)
    source = values if cells else namespace
    return {name: source[name] for name in names if source.get(name) is not None}


def scenes(plan: Plan, step: int = 1, count: int = 64, split: str = "train", evenly: bool = False) -> SampleBatch:
    """Load some images of a step, at the network's input size.

    Args:
        plan: What `csslib.plan` returns.
        step: The index of the step.
        count: The maximum number of images.
        split: "train" or "val".
        evenly: Whether to spread them over the split, instead of taking the first, which tend to be similar.

    Returns:
        The count×3×size×size images, with the step's labels and the labels of all classes.
    """
    if step >= len(plan.lessons):
        raise UserError(f"There is no step {step}. Pass a `task` with later steps, such as 15-1.")
    step_split = plan.lessons[step]
    config = plan.config.replace(batch_size=count)
    data: StepDataset = getattr(step_split, split)
    stride = max(1, len(data) // count) if evenly else 1
    data = replace(data, samples=data.samples[::stride][:count])
    images, labels, _ = next(one_pass(data, config, CPU))
    all_labels = next(one_pass(replace(data, outputs=plan.lessons[-1].val.outputs), config, CPU)).labels
    num_old_classes = 1 + len(step_split.seen) - len(step_split.classes)
    classes = plan.class_map(len(plan.lessons) - 1)
    return SampleBatch(images, labels, all_labels, num_old_classes, classes, get_attribution(plan.dataset))


def network(run: Run, step: int | None = None) -> Network:
    """Return the network of `step` of `run`, or of its last: on the CPU, in evaluation mode, without gradients."""
    return load_network(run.get_model_file(step))[0].requires_grad_(False)


@dataclass
class _Cell:
    """An executed cell that assigns parameters."""

    assignments: dict[str, ast.expr]
    comments: set[str]
    only_assigns: bool
    is_active: bool = True  # until the parameters cell is run again

    def get_value(self, name: str, namespace: Mapping[str, Any]) -> object:
        """Prefer the cell's literal, since a later cell may have reused `name`."""
        with suppress(ValueError):
            return ast.literal_eval(self.assignments[name])
        return namespace.get(name)


def _find_parameter_cells(history: Iterable[str], allowed: Collection[str]) -> list[_Cell]:
    """Return each version of the parameters cell, and each cell that only overrides parameters, in order.

    A kernel has the cells' text, but not their tags. The first cell to assign a parameter is the parameters cell.
    """
    cells: list[_Cell] = []
    main_cell = None
    for source in history:
        cell = _parse_cell(source, allowed)
        similar = [name for name in cell.assignments if difflib.get_close_matches(name, allowed, 1, 0.8)]
        if main_cell:
            is_main_cell = _is_new_version(cell, main_cell)
        else:
            is_main_cell = bool(similar and (cell.only_assigns or set(similar) & set(allowed)))
        if source.startswith(PAPERMILL_HEADER):
            cells.append(cell)
        elif is_main_cell:
            for earlier_cell in cells:
                earlier_cell.is_active = False
            main_cell = cell
            cells.append(cell)
        elif cell.only_assigns and similar and len(similar) == len(cell.assignments):
            cells.append(cell)
    return cells


def _is_new_version(cell: _Cell, main_cell: _Cell) -> bool:
    """Return whether `cell` shares a comment, or half its names, with `main_cell`."""
    shared_count = len(cell.assignments.keys() & main_cell.assignments.keys())
    if cell.comments & main_cell.comments and (shared_count or cell.only_assigns):
        return True
    shares_half = 2 * shared_count >= max(1, len(main_cell.assignments), len(cell.assignments))
    return shares_half and cell.only_assigns >= main_cell.only_assigns


def _parse_cell(source: str, allowed: Collection[str]) -> _Cell:
    """A name that the cell also reads, or that starts with an underscore, is a helper and not a parameter."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return _Cell({}, set(), False)
    loaded = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assignments = {}
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for name in (each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)):
                is_helper = name.id not in allowed and (name.id in loaded or name.id.startswith("_"))
                if isinstance(name.ctx, ast.Store) and not is_helper:
                    assignments[name.id] = node.value if name in targets else name  # `a, b = ...` has no literal
    only_assigns = all(isinstance(node, ast.Assign | ast.AnnAssign | ast.Import | ast.ImportFrom) for node in tree.body)
    return _Cell(assignments, set(re.findall(r"(?:^|\s)# (.*\S)", source)), only_assigns)
