"""From settings to a plan: the resolved config, the dataset and each step's split. Nothing is written."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from csslib.config import MAX_ITERATIONS, Config, validate
from csslib.data.dataset import Dataset
from csslib.data.scenario import StepSplit, build_scenario, split_classes
from csslib.data.sources import BUILT_IN, open_dataset
from csslib.data.tile_size import TileChoice, choose_tile_size, measure_samples
from csslib.data.tiles import split_into_tiles
from csslib.errors import UserError
from csslib.methods import Method
from csslib.methods.step import count_iterations
from csslib.model.network import ClassMap
from csslib.presets import apply_presets, architecture
from csslib.readers.splitting import apply_holdout
from csslib.readers.torch_datasets import TORCH_DATA, open_torch_datasets
from csslib.runs.config_resolution import (
    add_settings_signature,
    list_user_settings,
    parse_settings,
    read_resumable_manifest,
    resolve_config,
    restore_config,
)
from csslib.runs.files import CONFIG
from csslib.runs.identity import hash_pretrained_file
from csslib.runs.migration import restore_split
from csslib.runs.run import Run, read_run

PAPER_TRAIN_SIZES = {"voc": 10_582, "ade": 20_210}  # the paper's datasets
ITERATION_LIMITS = {"epochs", "iterations", "later_iterations"}


@dataclass(frozen=True)
class Plan:
    """What `train` would do with some settings."""

    config: Config  # with the settings of the method and its plugins
    dataset: Dataset
    method: type[Method]
    lessons: list[StepSplit]  # one for each step
    given: tuple[str, ...] = ()  # the names of the settings that the user chose
    tile_choice: TileChoice | None = None  # why `tile=auto` chose as it did

    @property
    def tile_size(self) -> int | None:
        """The resolved `tile` setting in pixels, or None for whole images."""
        return int(self.config.tile) or None

    @property
    def updates(self) -> list[int]:
        """The iteration count of each step's main phase."""
        return [
            count_iterations(self.config, index, len(split_into_tiles(step.train, self.tile_size)), len(step.classes))
            for index, step in enumerate(self.lessons)
        ]

    def changed(self, **settings: Any) -> "Plan":
        """Return a copy with other values for `settings`, which must not affect the data."""
        return replace(self, config=self.config.replace(**settings))

    def class_map(self, step: int) -> ClassMap:
        """Return the classes of the network's outputs after `step`."""
        dataset = self.dataset
        unused_id = dataset.ignore if dataset.ignore is not None else max(dataset.classes) + 1
        ids = (unused_id if dataset.background is None else dataset.background, *self.lessons[step].seen)
        return ClassMap(
            ids,
            tuple(dataset.classes.get(class_id, "(not yet known)") for class_id in ids),
            first=1 + len(split_classes(self.lessons[-1].seen, self.config.task)[0]),
            has_background=dataset.background is not None,
            closed=dataset.background is None and step == len(self.lessons) - 1,
        )

    def base_signature(self) -> dict[str, Any]:
        """Return what a run must have in common with its `base`."""
        return {
            "data": self.dataset.fingerprint,
            "first_classes": self.lessons[0].classes,
            "head": architecture(self.config, self.method).head,
            **self.config.model_dump(include={"setting", "holdout", "scoring"}),
            **self.config.values("network"),
        }

    def build_first_step_identity(self) -> dict[str, Any]:
        """Return everything that decides a shared step 0."""
        return self.base_signature() | self.config.values("step 0") | hash_pretrained_file(self.config)


@add_settings_signature
def plan(**settings: Any) -> Plan:
    """Validate the settings of `train`, read the data and split it into steps, without training.

    Example:
        >>> [len(step.train) for step in csslib.plan(data="shapes", task="5-1").lessons]
    """
    data = settings.get("data")
    is_torch_data = not isinstance(data, str | PathLike | None)
    if is_torch_data:
        settings["data"] = TORCH_DATA
    restored = restore_config(settings, read_resumable_manifest(settings))
    base_manifest = _read_manifest(validate({"base": settings.get("base")}).base)
    user_config, method = restored or parse_settings(settings, base_manifest.get("settings"))

    dataset = open_torch_datasets(data, user_config) if is_torch_data else open_configured_dataset(user_config)
    dataset = resolve_split(dataset, user_config)
    config = user_config if restored else resolve_config(user_config, method, dataset.kind)
    tile_choice = None
    if config.tile == "auto":
        if dataset.kind not in BUILT_IN and config.scoring == "whole":  # only a user's own data is tiled
            masks = measure_samples(dataset.train, dataset.foreground)
            tile_choice = choose_tile_size(masks, dataset.foreground, config.size)
        config = config.replace(tile=tile_choice and tile_choice.size or False)
    config = config.replace(data=resolve_data_path(config.data), **dataset.photo_options)

    steps = build_scenario(
        dataset, None if method.trains_jointly else config.task, config.setting, config.order, config.max_photos
    )
    result = Plan(config, dataset, method, steps, list_user_settings(user_config, settings), tile_choice)
    result.class_map(0)  # rejects a task with too many classes, for `joint` too
    if not restored and method.head is None:
        _validate_iteration_limits(result, user_config)
    return result


