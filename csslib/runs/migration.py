"""Migration: runs in formats 1 and 2, read as the current code expects them. Their files are never rewritten."""

import hashlib
import json
import pkgutil
import random
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from csslib.config import IMAGENET_MEAN, IMAGENET_STD
from csslib.data.dataset import Dataset, Sample
from csslib.data.scenario import filter_by_classes, split_classes
from csslib.readers.diagnostics import describe_holdout
from csslib.readers.directory import compute_dataset_fingerprint
from csslib.readers.splitting import apply_holdout, count_labeled_images, split_by_digest
from csslib.runs.files import CHECKPOINT, get_step_directory

if TYPE_CHECKING:  # slow to import, and prediction does not need it
    import pandas as pd

CLASS_COUNTS = {"shapes": 8, "voc": 20, "ade": 150}
FORMAT_2_NAMES = Path(__file__).with_name("format_2_names.json")  # {module: ["name", "name -> current name"]}
FORMAT_2_SETTINGS = """
    data task setting order method preset recipe seed out base overwrite last_step class_names background ignore
    images masks masks_hold bands photo_range holdout max_photos backbone pretrained output_stride size tile
    photo_mean photo_std rc crop keep_aspect loss_stride batch_size epochs iterations later_iterations optimiser lr
    encoder_lr later_lr later_encoder_lr later_classifier_lr freeze_statistics clip weights scoring device precision
    channels_last winograd compile cuda_graphs checkpointing workers processes
""".split()  # noqa: SIM905


def upgrade_manifest(manifest: dict[str, Any], run_directory: Path, step_count: int) -> dict[str, Any]:
    """Add to config.json the entries and settings that format 1 lacks.

    Args:
        manifest: The content of config.json. Its `identity` stays unchanged, since child runs store a digest of it.
        run_directory: The run.
        step_count: The number of its finished steps.

    Returns:
        The manifest in the current format.
    """
    if manifest["format"] != 1:
        return manifest
    added_settings = {
        "keep_aspect": manifest["settings"]["scoring"] == "crop",
        "optimiser": "sgd",
        "warmup": 0,
        "later_warmup": 0,
        "prior": 0,
        "tile": False,
        "photo_mean": list(IMAGENET_MEAN),
        "photo_std": list(IMAGENET_STD),
    }
    manifest["base_signature"] = manifest.pop("foundation")
    return manifest | {
        "settings": manifest["settings"] | added_settings,
        "added_settings": added_settings,
        "given": [],
        "planned_steps": _infer_planned_steps(manifest, run_directory, step_count),
    }


def _infer_planned_steps(manifest: dict[str, Any], run_directory: Path, step_count: int) -> int:
    settings = manifest["settings"]
    dataset_name = manifest["data"]["kind"]
    if extension := re.match(r"step (\d+): added by extend", "".join(manifest["departures"][-1:])):
        return int(extension[1]) + 1
    if not settings["task"] or settings["method"] == "joint":
        return 1
    if dataset_name in CLASS_COUNTS and settings["background"] is None and settings["ignore"] is None:
        return len(split_classes(range(CLASS_COUNTS[dataset_name]), settings["task"]))
    # The class count of a directory was not recorded, so look for evidence that the run was stopped.
    has_begun_next = (run_directory / CHECKPOINT).exists() or get_step_directory(run_directory, step_count).exists()
    is_finished = step_count > 1 and not has_begun_next and settings["last_step"] != step_count - 1
    return step_count if is_finished else step_count + 1


