"""Choice of the tile size, from the width of the narrowest class's labeled regions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from csslib.data.dataset import IGNORE, Sample
from csslib.data.scenario import filter_by_classes

MASKS_PER_CLASS = 16  # read to measure a class
TARGET_WIDTH = 10  # of a region in the network's input, in pixels. A patch is 14 or 16
MIN_SHORTFALL = 2  # tiles are used if regions are this many times narrower than that without them
MIN_MAGNIFICATION = 1.4  # and if tiles enlarge them at least this much
MIN_TILE_SIZE = 224  # smaller tiles lose too much context
MAX_TILES = 36  # per median image, before overlaps; past that, tiles get larger


class RegionStatistics(NamedTuple):
    """Measurements of one mask."""

    image_size: float  # the square root of its area
    sums: dict[int, np.ndarray]  # by class id: area, boundary length, and the sum of its regions' squared areas


class TileChoice(NamedTuple):
    """A tile size, with the measurement that decided it."""

    size: int | None  # None if the current scale suffices
    class_id: int  # the narrowest class
    width: float  # of its regions, in pixels

    def format_reason(self, class_names: Mapping[int, str]) -> str:
        """Return the measurement as a clause, with the names in `class_names`."""
        return f"the narrowest class, {class_names[self.class_id]}, has regions about {self.width:.0f} pixels wide"


def measure_regions(mask: np.ndarray) -> RegionStatistics:
    """Measure every labeled pixel of an H×W `mask` of class ids. An edge with IGNORE is no class boundary."""
    from scipy import ndimage  # slow to import

    is_labeled = mask != IGNORE
    labels = mask[is_labeled]
    areas = np.bincount(labels)
    boundaries = np.zeros_like(areas)
    for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
        differs = first != second
        pairs = np.stack([first[differs], second[differs]])
        boundaries += np.bincount(pairs[:, (pairs != IGNORE).all(0)].ravel(), minlength=len(areas))
    components = ndimage.label(is_labeled)[0][is_labeled]
    sums = {}
    for class_id in np.flatnonzero(areas).tolist():
        squared_areas = np.square(np.bincount(components[labels == class_id]), dtype=float).sum()
        sums[class_id] = np.array([areas[class_id], boundaries[class_id], squared_areas])
    return RegionStatistics(math.sqrt(mask.size), sums)


def measure_samples(samples: Sequence[Sample], class_ids: Iterable[int]) -> list[RegionStatistics]:
    """Measure up to `MASKS_PER_CLASS` of the `samples` that show each class, in an order that names do not affect."""
    ordered = sorted(samples, key=lambda sample: sample.photo_digest)
    selected = [sample for class_id in class_ids for sample in filter_by_classes(ordered, [class_id])[:MASKS_PER_CLASS]]
    return [measure_regions(sample.mask()) for sample in dict.fromkeys(selected)]


def compute_region_width(masks: Iterable[RegionStatistics], class_id: int) -> float:
    """Return a class's area over half its boundary; for strokes, which have none, that of squares of their area."""
    area, boundary, squared_areas = np.sum([mask.sums[class_id] for mask in masks if class_id in mask.sums], 0).tolist()
    return min(2 * area / boundary if boundary else math.inf, math.sqrt(squared_areas / area) / 2)


def choose_tile_size(
    masks: Sequence[RegionStatistics], class_ids: Iterable[int], input_size: int, current_tile: int | None = None
) -> TileChoice | None:
    """Choose a tile size at which the network resolves the narrowest class.

    Sizes are `input_size` times a power of √2, so that one more label seldom changes the choice.

    Args:
        masks: The training masks' measurements.
        class_ids: The classes to resolve.
        input_size: The height and width of the network's input.
        current_tile: The tile size that a trained model already has; None for whole images.

    Returns:
        The choice, or None if no mask shows any of the classes.
    """
    shown = [class_id for class_id in class_ids if any(class_id in mask.sums for mask in masks)]
    if not shown:
        return None
    width, class_id = min((compute_region_width(masks, class_id), class_id) for class_id in shown)
    image_size = median(mask.image_size for mask in masks if class_id in mask.sums)
    ideal_size = width * input_size / TARGET_WIDTH
    min_size = max(MIN_TILE_SIZE, input_size / math.sqrt(2), image_size / math.sqrt(MAX_TILES))
    min_exponent = math.ceil(2 * math.log2(min_size / input_size) - 1e-6)
    size = round(input_size * 2 ** (max(round(2 * math.log2(ideal_size / input_size)), min_exponent) / 2))
    current_size = min(image_size, current_tile or image_size)
    is_needed = current_size >= max(MIN_SHORTFALL * ideal_size, MIN_MAGNIFICATION * size)
    return TileChoice(size if is_needed else None, class_id, width)
