"""Near-duplicate images: resized or re-encoded copies, by perceptual hash, and Roboflow's variants, by file name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image

from csslib.data.dataset import Dataset, Sample
from csslib.readers.samples import FileSample

BENCHMARKS = ("shapes", "underwater", "voc", "ade")  # scored on their published splits, less exact copies
THUMBNAIL_SIZE = 64
MAX_IMAGE_DISTANCE = 15  # bits of 256; unrelated images differ in about half of their bits
MAX_MASK_DISTANCE = 10  # bits of 64
MAX_COLOR_DISTANCE = 4  # of 255, in each channel's mean
BUCKET_SIZE = 16  # bounds the comparisons of one lookup, which keeps the search linear
CACHE_SIZE = 2**17
# Two hashes within MAX_IMAGE_DISTANCE are equal in at least one of these 16 disjoint sets of bits.
BANDS = [sum(1 << (16 * row + (row + band) % 16) for row in range(16)) for band in range(16)]
ROBOFLOW_SUFFIX = re.compile(r"\.rf\.[0-9A-Za-z]+$")


class Signature(NamedTuple):
    """What a resized or re-encoded copy of a sample nearly shares with it."""

    image_hash: int
    mean_color: bytes
    mask_hash: int = 0  # tells apart the images of a fixed camera, which differ only in small objects

    def matches(self, other: "Signature") -> bool:
        """Return whether `other` is within all three distance limits."""
        return (
            (self.image_hash ^ other.image_hash).bit_count() <= MAX_IMAGE_DISTANCE
            and (self.mask_hash ^ other.mask_hash).bit_count() <= MAX_MASK_DISTANCE
            and all(abs(a - b) <= MAX_COLOR_DISTANCE for a, b in zip(self.mean_color, other.mean_color, strict=True))
        )

    def to_hex(self) -> str:
        """Return the three fields in hexadecimal, joined by hyphens, as a run stores them."""
        return f"{self.image_hash:064x}-{self.mean_color.hex()}-{self.mask_hash:016x}"

    @classmethod
    def from_hex(cls, text: str) -> "Signature":
        """Parse the `text` that `to_hex` returned."""
        image_hash, mean_color, mask_hash = text.split("-")
        return cls(int(image_hash, 16), bytes.fromhex(mean_color), int(mask_hash, 16))


class SignatureIndex[Value]:
    """A multi-index hash table from signatures to values, with constant time per operation."""

    def __init__(self) -> None:
        self.buckets: list[dict[int, list[tuple[Signature, Value]]]] = [defaultdict(list) for _ in BANDS]

    def add(self, signature: Signature, value: Value) -> None:
        """Store `value` under `signature`."""
        entry = (signature, value)
        for band, buckets in zip(BANDS, self.buckets, strict=True):
            buckets[signature.image_hash & band].append(entry)

    def find_matches(self, signature: Signature) -> Iterator[Value]:
        """Yield values whose signatures match `signature`: the latest from each band, so possibly with repeats."""
        for band, buckets in zip(BANDS, self.buckets, strict=True):
            candidates = reversed(buckets.get(signature.image_hash & band, [])[-BUCKET_SIZE:])
            yield from islice((value for other, value in candidates if signature.matches(other)), 1)


def get_source_name(sample: Sample) -> str | None:
    """Return the name of the image that Roboflow made `sample` from, or None if it is no Roboflow file."""
    source_name, count = ROBOFLOW_SUFFIX.subn("", sample.name)
    return source_name if count else None


def compute_signatures(samples: Sequence[Sample], with_masks: bool = True) -> list[Signature]:
    """Return one signature for each of `samples`. Without `with_masks`, no mask is read and `mask_hash` is 0."""
    hash_sample = _hash_image_and_mask if with_masks else _hash_image
    are_files = all(isinstance(sample, FileSample) for sample in samples)  # a user's Dataset may not be thread-safe
    with ThreadPoolExecutor(min(8, os.process_cpu_count() or 1) if are_files else 1) as pool:
        return list(pool.map(hash_sample, samples))


def match_duplicates(
    samples: Sequence[Sample], references: Sequence[Sample], stored_signatures: Iterable[str] = ()
) -> dict[int, str]:
    """Find the samples that are variants or near-duplicates of a reference.

    Args:
        samples: Typically the validation samples.
        references: Typically the training samples.
        stored_signatures: More references, known only by `Signature.to_hex`.

    Returns:
        By index into `samples`, the name of a matching reference; "" for one of `stored_signatures`.
    """
    if not samples:
        return {}
    index = SignatureIndex[str]()
    for text in sorted(stored_signatures):
        index.add(Signature.from_hex(text), "")
    for reference, signature in zip(references, compute_signatures(references), strict=True):
        index.add(signature, reference.name)
    by_source = {source: reference.name for reference in references if (source := get_source_name(reference))}
    matches = {}
    for position, (sample, signature) in enumerate(zip(samples, compute_signatures(samples), strict=True)):
        name = by_source.get(get_source_name(sample) or "") or max(index.find_matches(signature), default=None)
        if name is not None:
            matches[position] = name
    return matches


def find_duplicates(dataset: Dataset) -> list[tuple[str, str]]:
    """Return (validation name, training name) for each validation image of `dataset` that duplicates a training one."""
    by_digest = {sample.photo_digest: sample.name for sample in dataset.train}
    near = {} if dataset.kind in BENCHMARKS else match_duplicates(dataset.val, dataset.train)
    pairs = [(sample.name, by_digest.get(sample.photo_digest, near.get(i))) for i, sample in enumerate(dataset.val)]
    return [(val_name, train_name) for val_name, train_name in pairs if train_name is not None]


@lru_cache(CACHE_SIZE)
def _hash_image(sample: Sample) -> Signature:
    thumbnail = _read_thumbnail(sample)
    mean_color = np.asarray(thumbnail).mean((0, 1)).round().astype(np.uint8).tobytes()
    return Signature(_to_integer(imagehash.phash(thumbnail, hash_size=16)), mean_color)


@lru_cache(CACHE_SIZE)
def _hash_image_and_mask(sample: Sample) -> Signature:
    """The mask is hashed as its most frequent class against the rest, so class ids and names do not matter."""
    pixel_counts = sample.pixels
    dominant_id = max(pixel_counts, key=pixel_counts.__getitem__, default=0)
    binary_mask = Image.fromarray(sample.mask() != dominant_id)
    return _hash_image(sample)._replace(mask_hash=_to_integer(imagehash.phash(binary_mask)))


def _read_thumbnail(sample: Sample) -> Image.Image:
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    if isinstance(sample, FileSample) and not sample.bands and sample.pair.photo.suffix.lower() in (".jpg", ".jpeg"):
        with Image.open(sample.pair.photo) as file:
            file.draft("RGB", (2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE))  # decodes at down to an eighth of the size
            thumbnail = file.convert("RGB").resize(size, Image.Resampling.BILINEAR)
        return thumbnail if sample.image_transpose is None else thumbnail.transpose(sample.image_transpose)
    return sample.photo().resize(size, Image.Resampling.BILINEAR)


def _to_integer(image_hash: imagehash.ImageHash) -> int:
    return int.from_bytes(np.packbits(image_hash.hash))
