"""The step that a labeled directory makes for a trained run: new classes, corrections of known ones, or nothing."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count
from typing import cast

from csslib.config import validate
from csslib.data.dataset import Dataset, normalize_name
from csslib.data.scenario import StepDataset, StepSplit, filter_by_classes
from csslib.data.tile_size import choose_tile_size, measure_samples
from csslib.errors import UserError
from csslib.inference.evaluation import match_class_names
from csslib.methods.closed_form import MAX_STROKE_COVERAGE
from csslib.model.network import Architecture, ClassMap
from csslib.readers.diagnostics import describe_holdout
from csslib.readers.samples import FileSample
from csslib.readers.splitting import count_labeled_images, ensure_min_training_images
from csslib.runs.files import get_step_directory
from csslib.runs.run import Run
from csslib.runs.sample_hashes import drop_learned_samples, read_labeled_hashes
from csslib.tools.class_matching import find_new_class_ids

FEW_IMAGES = 10  # a class gains so much from each of its first images that none of them is held out
RESERVED_IDS = (255, 65535)  # most tools read these as "ignore"


def has_few_images(data: StepDataset) -> bool:
    """Whether `data` is a directory of at most `FEW_IMAGES` images, or of strokes that cover no more."""
    files = [sample for sample in data.samples if isinstance(sample, FileSample)]
    return bool(files) and count_labeled_images(files) <= FEW_IMAGES + 0.5


def limit_holdout(dataset: Dataset) -> Dataset:
    """Return `dataset` with images held out only once `FEW_IMAGES` are trained on."""
    if not (dataset.held_out and dataset.val):
        return dataset
    train, val = cast(tuple[Sequence[FileSample], Sequence[FileSample]], (dataset.train, dataset.val))
    old_note = describe_holdout(train, val)
    train, val = ensure_min_training_images(train, val, FEW_IMAGES)
    notes = [describe_holdout(train, val) if note == old_note else note for note in dataset.notes]
    return replace(dataset, train=train, val=val, notes=notes)


def build_step_split(dataset: Dataset, run: Run, old_classes: ClassMap) -> tuple[StepSplit, ClassMap]:
    """Plan the step that trains `run`, whose model has `old_classes`, on `dataset`.

    Returns:
        The step's data, and the classes after it. Images that the run has trained on with the same labels are left
        out. The labeled outputs are those that some mask shows, or all that the dataset names if no mask shows any.
    """
    class_map = add_new_classes(old_classes, dataset)
    named = match_class_names(dataset, class_map)
    is_strokes = count_labeled_images(dataset.train) < MAX_STROKE_COVERAGE * len(dataset.train)
    if not named and not (is_strokes and old_classes.has_background and dataset.background is not None):
        absent = "".join(f" No training mask shows {dataset.classes[i]}." for i in dataset.foreground[:10])
        raise UserError(f"The training images label no class.{absent} The model knows: {', '.join(old_classes.names)}.")
    added = {output: class_id for class_id, output in named.items() if output >= len(old_classes.ids)}
    shown = {class_id: output for class_id, output in named.items() if filter_by_classes(dataset.train, [class_id])}
    learned = () if added else _find_learned_images(run)
    train = drop_learned_samples(StepDataset(dataset, dataset.train, shown or named), learned)
    return StepSplit(list(added.values()), list(named), train, StepDataset(dataset, dataset.val, named)), class_map


def add_new_classes(class_map: ClassMap, dataset: Dataset) -> ClassMap:
    """Append the new classes of `dataset` to `class_map`. Each keeps its id if that is free, or takes the next."""
    shown = [
        class_id for class_id in find_new_class_ids(class_map, dataset) if filter_by_classes(dataset.train, [class_id])
    ]
    new_ids = list({normalize_name(dataset.classes[class_id]): class_id for class_id in shown}.values())
    unavailable = {*class_map.ids, *RESERVED_IDS}
    ids = list(class_map.ids)
    for class_id in new_ids:
        if class_id in unavailable:
            candidates = chain(() if class_id in RESERVED_IDS else range(class_id, max(RESERVED_IDS)), count(1))
            class_id = next(other for other in candidates if other not in unavailable and other not in new_ids)
        ids.append(class_id)
        unavailable.add(class_id)
    names = [dataset.classes[class_id] for class_id in new_ids]
    scales = tuple(pair for pair in class_map.temperature_scales if pair[0] in class_map.ids)  # not removed classes'
    return replace(class_map, ids=tuple(ids), names=(*class_map.names, *names), temperature_scales=scales)


def resolve_class_tile(tile: object, split: StepSplit, network: Architecture) -> tuple[int | None, str]:
    """Return the tile size of the new classes in `split`, or None for that of the `network`; and the reason for it.

    `tile` is the argument of `extend`.
    """
    requested = validate({"tile": tile}).tile
    if requested != "auto":
        if requested and not split.classes and requested != network.tile:
            raise UserError(f"tile={requested} is for new classes, and the training images label none. Leave it out.")
        return (None if requested in (False, network.tile) else int(requested)), "as requested"
    choice = choose_tile_size(
        measure_samples(split.train.samples, split.classes), split.classes, network.size, network.tile
    )
    return (choice.size, choice.format_reason(split.train.dataset.classes)) if choice else (None, "")


def add_class_tiles(class_map: ClassMap, num_new_classes: int, tile_size: int | None) -> ClassMap:
    """Return `class_map` with `tile_size` for its last `num_new_classes` classes, unless that is None."""
    new_ids = class_map.ids[len(class_map.ids) - num_new_classes :]
    new_tiles = [(class_id, tile_size) for class_id in new_ids if tile_size]
    return replace(class_map, class_tiles=(*class_map.class_tiles, *new_tiles))


def _find_learned_images(run: Run) -> set[str]:
    """As `read_labeled_hashes`, for the steps since the last class removal, which may undo earlier ones."""
    start = max((index for index, step in enumerate(run.steps) if step.get("edit", {}).get("remove")), default=0)
    undone = tuple(f"{get_step_directory(run.path, index).name}/" for index in range(start))
    checksums = {name: value for name, value in run.checksums.items() if not name.startswith(undone)}
    return read_labeled_hashes(replace(run, checksums=checksums))
