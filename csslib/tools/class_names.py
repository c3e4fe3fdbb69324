"""Matching a dataset's class names to a run's: through the run's edits, and with a check for misspellings."""

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher

from csslib.data.dataset import Dataset, normalize_name
from csslib.errors import UserError
from csslib.model.network import ClassMap
from csslib.runs.run import Run
from csslib.runtime.progress import log

MIN_SIMILARITY = 0.87  # difflib's ratio: "pedestrian" and "pedestrain" have 0.9, "bus" and "bush" 0.86

type NameMap = dict[str, str | None]  # the key of a class's name: its current name, or None if it was removed


def apply_class_edits(run: Run, dataset: Dataset) -> Dataset:
    """Rename the classes of a dataset that uses names from before an `edit`.

    An edit can give one class another's name, so the names are read as of the point in the run's history at which
    most of them were in use. A tie goes to the latest, but to the earliest for the data that the run started from.

    Args:
        run: A run, with only the steps up to the model in question.
        dataset: With its final split, since the fingerprint depends on the names.

    Returns:
        `dataset` with the current names. The parts of a merged class share a name. A removed class matches no output.
    """
    if not any("edit" in step for step in run.steps):
        return dataset
    name_maps = list(_trace_names(run))
    current_keys = name_maps[0].keys()
    if dataset.fingerprint != run.record["data"]["fingerprints"][0]:
        name_maps.reverse()
    keys = set(map(normalize_name, dataset.classes.values()))
    name_maps.sort(key=lambda name_map: len(keys & name_map.keys()))
    current_names = {key: name for name_map in name_maps for key, name in name_map.items()}  # the best map is last

    classes = dict(dataset.classes)
    for class_id in dataset.foreground:
        name = classes[class_id]
        current_name = current_names.get(normalize_name(name), name)
        if current_name is None:
            classes[class_id] = f"{name} (removed)" if normalize_name(name) in current_keys else name
        elif normalize_name(current_name) != normalize_name(name):
            log.info(f"The data's class {name!r} is read as {current_name!r}, following the run's edits.")
            classes[class_id] = current_name
    return replace(dataset, classes=classes, source_classes=dataset.classes)


def find_unmatched_names(dataset: Dataset, class_map: ClassMap) -> tuple[list[str], list[str]]:
    """Return the foreground names that only `dataset` has, and those that only `class_map` has."""
    data_keys = set(map(normalize_name, dataset.classes.values()))
    model_keys = set(map(normalize_name, class_map.names))
    data_names = [dataset.classes[class_id] for class_id in dataset.foreground]
    data_only = [name for name in data_names if normalize_name(name) not in model_keys]
    return data_only, [name for name in class_map.names[1:] if normalize_name(name) not in data_keys]


def validate_class_names(dataset: Dataset, class_map: ClassMap) -> None:
    """Raise a UserError if an unmatched name in `dataset` nearly equals an unmatched one in `class_map`."""
    data_only, model_only = find_unmatched_names(dataset, class_map)
    pairs = [(data_name, name) for data_name in data_only for name in model_only if _is_near_match(data_name, name)]
    if pairs:
        mismatches = "; ".join(f"the data has {data_name!r}, and the model {name!r}" for data_name, name in pairs[:10])
        raise UserError(
            f"Class names nearly match: {mismatches}. If they are one class, use the model's name in the class file "
            "or in class_names. If they are not, give the data's class a more distinct name."
        )


def _trace_names(run: Run) -> Iterator[NameMap]:
    """Yield the map for the current names, and then that for the names before each edit, latest first."""
    name_map: NameMap = {normalize_name(name): name for name in run.steps[-1]["iou"]}
    yield name_map
    for index in range(len(run.steps) - 1, 0, -1):
        if edit := run.steps[index].get("edit"):
            successors = {normalize_name(old): normalize_name(new) for old, new in edit["rename"].items()}
            successors |= {
                normalize_name(part): normalize_name(new) for new, parts in edit["merge"].items() for part in parts
            }
            successors |= dict.fromkeys(map(normalize_name, edit["remove"]), "")
            earlier_keys = map(normalize_name, run.steps[index - 1]["iou"])
            name_map = {key: name_map.get(successors.get(key, key)) for key in earlier_keys}
            yield name_map


def _is_near_match(first_name: str, second_name: str) -> bool:
    """Whether the names differ only in separators, a plural or a typing error. Different numbers are distinct."""
    if re.findall(r"\d+", first_name) != re.findall(r"\d+", second_name):
        return False
    shorter, longer = sorted(
        (re.sub(r"[\s_./-]+", "", normalize_name(name)) for name in (first_name, second_name)), key=len
    )
    if longer in (shorter, f"{shorter}s", f"{shorter}es", f"{shorter[:-1]}ies"):
        return True
    matcher = SequenceMatcher(None, shorter, longer)
    return matcher.quick_ratio() >= MIN_SIMILARITY and matcher.ratio() >= MIN_SIMILARITY