def resolve_data_path(data: str) -> str:
    """Return `data` as an absolute path, unless it names a built-in dataset or stands for torch Datasets."""
    return data if data in (*BUILT_IN, TORCH_DATA) else str(Path(data).expanduser().resolve())


def open_configured_dataset(config: Config, allow_no_class: bool = False) -> Dataset:
    """Open `config.data` with its directory settings. `allow_no_class` admits masks that hold only background."""
    options = config.model_dump(include=set(Config.names("folder")))
    return open_dataset(config.data, allow_no_class=allow_no_class, **options)


def resolve_split(dataset: Dataset, config: Config, parent: Run | None = None) -> Dataset:
    """Apply `config.holdout` to `dataset`, or restore the split that `config.out`, `config.base` or `parent` has."""
    manifests = map(_read_manifest, (None if config.overwrite else config.out, config.base))
    fingerprints = [manifest["identity"]["data"] for manifest in manifests if manifest]
    return (
        restore_split(dataset, fingerprints, config.holdout)
        or restore_split(dataset, parent.record["data"]["fingerprints"] if parent else ())
        or apply_holdout(dataset, config.holdout)
    )


def validate_training_data(plan: Plan) -> None:
    """Raise a UserError if a step of `plan` has no training image, or all masks hold one class."""
    for index, step in enumerate(plan.lessons):
        if not step.train:
            names = ", ".join(plan.dataset.classes[class_id] for class_id in step.classes[:5])
            advice = "Try setting=overlapped" if plan.config.setting == "disjoint" else "Label some, or change the task"
            raise UserError(f"Step {index} ({names}) has no training images. {advice}.")
    labeled_ids = {class_id for sample in plan.dataset.train for class_id in sample.pixels}
    if len(labeled_ids) == 1:
        name = plan.dataset.classes[labeled_ids.pop()]
        raise UserError(f"The training masks label only {name}. A new model also needs some of the background.")


def list_protocol_deviations(config: Config, dataset: Dataset) -> list[str]:
    """Return each way in which `config` departs from the paper's protocol; none unless `dataset` is the paper's."""
    if dataset.kind not in PAPER_TRAIN_SIZES:
        return []
    deviations = []
    if len(dataset.train) != (paper_size := PAPER_TRAIN_SIZES[dataset.kind]):
        deviations.append(f"data: {len(dataset.train):,} training images, where the paper has {paper_size:,}")
    paper_config = apply_presets(validate({"preset": "paper"}), dataset.kind, Method)
    for name in Config.names("paper"):
        actual, expected = getattr(config, name), getattr(paper_config, name)
        if actual != expected:
            deviations.append(f"{name}: {actual}" + ("" if expected is None else f", where the paper has {expected}"))
    deviations.append(
        "normalization: ordinary BatchNorm and ReLU, where the paper has in-place BatchNorm and its weights"
    )
    return deviations


def _validate_iteration_limits(plan: Plan, user_config: Config) -> None:
    """A step ends at the first of three limits. Reject one that the user changed if a default always comes first."""
    given = ITERATION_LIMITS & user_config.model_fields_set
    if not given or plan.updates != plan.changed(**dict.fromkeys(given, MAX_ITERATIONS)).updates:
        return
    defaults = apply_presets(user_config.unset(*given), plan.dataset.kind, plan.method)
    if changed := [name for name in sorted(given) if getattr(defaults, name) != getattr(user_config, name)]:
        limits = {name: getattr(plan.config, name) for name in sorted(ITERATION_LIMITS - given)}
        others = " and ".join(f"{name}={value}" for name, value in limits.items() if value)
        raise UserError(f"{changed[0]} would not be reached, as every step ends sooner by {others}. Raise those too.")


def _read_manifest(run_directory: str | None) -> dict[str, Any]:
    if run_directory and (Path(run_directory).expanduser() / CONFIG).is_file():
        return read_run(run_directory).record
    return {}