def upgrade_identity(manifest: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """Return the identity in `manifest`, with the `requested` values of the digests that format 1 cannot check."""
    identity = manifest.get("added_settings", {}) | manifest["identity"]
    if manifest["format"] == 1:
        identity |= {name: requested[name] for name in ("code", "pretrained_file") if name in requested}
    return identity


def upgrade_losses(losses: "pd.DataFrame") -> "pd.DataFrame":
    """Return `losses` with a `phase` column. Format 1 logged only the main phase."""
    if "phase" not in losses:
        losses.insert(1, "phase", "main")
    return losses


def upgrade_checkpoint(
    tensors: dict[str, Tensor], metadata: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a checkpoint's `tensors` and `metadata`. Format 1 saved only the main phase, then first, and momentum."""
    if metadata["format"] != 1:
        return tensors, metadata
    for name in [name for name in tensors if name.startswith("momentum.")]:
        tensors[f"optimiser.{name.removeprefix('momentum.')}.momentum_buffer"] = tensors.pop(name)
    return tensors, metadata | {"stage": 0, "logged": metadata["done"]}


def find_original_name(value: object) -> tuple[str, str] | None:
    """Return the module and the name that csslib's function or class `value` had in format 2, if it existed.

    The digest of a user's method contains these names, so it survives moves and renames. Record each rename in
    `FORMAT_2_NAMES`, unless the old name stays importable.
    """
    by_object_id, by_name = _index_original_names()
    if id(value) in by_object_id:
        return by_object_id[id(value)]
    if callable(value) and str(getattr(value, "__module__", "")).startswith("csslib."):
        return by_name.get(getattr(value, "__qualname__", ""))
    return None


@cache
def _index_original_names() -> tuple[dict[int, tuple[str, str]], dict[str, tuple[str, str]]]:
    """Index the names by the object that they still import, and those that have moved by their current name."""
    by_object_id: dict[int, tuple[str, str]] = {}
    by_name = {}
    for module, entries in json.loads(FORMAT_2_NAMES.read_bytes()).items():
        for entry in entries:
            name, _, current_name = entry.partition(" -> ")
            try:
                by_object_id[id(pkgutil.resolve_name(f"{module}:{name}"))] = (module, name)
            except (ImportError, AttributeError):
                by_name[current_name or name] = (module, name)
    return by_object_id, by_name


def restore_split(dataset: Dataset, fingerprints: Collection[str], holdout: float = 0) -> Dataset | None:
    """Split `dataset` as a stored run did, by finding the algorithm that reproduces its fingerprint.

    Args:
        dataset: As it was opened.
        fingerprints: Those that the run recorded.
        holdout: The run's `holdout` setting, if `fingerprints` include it.

    Returns:
        The dataset with the recorded split and fingerprint, or None if the run was trained on other data.
    """
    splitters = (apply_holdout, _split_as_format_2, _split_as_format_1) if fingerprints else ()
    candidates = (splitter(dataset, holdout) for splitter in splitters)
    return next((candidate for candidate in candidates if candidate.fingerprint in fingerprints), None)


def _split_as_format_2(dataset: Dataset, holdout: float) -> Dataset:
    """Each image, or each subdirectory, was held out by its digest."""
    fraction = 0.2 if dataset.held_out else 0
    if dataset.held_out:
        samples = dataset.unsplit
        is_split = count_labeled_images(samples) > 4
        train, val = split_by_digest(samples, fraction, _hash_groups(samples)) if is_split else (samples, [])
        dataset = _replace_split(dataset, train, val)
    if holdout:
        train, val = split_by_digest(dataset.train, fraction + (1 - fraction) * holdout, _hash_groups(dataset.train))
        fingerprint = f"{dataset.fingerprint}/{holdout}"
        dataset = replace(dataset, train=train, val=val, held_out=True, is_restored=True, fingerprint=fingerprint)
    return dataset


def _hash_groups(samples: Sequence[Sample]) -> list[bytes]:
    """Return the digest of each sample's subdirectory; none if there are under three, or they sort images by class."""
    for depth in (1, 2):
        groups = ["/".join(sample.name.split("/")[:-1][:depth]) for sample in samples]
        pairs = {(group, class_id) for group, sample in zip(groups, samples, strict=True) for class_id in sample.pixels}
        group_counts = Counter(class_id for _, class_id in pairs).values()
        if len(set(groups)) >= 3 and sum(count > 1 for count in group_counts) > len(group_counts) / 2:
            digests = (group and hashlib.sha256(group.encode(errors="replace")).digest() for group in groups)
            return [digest or sample.photo_digest for digest, sample in zip(digests, samples, strict=True)]
    return []


def _split_as_format_1(dataset: Dataset, holdout: float) -> Dataset:
    """A fifth was held out by the hash of the name. `holdout` did not change the fingerprint."""
    if dataset.held_out:
        samples = sorted(dataset.unsplit, key=lambda sample: sample.name)
        dataset = _replace_split(dataset, *_partition(samples, _select_by_name(samples)))
    if holdout:
        train, val = _partition(dataset.train, _select_evenly(dataset, holdout))
        dataset = replace(dataset, train=train, val=val, held_out=True, is_restored=True)
    return dataset


def _select_by_name(samples: Sequence[Sample]) -> set[Sample]:
    shuffled = sorted(samples, key=lambda sample: hashlib.sha256(sample.name.encode(errors="replace")).digest())
    train_counts = Counter(class_id for sample in shuffled for class_id in sample.pixels)
    held_out: set[Sample] = set()

    def hold_out(candidates: list[Sample], count: int) -> None:
        for sample in candidates:
            if count > 0 and sample not in held_out and all(train_counts[i] > 1 for i in sample.pixels):
                held_out.add(sample)
                train_counts.subtract(sample.pixels.keys())
                count -= 1

    for class_id in sorted(train_counts, key=lambda class_id: (train_counts[class_id], class_id)):  # rarest first
        if not any(class_id in sample.pixels for sample in held_out):
            hold_out(filter_by_classes(shuffled, [class_id]), 1)
    hold_out(shuffled, round(0.2 * len(samples)) - len(held_out))
    return held_out or {shuffled[0]}


def _select_evenly(dataset: Dataset, fraction: float) -> set[Sample]:
    """Evenly spaced through the training images, sorted by their rarest class."""
    frequency = {class_id: len(filter_by_classes(dataset.train, [class_id])) for class_id in dataset.classes}
    shuffled = random.Random(0).sample(list(dataset.train), len(dataset.train))
    shuffled.sort(key=lambda sample: min(((frequency[i], i) for i in sample.pixels), default=(0, 0)))
    return {sample for index, sample in enumerate(shuffled) if int((index + 1) * fraction) > int(index * fraction)}


def _partition(samples: Sequence[Sample], held_out: set[Sample]) -> tuple[list[Sample], list[Sample]]:
    train = [sample for sample in samples if sample not in held_out]
    return train, [sample for sample in samples if sample in held_out]


def _replace_split(dataset: Dataset, train: Sequence[Any], val: Sequence[Any]) -> Dataset:
    current: Any = (dataset.train, dataset.val)
    current_note = describe_holdout(*current)
    notes = [describe_holdout(train, val) if note == current_note else note for note in dataset.notes]
    fingerprint = compute_dataset_fingerprint(dataset.classes, dataset.background, train, val)
    return replace(dataset, train=train, val=val, fingerprint=fingerprint, notes=notes, is_restored=True)
