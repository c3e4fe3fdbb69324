"""Reading a directory for a trained run: with the options that the run recorded, and with its background."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from csslib.config import Config
from csslib.data.dataset import Dataset, normalize_name
from csslib.data.scenario import filter_by_classes
from csslib.data.sources import BUILT_IN
from csslib.errors import UserError
from csslib.model.network import ClassMap
from csslib.readers.label_mapping import UNLABELED_NAMES
from csslib.runs.migration import restore_split
from csslib.runs.planning import open_configured_dataset, resolve_data_path
from csslib.runs.run import Run

# What class files call the pixels that are none of their classes.
BACKGROUND_WORDS = {"background", "bg", "other", "others", "rest", "none", "nothing", "unknown", *UNLABELED_NAMES}


def open_data_for_run(run: Run, config: Config, **options: Any) -> tuple[Config, Dataset]:
    """Read `config.data` with the options that `run` recorded.

    A directory that the run was trained on is read as it was then, even if it has been moved. Any other gets the
    run's `ignore`, unless it has its own use for that id.

    Args:
        run: The trained run.
        config: The user's settings, which take precedence.
        options: For `open_configured_dataset`.

    Returns:
        `config` with the options that were taken from the run, and the dataset.
    """
    config = config.replace(data=resolve_data_path(config.data))
    if config.data in BUILT_IN:
        return config, open_configured_dataset(config, **options)
    sources = run.folders[::-1]
    config = _fill_defaults(config, {name: run.settings.get(name) for name in Config.names("photo")})
    if same_path := [source for source in sources if source["path"] == config.data]:
        config = _fill_defaults(config, same_path[0]["options"])
        return config, open_configured_dataset(config, **options)
    dataset = open_error = None
    try:
        dataset = open_configured_dataset(config, **options)
    except UserError as error:
        open_error = error
    for source in sources:
        recorded = _fill_defaults(config, source["options"])
        paths = [Path(source["options"][name] or "").expanduser() for name in ("images", "masks")]
        if recorded != config and not any(path.is_absolute() for path in paths):
            with suppress(UserError):
                candidate = open_configured_dataset(recorded, **options)
                if restore_split(candidate, run.record["data"]["fingerprints"]):
                    return recorded, candidate
        ignore = source["options"]["ignore"]
        if config.ignore is None and ignore is not None and (dataset is None or _has_same_ignore(source, dataset)):
            with suppress(UserError):
                inherited = _fill_defaults(config, {"ignore": ignore})
                return inherited, open_configured_dataset(inherited, **options)
    if dataset is None:
        raise UserError(str(open_error)) from open_error
    return config, dataset


def infer_background(
    class_map: ClassMap, config: Config, dataset: Dataset, include_known: bool = False, **options: Any
) -> tuple[Config, Dataset]:
    """Give a dataset that has no background the class named as the model's is, or by one of `BACKGROUND_WORDS`.

    Args:
        class_map: The model's classes.
        config: The settings that `dataset` was read with.
        dataset: The data.
        include_known: Whether a background word counts even if the model has a class of that name.
        options: For `open_configured_dataset`.

    Returns:
        `config` and `dataset`, read again if a background was found.
    """
    if dataset.background is not None or config.background is not None or config.data in BUILT_IN:
        return config, dataset
    background_key = normalize_name(class_map.names[0])
    class_ids = [class_id for class_id, name in dataset.classes.items() if normalize_name(name) == background_key]
    candidates = dataset.foreground if include_known else find_new_class_ids(class_map, dataset)
    class_ids = class_ids or _select_background_words(dataset, candidates)
    if len(class_ids) != 1:
        return config, dataset
    config = _fill_defaults(config, {"background": class_ids[0]})
    return config, open_configured_dataset(config, **options)


def validate_background(class_map: ClassMap, dataset: Dataset) -> None:
    """Raise a `UserError` if a class of `dataset` may only mean "none of the others" to a model with `class_map`."""
    shown = [class_id for class_id in dataset.foreground if filter_by_classes(dataset.train, [class_id])]
    new_ids = [class_id for class_id in find_new_class_ids(class_map, dataset) if class_id in shown]
    if dataset.background is None:
        ambiguous = _select_background_words(dataset, shown)
        first = min(dataset.classes)
        if ambiguous or (class_map.has_background and first in new_ids and len(dataset.classes) > 1):
            raise UserError(
                f"It is unclear which of {', '.join(dataset.classes.values())} is the background. Name it, as in "
                f"background={dataset.classes[(ambiguous or [first])[0]]!r}; or give background='none' to learn them "
                "all as classes."
            )
    elif ambiguous := _select_background_words(dataset, new_ids):
        raise UserError(
            f"It is unclear whether {dataset.classes[ambiguous[0]]!r} is a class to learn. Give ignore={ambiguous[0]} "
            f"if it marks unlabeled pixels; or give background={dataset.classes[dataset.background]!r} to confirm "
            "that all the others are classes."
        )


def find_new_class_ids(class_map: ClassMap, dataset: Dataset) -> list[int]:
    """Return the ids of the foreground classes of `dataset` whose names are not in `class_map`."""
    known = set(map(normalize_name, class_map.names))
    return [class_id for class_id in dataset.foreground if normalize_name(dataset.classes[class_id]) not in known]


def _select_background_words(dataset: Dataset, class_ids: Iterable[int]) -> list[int]:
    return [
        class_id for class_id in class_ids if normalize_name(dataset.classes[class_id]).strip("_ ") in BACKGROUND_WORDS
    ]


def _has_same_ignore(source: dict[str, Any], dataset: Dataset) -> bool:
    """Whether a recorded directory's `ignore` means the same in `dataset`: by its name, or by an equal class file."""
    ignore = source["options"]["ignore"]
    keys = {class_id: normalize_name(name) for class_id, name in dataset.classes.items()}
    recorded = {class_id: normalize_name(name) for class_id, name in source.get("classes", ())}
    is_same_file = bool(recorded) and recorded == {class_id: keys[class_id] for class_id in keys if class_id != ignore}
    return normalize_name(str(ignore)) in keys.values() or keys.get(ignore) in UNLABELED_NAMES or is_same_file


def _fill_defaults(config: Config, options: dict[str, Any]) -> Config:
    """`config` with `options` for the settings that are None."""
    return config.replace(**{name: value for name, value in options.items() if getattr(config, name) is None})
