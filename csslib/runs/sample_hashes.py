"""photos.json: hashes of what a step trained on, so that no such image is scored, and none is learned twice."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from csslib.data.dataset import Dataset, Sample, normalize_name
from csslib.data.scenario import StepDataset
from csslib.errors import UserError
from csslib.readers.duplicates import BENCHMARKS, compute_signatures, find_duplicates, match_duplicates
from csslib.runs.files import FORMAT, SAMPLE_HASHES, get_step_directory, list_step_files, read_json, write_json
from csslib.runs.run import Run
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.progress import log

MAX_NAMES_LOGGED = 10


def hash_images(samples: Iterable[Sample]) -> set[str]:
    """Return the image hashes of `samples`, as a run records them."""
    return {_hash_image(sample) for sample in samples}


def save_sample_hashes(run_directory: Path, step: int, data: StepDataset, hardware: DeviceContext) -> None:
    """Record in `run_directory` that `step` trained on `data`. Only the first process writes."""
    if hardware.rank == 0:
        signatures = [] if data.dataset.kind in BENCHMARKS else compute_signatures(data.samples)
        hashes = {
            "trained_on": sorted(hash_images(data.samples)),
            "labelled": sorted({_hash_with_labels(sample, data) for sample in data.samples}),
            "signatures": sorted({signature.to_hex() for signature in signatures}),
        }
        write_json(get_step_directory(run_directory, step) / SAMPLE_HASHES, {"format": FORMAT, **hashes})


def validate_validation_split(dataset: Dataset) -> None:
    """Raise a UserError if every image of the user's validation split in `dataset` duplicates a training image."""
    if dataset.val and not dataset.held_out and len(find_duplicates(dataset)) == len(dataset.val):
        raise UserError(
            "Every validation image is a copy or a variant of a training image, so none can be scored. "
            "Put other images in the validation split, or remove it to have some held out."
        )


def read_training_hashes(run: Run) -> tuple[set[str], bool]:
    """Return the hashes and signatures of the training images of `run`, and whether every step recorded its own."""
    records = _read_records(run)
    hashes = {key for record in records for key in (*record["trained_on"], *record.get("signatures", ()))}
    return hashes, len(records) == len(run.steps)


def read_labeled_hashes(run: Run) -> set[str]:
    """Return a hash of each training image of `run` together with its labels."""
    return {key for record in _read_records(run) for key in record.get("labelled", ())}


def drop_learned_samples(data: StepDataset, learned: Collection[str]) -> StepDataset:
    """Return `data` without repeats and without the samples in `learned`. A corrected mask makes a sample new."""
    samples = {_hash_with_labels(sample, data): sample for sample in data.samples}
    if repeat_count := sum(key in learned for key in samples):
        log.info(f"{repeat_count:,} of {len(samples):,} images are skipped, as the run has learned from them already.")
    return replace(data, samples=[sample for key, sample in samples.items() if key not in learned])


def drop_unscorable_samples(data: StepDataset, training_hashes: Collection[str]) -> tuple[StepDataset, int]:
    """Drop the samples that would flatter a score, and log their names with the reason.

    Args:
        data: The samples to be scored.
        training_hashes: From `hash_images` or `read_training_hashes`.

    Returns:
        `data` without training images, their near-duplicates and uncorrected predictions; and the number dropped.
    """
    samples = list(data.samples)

    def drop(names: dict[int, str], reason: str) -> None:
        if names:
            summary = f"{len(names):,} of {len(data):,} images are left out of the scores"
            log.warning(f"{summary}, as {reason}: {_join_names(list(names.values()))}")
            samples[:] = [sample for index, sample in enumerate(samples) if index not in names]

    drop({i: s.name for i, s in enumerate(samples) if _hash_image(s) in training_hashes}, "the run trained on them")
    uncorrected = {i: s.name for i, s in enumerate(samples) if getattr(s, "is_uncorrected", False)}
    drop(uncorrected, "their masks are uncorrected predictions")
    duplicates = _name_near_duplicates(samples, data.dataset, training_hashes)
    if not data.dataset.is_restored:
        drop(duplicates, "they are variants or near-duplicates of training images")
    elif duplicates:
        log.warning(
            f"These scores are too high: the run's recorded split has {len(duplicates):,} variants or near-duplicates "
            "of training images in validation. Evaluate on other images, or train a new run."
        )
    return replace(data, samples=samples), len(data) - len(samples)


def _name_near_duplicates(samples: list[Sample], dataset: Dataset, training_hashes: Collection[str]) -> dict[int, str]:
    if dataset.kind in BENCHMARKS:
        return {}
    references = [sample for sample in (*dataset.train, *dataset.val) if _hash_image(sample) in training_hashes]
    matches = match_duplicates(samples, references, [key for key in training_hashes if "-" in key])
    return {index: samples[index].name + (name and f" (of {name})") for index, name in matches.items()}


def _join_names(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_NAMES_LOGGED]) + (", ..." if len(names) > MAX_NAMES_LOGGED else ".")


def _read_records(run: Run) -> list[dict[str, list[str]]]:
    names = [
        name
        for step in range(len(run.steps))
        for name in list_step_files(step, [SAMPLE_HASHES])
        if name in run.checksums
    ]
    run.verify_files(names)
    return [read_json(run.path / name) for name in names]


def _hash_with_labels(sample: Sample, data: StepDataset) -> str:
    """Covers the image, the mask and the names of its classes that the step learns. `shapes` has no mask digest."""
    classes = data.dataset.source_classes or data.dataset.classes
    names = [normalize_name(classes[i]) for i in sorted(sample.pixels.keys() & data.outputs.keys())]
    return hashlib.sha256(getattr(sample, "digest", sample.photo_digest) + repr(names).encode()).hexdigest()[:16]


def _hash_image(sample: Sample) -> str:
    return sample.photo_digest[:8].hex()
