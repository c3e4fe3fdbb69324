"""Holding out validation images from data that has no validation split, or for the `holdout` setting."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from csslib.data.dataset import Dataset, Sample
from csslib.readers.duplicates import BENCHMARKS, SignatureIndex, compute_signatures, get_source_name
from csslib.readers.samples import FileSample

VALIDATION_FRACTION = 0.2
TOLERANCE = 0.25  # whole groups and rare classes may change the validation size by this fraction of it
MAX_UNSPLIT_IMAGES = 4  # a fifth of this many distinct images is less than one
MAX_COPIES = 10  # a cluster of more near-duplicates may be a slow video, which has to be cut
MIN_GROUPS = 3

type Block = list[int]  # indices of samples that stay on one side
type Edge = tuple[int, int]


def split_samples[S: Sample](samples: Sequence[S], fraction: float = VALIDATION_FRACTION) -> tuple[list[S], list[S]]:
    """Split `samples` so that validation images are as unrelated to training images as their names and pixels show.

    Copies and variants stay on one side. Whole groups are held out where they fit: subdirectories, stacks or numbered
    sequences. Otherwise the start of each sequence is, as one block.

    Args:
        samples: All labeled images.
        fraction: Of the images, to hold out.

    Returns:
        The training and the validation samples, each in the order given. A few images or strokes are all trained on.
    """
    if count_labeled_images(samples) <= MAX_UNSPLIT_IMAGES:
        return list(samples), []
    selection = _Selection(samples, fraction)
    copy_edges, near_edges = _link_duplicates(samples)
    units = _find_units(len(samples), copy_edges, near_edges, max(MAX_COPIES, selection.target_size))
    if count_labeled_images([samples[unit[0]] for unit in units]) <= MAX_UNSPLIT_IMAGES:
        return list(samples), []

    names = [get_source_name(sample) or sample.name for sample in samples]
    sequences = [re.sub(r"\d+", "#", name) for name in names]
    directories = ([_get_directory(name, depth) for name in names] for depth in (1, 2))
    for keys in (*directories, sequences):
        group_edges = _link_equal(key or sequence for key, sequence in zip(keys, sequences, strict=True))
        groups = _find_components(len(samples), [*copy_edges, *near_edges, *group_edges])
        if len(groups) >= MIN_GROUPS and not selection.is_complete:
            selection.add_blocks(sorted(groups, key=lambda group: min(samples[i].photo_digest for i in group)))
    if not selection.is_complete:
        positions = _compute_positions(names, sequences)
        units.sort(key=lambda unit: min((positions[i], samples[i].photo_digest) for i in unit))
        selection.add_blocks(units)
    if not selection.indices and (allowed := [unit for unit in units if selection.allows(unit)]):
        selection.add(min(allowed, key=len))
    train = [sample for index, sample in enumerate(samples) if index not in selection.indices]
    return train, [samples[index] for index in sorted(selection.indices)]


def split_by_digest[S: Sample](
    samples: Sequence[S], fraction: float, keys: Sequence[bytes] = ()
) -> tuple[list[S], list[S]]:
    """Split the independent images of a benchmark by their digests, with each class on both sides where possible.

    Args:
        samples: All labeled images.
        fraction: The probability that an image is held out.
        keys: A digest for each sample, to use instead of its image's.

    Returns:
        The training and the validation samples, each in the order given.
    """
    keys = keys or [sample.photo_digest for sample in samples]
    keys_by_class: dict[int, set[bytes]] = defaultdict(set)
    for sample, key in zip(samples, keys, strict=True):
        for class_id in sample.pixels:
            keys_by_class[class_id].add(key)
    held_out = {key for key in keys if int.from_bytes(key[:4]) < fraction * 2**32}
    held_out |= {min(class_keys) for class_keys in keys_by_class.values()}
    held_out -= {max(class_keys) for class_keys in keys_by_class.values()}
    trained = {sample.photo_digest for sample, key in zip(samples, keys, strict=True) if key not in held_out}
    if all(sample.photo_digest in trained for sample in samples):  # every image has a class of its own
        trained.discard(min(trained))
    train = [sample for sample in samples if sample.photo_digest in trained]
    return train, [sample for sample in samples if sample.photo_digest not in trained]


def apply_holdout(dataset: Dataset, holdout: float) -> Dataset:
    """Return `dataset` with the fraction `holdout` of its training images as its validation split; unchanged for 0."""
    if not holdout:
        return dataset
    fingerprint = f"{dataset.fingerprint}/{holdout}"
    if dataset.kind in BENCHMARKS and not dataset.held_out:
        train, val = split_by_digest(dataset.train, holdout)
    else:
        train, val = split_samples(dataset.train, holdout)
        fingerprint += "/grouped"
    return replace(dataset, train=train, val=val, held_out=True, fingerprint=fingerprint)


def ensure_min_training_images[S: Sample](
    train: Sequence[S], val: Sequence[S], min_images: int
) -> tuple[list[S], list[S]]:
    """Move images from `val` to `train` until its labels cover `min_images` whole images, and return both."""
    train, val = list(train), list(val)
    while val and round(count_labeled_images(train)) < min_images:
        digest = max(sample.photo_digest for sample in val)
        train += [sample for sample in val if sample.photo_digest == digest]
        val = [sample for sample in val if sample.photo_digest != digest]
    return train, val


def count_labeled_images(samples: Sequence[Sample]) -> float:
    """Return how many whole images the labeled pixels of `samples` amount to. Exact copies count once."""
    fractions = {
        sample.photo_digest: sum(sample.pixels.values()) / sum(sample.counts) if isinstance(sample, FileSample) else 1
        for sample in samples
    }
    return sum(fractions.values())


class _Selection:
    """The validation samples chosen so far, by iterative stratification of blocks."""

    def __init__(self, samples: Sequence[Sample], fraction: float) -> None:
        self.fraction = fraction
        self.class_ids = [list(sample.pixels) for sample in samples]
        self.uncorrected = {i for i, sample in enumerate(samples) if getattr(sample, "is_uncorrected", False)}
        exact_size = fraction * (len(samples) - len(self.uncorrected))
        self.target_size = max(1, round(exact_size))
        self.max_size = max(self.target_size, (1 + TOLERANCE) * exact_size)
        self.total_counts = self._count_classes(range(len(samples)))
        self.selected_counts: Counter[int] = Counter()
        self.indices: set[int] = set()

    @property
    def is_complete(self) -> bool:
        return len(self.indices) >= (1 - TOLERANCE) * self.target_size

    def add_blocks(self, blocks: Sequence[Block]) -> None:
        """Add `blocks` in order up to `target_size`, after giving each class, rarest first, half of its quota."""
        blocks_by_class = defaultdict(list)
        for block in blocks:
            for class_id in self._count_classes(block):
                blocks_by_class[class_id].append(block)
        for class_id, total in sorted(self.total_counts.items(), key=lambda item: item[::-1]):
            for block in blocks_by_class[class_id]:
                if self.selected_counts[class_id] >= max(1, int(self.fraction * total / 2)):
                    break
                self._add_if_fitting(block, may_overshoot=not self.selected_counts[class_id])
        for block in blocks:
            self._add_if_fitting(block)

    def allows(self, block: Block) -> bool:
        """Whether `block` is free and scorable, and leaves at least half of each class's images for training."""
        if not (self.indices.isdisjoint(block) and self.uncorrected.isdisjoint(block)):
            return False
        counts = self._count_classes(block).items()
        return all(2 * (self.selected_counts[class_id] + n) <= self.total_counts[class_id] for class_id, n in counts)

    def add(self, block: Block) -> None:
        self.indices.update(block)
        self.selected_counts.update(self._count_classes(block))

    def _add_if_fitting(self, block: Block, may_overshoot: bool = False) -> None:
        size = len(self.indices) + len(block)
        is_closer = size - self.target_size <= len(block) / 2
        if size <= self.max_size and (is_closer or may_overshoot) and self.allows(block):
            self.add(block)

    def _count_classes(self, indices: Iterable[int]) -> Counter[int]:
        return Counter(class_id for index in indices for class_id in self.class_ids[index])


