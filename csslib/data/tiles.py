"""Tiling of large images: the tiles' positions, which training and prediction share, and a step's tiles as samples."""

import random
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import batched, product
from typing import cast

import numpy as np
import torch
from cachetools import LRUCache, cached
from PIL import Image
from torch import Tensor

from csslib.data.dataset import IGNORE, Sample
from csslib.data.scenario import StepDataset
from csslib.data.transforms import Box, crop_image, crop_mask

STRIDE_EIGHTHS = 7  # adjacent tiles overlap by an eighth
IMAGES_PER_SHUFFLE = 8  # their tiles are shuffled together, while the images stay decoded
DECODED_BYTES = 2**29


def compute_tile_starts(length: int, tile_size: int | None) -> tuple[Tensor, int]:
    """Space tiles evenly along one axis. It uses integer arithmetic only, so an exported model gets the same result.

    Args:
        length: The image's length, which the tiles cover exactly.
        tile_size: The approximate length of a tile; None for one tile.

    Returns:
        Each tile's first pixel, and the tiles' length.
    """
    if tile_size is None:
        return torch.arange(1), length
    overlap = 8 - STRIDE_EIGHTHS
    rounded = (16 * length + (STRIDE_EIGHTHS - 2 * overlap) * tile_size) // (2 * STRIDE_EIGHTHS * tile_size)
    count = cast(int, torch.sym_max(1, rounded))
    eighths = count * STRIDE_EIGHTHS + overlap
    extent = (8 * length + eighths - 1) // eighths
    return torch.arange(count) * (length - extent) // cast(int, torch.sym_max(1, count - 1)), extent


def list_tile_boxes(size: Sequence[int], tile_size: int | None) -> list[Box]:
    """Return the tiles of an image whose height and width are `size`, row by row."""
    (tops, height), (lefts, width) = (compute_tile_starts(length, tile_size) for length in size)
    return [(top, left, height, width) for top, left in product(tops.tolist(), lefts.tolist())]


@dataclass(frozen=True)
class Tile:
    """A `Sample` that is the `box` of another, and has the same digest."""

    whole: Sample
    box: Box
    pixels: Mapping[int, int] = field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.whole.name}@{self.box[0]},{self.box[1]}"

    @property
    def photo_digest(self) -> bytes:
        return self.whole.photo_digest

    def photo(self) -> Image.Image:
        return crop_image(_decode_sample(self.whole)[0], self.box)

    def mask(self) -> np.ndarray:
        return crop_mask(_decode_sample(self.whole)[1], self.box).copy()


def split_into_tiles(data: StepDataset, tile_size: int | None) -> StepDataset:
    """Return the images of `data` as their labeled tiles, or whole if `tile_size` is None. `data` may hold tiles."""
    if any(isinstance(sample, Tile) for sample in data.samples):
        data = replace(data, samples=list(_group_by_image(data.samples)))
    if not tile_size:
        return data
    tiles = [tile for sample in data.samples for tile in _split_sample(sample, tile_size)]
    return replace(data, samples=tiles or data.samples)


def count_images(data: StepDataset) -> int:
    """Return the number of images in `data`, counting all tiles of an image as one."""
    return len(_group_by_image(data.samples))


def shuffle_samples(samples: Sequence[Sample], generator: random.Random) -> list[int]:
    """Return one epoch's order of indices. An image's tiles stay near each other, so that it is decoded once."""
    if not any(isinstance(sample, Tile) for sample in samples):
        return generator.sample(range(len(samples)), len(samples))
    images = list(_group_by_image(samples).values())
    generator.shuffle(images)
    groups = (
        [index for image in group for index in image] for group in batched(images, IMAGES_PER_SHUFFLE, strict=False)
    )
    return [index for group in groups for index in generator.sample(group, len(group))]


def _group_by_image(samples: Sequence[Sample]) -> dict[Sample, list[int]]:
    indices: dict[Sample, list[int]] = {}
    for index, sample in enumerate(samples):
        indices.setdefault(sample.whole if isinstance(sample, Tile) else sample, []).append(index)
    return indices


@lru_cache(2**14)
def _split_sample(sample: Sample, tile_size: int) -> list[Tile]:
    mask = sample.mask()
    tiles = []
    for box in list_tile_boxes(mask.shape, tile_size):
        labels = crop_mask(mask, box)
        counts = np.bincount(labels[labels != IGNORE])
        if pixels := {class_id: int(counts[class_id]) for class_id in counts.nonzero()[0].tolist()}:
            tiles.append(Tile(sample, box, pixels))
    return tiles


@cached(LRUCache(DECODED_BYTES, lambda pair: 2 * pair[1].nbytes), condition=threading.Condition())
def _decode_sample(sample: Sample) -> tuple[Image.Image, np.ndarray]:
    return sample.photo(), sample.mask()
