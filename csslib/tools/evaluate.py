"""`evaluate`: any run on any labeled directory, with classes matched by name."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from csslib.config import Config, describe_unknown_settings, validate
from csslib.data.scenario import StepDataset, filter_by_classes
from csslib.errors import UserError
from csslib.inference.evaluation import compute_confusion_matrix, match_class_names, summarize_confusion_matrix
from csslib.methods.registry import get_all_settings
from csslib.model.network import ClassMap
from csslib.runs.migration import restore_split
from csslib.runs.reports import UNKNOWN_TRAINING_IMAGES_NOTE
from csslib.runs.run import Run, read_run
from csslib.runs.sample_hashes import drop_unscorable_samples, hash_images, read_training_hashes
from csslib.runtime.progress import log
from csslib.tools.class_matching import infer_background, open_data_for_run
from csslib.tools.class_names import apply_class_edits, find_unmatched_names, validate_class_names
from csslib.tools.mistakes import ErrorAnalysis


def evaluate(run: str | Path | Run, data: str | Path, step: int | None = None, **settings: Any) -> dict[str, Any]:
    """Score a run on labeled images. Class names from before an `edit` follow that edit.

    Args:
        run: A run, or its directory.
        data: A labeled directory, or a built-in dataset's name.
        step: The index of the step whose model is scored; the last by default.
        settings: The directory settings, `scoring`, `device` and `precision`.

    Returns:
        One step in the form of results.json. `left_out` counts the training images, their near-duplicates and the
        uncorrected predictions that were not scored. `unmatched` has the class names that only the "data" or only the
        "model" has. `worst`, `confusions` and `reliability` show what to label next.

    Example:
        >>> csslib.evaluate("runs/a", "test_images")["iou"]
    """
    start_time = time.monotonic()
    run = read_run(run)
    validate_setting_names(settings, [*Config.names("folder"), "scoring", "device", "precision"], "evaluate")
    config = validate({**settings, "data": data})
    index = run.resolve_step_index(step)
    model = run.model(index, device=settings.get("device"), precision=settings.get("precision"))
    images, counts = select_evaluation_samples(run, config, model.outputs, step=index)
    data_only, model_only = find_unmatched_names(images.dataset, model.outputs)
    if data_only:
        log.warning(f"Only the data has these classes, so they count as background: {', '.join(data_only)}.")
        # The protocol's rule: a step is scored on the images that show a class learned so far.
        images = replace(images, samples=filter_by_classes(images.samples, list(images.outputs)) or images.samples)
    if model_only:
        log.warning(f"Only the model has these classes, so they are not scored: {', '.join(model_only)}.")
    config = config.replace(
        scoring=settings.get("scoring") or run.settings["scoring"], batch_size=run.settings["batch_size"]
    )
    analysis = ErrorAnalysis(model, images)
    matrix = compute_confusion_matrix(model, images, config, on_block=analysis.add_block)
    return {
        **{name: run.steps[index][name] for name in ("step", "classes", "train_images")},
        "val_images": len(images),
        **counts,
        **summarize_confusion_matrix(matrix, model, images),
        "unmatched": {"data": data_only, "model": model_only},
        **analysis.build_report(matrix),
        "seconds": round(time.monotonic() - start_time, 2),
    }


def select_evaluation_samples(
    run: Run, config: Config, class_map: ClassMap, also_trained_on: Collection[str] = (), step: int | None = None
) -> tuple[StepDataset, dict[str, Any]]:
    """Select the validation split of `config.data`, or all of a directory that has none, less unscorable samples.

    Args:
        run: The run to be scored.
        config: Gives `data` and the directory settings.
        class_map: The classes of the model to be scored.
        also_trained_on: Hashes of further training images.
        step: The index of that model's step; the last by default.

    Returns:
        The images; and for the result, `left_out`, and `may_include_training_photos` if a step recorded no hashes.
    """
    config, dataset = open_data_for_run(run, config, allow_no_class=True)
    training_hashes, is_complete = read_training_hashes(run)
    training_hashes.update(also_trained_on)
    if own_dataset := restore_split(dataset, run.record["data"]["fingerprints"]):
        dataset = own_dataset
        training_hashes |= hash_images(dataset.train)
    elif class_map.has_background:
        config, dataset = infer_background(class_map, config, dataset, allow_no_class=True)
    dataset = apply_class_edits(run if step is None else replace(run, steps=run.steps[: step + 1]), dataset)
    if not own_dataset:
        validate_class_names(dataset, class_map)
    if not (outputs := match_class_names(dataset, class_map)):
        raise UserError(
            f"The data's classes ({', '.join(dataset.classes.values())}) share no name with the model's "
            f"({', '.join(class_map.names)}). Name them alike with `class_names`."
        )
    samples = [*dataset.train, *dataset.val] if dataset.held_out and not own_dataset else dataset.val
    images, left_out = drop_unscorable_samples(StepDataset(dataset, samples, outputs), training_hashes)
    if not images:
        raise UserError(
            f"No image in {config.data} can be scored: the run trained on every image or on a near-duplicate, "
            "or the masks are uncorrected predictions. Give other images."
        )
    if is_complete:
        return images, {"left_out": left_out}
    log.warning(UNKNOWN_TRAINING_IMAGES_NOTE)
    return images, {"left_out": left_out, "may_include_training_photos": True}


def validate_setting_names(settings: Mapping[str, Any], allowed: list[str], function_name: str) -> None:
    """Raise a UserError that names `function_name` if `settings` give a value for a name outside `allowed`."""
    if errors := describe_unknown_settings(settings, [*get_all_settings(), *allowed]):
        raise UserError("\n".join(errors))
    if extra := [name for name, value in settings.items() if name not in allowed and value is not None]:
        raise UserError(f"{function_name} does not take {extra[0]!r}. It takes: {', '.join(allowed)}.")