def _link_duplicates(samples: Sequence[Sample]) -> tuple[list[Edge], list[Edge]]:
    """Return the edges between exact copies or variants, and those between near-duplicates."""
    copy_edges = _link_equal(sample.photo_digest for sample in samples)
    copy_edges += _link_equal(get_source_name(sample) or sample.photo_digest for sample in samples)
    near_edges: list[Edge] = []
    signature_index = SignatureIndex[int]()
    for index, signature in enumerate(compute_signatures(samples, with_masks=False)):
        near_edges += [(index, other) for other in set(signature_index.find_matches(signature))]
        signature_index.add(signature, index)
    return copy_edges, near_edges


def _find_units(count: int, copy_edges: list[Edge], near_edges: list[Edge], max_size: int) -> list[Block]:
    """Return the clusters of duplicates. One larger than `max_size` keeps only its exact copies and variants."""
    clusters = _find_components(count, copy_edges + near_edges)
    oversized = {index for cluster in clusters if len(cluster) > max_size for index in cluster}
    return _find_components(count, copy_edges + [edge for edge in near_edges if edge[0] not in oversized])


def _link_equal(keys: Iterable[Hashable]) -> list[Edge]:
    first_indices: dict[Hashable, int] = {}
    return [(index, first_indices.setdefault(key, index)) for index, key in enumerate(keys)]


def _find_components(count: int, edges: list[Edge]) -> list[Block]:
    from scipy.sparse import coo_array, csgraph  # slow to import

    graph = coo_array((np.ones(len(edges)), tuple(np.array(edges).T)), shape=(count, count))
    components = defaultdict(list)
    for index, label in enumerate(csgraph.connected_components(graph, directed=False)[1].tolist()):
        components[label].append(index)
    return list(components.values())


def _get_directory(name: str, depth: int) -> str:
    return "/".join(name.split("/")[:-1][:depth])


def _compute_positions(names: Sequence[str], sequences: Sequence[str]) -> list[float]:
    """Return each image's position in its sequence, from 0 to 1, in the order of the numbers in `names`."""
    lengths = Counter(sequences)
    ranks: Counter[str] = Counter()
    positions = [0.0] * len(names)
    for index in sorted(range(len(names)), key=lambda index: list(map(int, re.findall(r"\d+", names[index])))):
        sequence = sequences[index]
        positions[index] = (ranks[sequence] + 0.5) / lengths[sequence]
        ranks[sequence] += 1
    return positions
