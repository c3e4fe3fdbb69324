"""`extend`: train a finished run on what a directory labels, with none of its old data."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from csslib.config import Config, validate
from csslib.data.dataset import Dataset
from csslib.data.loader import count_epoch_iterations
from csslib.data.scenario import StepSplit, filter_by_classes
from csslib.data.tiles import split_into_tiles
from csslib.errors import UserError
from csslib.inference.evaluation import score_model
from csslib.methods import Method
from csslib.methods.imprint import Imprint
from csslib.methods.plugins import STATISTICS
from csslib.methods.registry import find_method
from csslib.model.network import Architecture, ClassMap
from csslib.presets import architecture
from csslib.protocol import Job, run_job
from csslib.runs.config_resolution import (
    list_user_settings,
    parse_settings,
    read_resumable_manifest,
    resolve_config,
    restore_config,
)
from csslib.runs.files import MEMORY, get_step_directory, read_tensors
from csslib.runs.planning import resolve_split
from csslib.runs.records import build_manifest, log_notes
from csslib.runs.run import Run, read_run
from csslib.runs.sample_hashes import drop_unscorable_samples, hash_images, read_training_hashes
from csslib.runs.writer import add_results, find_existing_run, load_finished_run, lock_run
from csslib.runtime.hardware import CPU
from csslib.runtime.progress import log
from csslib.tools.class_matching import find_new_class_ids, infer_background, open_data_for_run, validate_background
from csslib.tools.class_names import apply_class_edits
from csslib.tools.evaluate import select_evaluation_samples, validate_setting_names
from csslib.tools.model_comparison import Comparison
from csslib.tools.step_planning import (
    add_class_tiles,
    build_step_split,
    has_few_images,
    limit_holdout,
    resolve_class_tile,
)


def extend(
    run: str | Path | Run,
    data: str | Path,
    out: str | Path,
    step: int | None = None,
    old_data: str | Path | None = None,
    tile: int | bool | str | None = "auto",
    **settings: Any,
) -> Run:
    """Add new classes to a run, or correct those that it knows. The run itself is never changed.

    Args:
        run: A run, or its directory.
        data: A directory in which those classes are labeled. One image, or a few strokes, is enough.
        out: The new run's directory, which also gets the earlier steps.
        step: The step to continue from; the last by default.
        old_data: Labeled images of the old classes, used only to measure forgetting.
        tile: The new classes' tile size in pixels, or False for the model's own. "auto" gives them a smaller one
            if they are too narrow for the model's. The old classes keep theirs.
        settings: The directory settings, the method with its own, and those of later steps' optimization.

    Returns:
        The new run. Its `extension_report()` says what changed.

    Example:
        >>> print(csslib.extend("runs/mine", "divers", "runs/more").extension_report())
    """
    parent = read_run(run)
    out = Path(out).expanduser()
    if out.resolve().is_relative_to(parent.path.resolve()):
        raise UserError(f"`out` must lie outside {parent.path}, which extend never changes.")
    index = parent.resolve_step_index(step) + 1
    parent = replace(parent, steps=parent.steps[:index]).verify()
    settings = {name: value for name, value in settings.items() if value is not None}
    paths = {"data": data, "out": out}
    inherited = {
        name: parent.settings[name] for name in Config.names("network", "inherited") if name in parent.settings
    }
    stored_manifest = read_resumable_manifest(settings | paths)
    restored = restore_config(settings | paths, stored_manifest, inherited)
    machine: dict[str, Any] = {name: settings.get(name) for name in ("device", "precision")}
    before = parent.model(index - 1, **machine)
    state = read_tensors(get_step_directory(parent.path, index - 1) / MEMORY)[0]

    data_names = {*Config.names("folder", "place"), "holdout"}
    data_config = restored[0] if restored else validate({k: settings[k] for k in settings.keys() & data_names} | paths)
    data_config, dataset = _read_dataset(parent, before.outputs, data_config)
    renamed = apply_class_edits(parent, dataset)
    split, class_map = build_step_split(renamed, parent, before.outputs)
    network = before.network.architecture
    is_auto_tile = tile in ("auto", None)
    if restored and stored_manifest and is_auto_tile:
        tile = stored_manifest["identity"].get("class_tile", False)
    class_tile, tile_reason = resolve_class_tile(tile, split, network)
    if restored:
        config, method = restored
    else:
        has_statistics = state.keys() >= set(STATISTICS)
        default_method = _choose_method(parent, network, has_statistics, settings, split, class_tile)
        config, method = _resolve_settings(parent, network, settings, inherited | paths, default_method)
        config = _apply_length(config, settings, len(split_into_tiles(split.train, before.tile)), len(split.classes))
    user_settings = list_user_settings(config, settings)
    config = config.replace(**{name: getattr(data_config, name) for name in ("data", *Config.names("folder"))})
    if not (split.classes or method.closed_form):
        raise UserError(
            f"The training images label no new class, which {config.method} needs. The model already knows: "
            f"{', '.join(before.outputs.names)}. `imprint` improves those, and takes no settings of training."
        )
    if class_tile and not method.closed_form:
        limitation = f"{config.method} trains only at the model's own scale; `imprint` can add classes at another"
        if not is_auto_tile:
            raise UserError(f"tile={class_tile} differs from the model's. {limitation}.")
        log.warning(f"Warning: the new classes may be missed, since {tile_reason}. {limitation}.")
        class_tile = None
    method.validate_state(state)
    image_counts = [len(filter_by_classes(split.train.samples, [class_id])) for class_id in split.classes]
    class_map = add_class_tiles(
        method.calibrate_classes(class_map, network, image_counts), len(split.classes), class_tile
    )

    training_hashes = read_training_hashes(parent)[0] | hash_images(dataset.train)
    old_images = None
    if old_data:
        old_images = select_evaluation_samples(parent, validate({"data": old_data}), before.outputs, training_hashes)
    comparison = Comparison(before, state, split.train, old_images, config, not method.closed_form)
    steps = {index: (split, class_map)} if split.train else {}  # images that it was trained on change nothing
    manifest = build_manifest(
        config,
        method,
        dataset,
        unlearned_ids=find_new_class_ids(class_map, renamed),
        user_settings=user_settings,
        num_steps=index + len(steps),
        parent=parent,
    )
    if class_tile:
        manifest["identity"]["class_tile"] = class_tile
        manifest["data"]["notes"].append(
            f"The new classes are predicted in tiles of about {class_tile} pixels ({tile_reason}), which takes longer. "
            "tile=false predicts them at the model's own scale."
        )
    if not steps:
        manifest["data"]["copied_steps"] = index
        if old_images and (old_miou := score_model(before, old_images[0], config)["all"]) is not None:
            log.info(f"On the old data, the model scores {old_miou:.1f} mIoU, before and after.")

    existing = find_existing_run(out, manifest["identity"], config.overwrite)
    if not existing or len(existing.steps) < index + len(steps):
        log_notes(manifest["data"])
        return run_job(Job(out, config, method, manifest, steps, comparison.score_step, parent, training_hashes))
    load_finished_run(existing, manifest)
    if old_images and steps:  # finished, and run again to measure forgetting
        with lock_run(out, manifest, CPU) as existing:
            val, left_out = drop_unscorable_samples(split.val, training_hashes)
            scores = comparison.score_step(existing.model(**machine), val)
            add_results(existing, [existing.steps.pop() | {"val_images": len(val), "left_out": left_out} | scores], CPU)
    return existing


def _read_dataset(parent: Run, class_map: ClassMap, user_config: Config) -> tuple[Config, Dataset]:
    """The settings that the directory was read with, and its images with their final split."""
    config, dataset = open_data_for_run(parent, user_config, allow_no_class=True)
    config, dataset = infer_background(class_map, config, dataset, include_known=True, allow_no_class=True)
    if user_config.background is None:
        validate_background(class_map, dataset)
    return config.replace(**dataset.photo_options), limit_holdout(resolve_split(dataset, config, parent))


def _choose_method(
    parent: Run,
    network: Architecture,
    has_statistics: bool,
    settings: dict[str, Any],
    split: StepSplit,
    class_tile: int | None,
) -> str:
    """The default method. Gradient descent needs many whole images of new classes, or a setting that asks for it."""
    if network.head == "ridge":
        return "ridge"
    if network.rule != Method.rule:
        return parent.settings["method"]
    is_correction = not split.classes or len(split.classes) != len(set(split.train.outputs.values()))
    asks_for_training = settings.keys() - {*Config.names("folder", "machine", "place"), "seed", "batch_size"}
    if not asks_for_training and (is_correction or (has_statistics and (class_tile or has_few_images(split.train)))):
        return Imprint.name
    return "sgd_kdd_plus" if has_statistics else "sgd_kdd"


def _resolve_settings(
    parent: Run, network: Architecture, settings: dict[str, Any], defaults: dict[str, Any], default_method: str
) -> tuple[Config, type[Method]]:
    """The complete config and the method, from the user's `settings` and the `defaults` that the parent supplies."""
    name, method = find_method(settings.get("method", default_method))
    method_settings = method.get_settings_model().model_fields.keys() - Config.model_fields.keys()
    allowed = [*Config.names("folder", "extend"), *sorted(method_settings)]
    if method.closed_form:
        allowed = [
            setting for setting in allowed if setting not in method.get_settings_model().names("gradient", "later")
        ]
    validate_setting_names(settings, allowed, f"extend with {name}")
    defaults = {setting: value for setting, value in defaults.items() if setting in method.get_used_settings()}
    user_config, _ = parse_settings(
        defaults | {"method": default_method, "recipe": "stable", "scoring": "whole"} | settings
    )
    expected = architecture(user_config, method)
    if expected.head != network.head or method.trains_jointly:
        raise UserError(f"{name} cannot extend a {network.head} model. Leave `method` out to use {default_method}.")
    if expected.rule != network.rule:
        raise UserError(f"This model has {network.rule} outputs, which {name} cannot train. Leave `method` out.")
    config = resolve_config(user_config, method, "folder", range(len(parent.steps), len(parent.steps) + 1))
    if method.defaults(config, "folder").get("rc") and not config.rc and parent.settings["method"] != name:
        raise UserError(
            f"{name} needs the RC module, which this model was trained without. "
            f"Leave `method` out to use {default_method}, or start from a run with rc=True."
        )
    return config, method


def _apply_length(config: Config, settings: dict[str, Any], sample_count: int, num_new_classes: int) -> Config:
    """If `settings` give `epochs` or `later_iterations`, lift the inherited limits that would end the step sooner."""
    if not settings.keys() & {"epochs", "later_iterations"}:
        return config
    limit = config.later_iterations if "later_iterations" in settings else None
    epochs = config.epochs
    if limit and "epochs" not in settings:
        epochs = max(epochs, math.ceil(limit * num_new_classes / count_epoch_iterations(sample_count, config)))
    return config.replace(iterations=None, later_iterations=limit, epochs=epochs)
