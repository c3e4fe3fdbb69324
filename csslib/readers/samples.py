"""Scan every pair once before training, and read it again on demand."""

import hashlib
import os
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import batched, chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from csslib.data.dataset import IGNORE, MAX_CLASSES
from csslib.readers import masks, output_provenance, tiff
from csslib.readers.files import (
    EXIF_TRANSPOSES,
    MODIFIED,
    Diagnostics,
    InvalidFileError,
    Size,
    Transpose,
    apply_transpose,
    get_exif_transpose,
    open_image,
    read_embedded_image,
)
from csslib.readers.images import (
    IntensityStats,
    compute_file_digest,
    compute_intensity_stats,
    decode_image,
    has_high_bit_depth,
    read_image,
    select_bands,
    to_band_array,
)
from csslib.readers.layouts import Pair
from csslib.readers.rasterization import rasterize_annotation

type Bands = tuple[int, ...] | None

MTIME_RESOLUTION_SECONDS = 2.0  # of the coarsest file systems: a younger file could change and keep its time
MAX_INSTANCES = 20_000  # in a mask that numbers them
PAIRS_PER_TASK = 16
AXIS_SWAPPING_TRANSPOSES = [EXIF_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)]
INTERPOLATION_ERROR = (
    "labels blend into each other, as after smooth resizing or JPEG; resize masks with nearest-neighbor only"
)
TOO_MANY_VALUES = f"over {MAX_CLASSES:,} {{}}: an image, or a mask after JPEG or smooth resizing"
_UNKNOWN_ID = IGNORE - 1


def load_mask(pair: Pair) -> Image.Image:
    """Return the mask file of `pair`, or its rasterized annotation."""
    if pair.annotation:
        return rasterize_annotation(pair.annotation, pair.mask, pair.photo)
    return masks.open_mask(pair.mask, pair.page)


@dataclass(frozen=True, slots=True)
class FileSample:
    """A `Sample` that reads its files on demand."""

    pair: Pair
    digest: bytes  # of both files, and of any image options that change how they are read
    photo_digest: bytes
    image_transpose: Transpose
    mask_transpose: Transpose
    values: tuple[int, ...]  # those that the mask stores, ascending
    class_ids: tuple[int, ...]  # of each value
    counts: tuple[int, ...]  # of each value's pixels
    bands: Bands = None
    photo_range: tuple[float, ...] | None = None
    is_uncorrected: bool = False  # whether the mask is an unedited prediction of csslib

    def __hash__(self) -> int:
        return hash((self.pair.name, self.digest))

    @property
    def name(self) -> str:
        return self.pair.name

    @property
    def pixels(self) -> dict[int, int]:
        pixels: dict[int, int] = {}
        for class_id, count in zip(self.class_ids, self.counts, strict=True):
            if class_id != IGNORE:
                pixels[class_id] = pixels.get(class_id, 0) + count
        return pixels

    def photo(self) -> Image.Image:
        return read_image(self.pair.photo, self.pair.page, self.bands, self.photo_range)

    def mask(self) -> np.ndarray:
        stored = masks.to_value_array(apply_transpose(load_mask(self.pair), self.mask_transpose))
        if stored.dtype == np.uint8 and self.values[-1] < 256:
            lookup_table = np.full(256, _UNKNOWN_ID, np.int32)
            lookup_table[list(self.values)] = self.class_ids
            mask = lookup_table.take(stored)
        else:
            values = np.array(self.values, np.int32)
            indices = np.searchsorted(values[:-1], stored)
            mask = np.where(values[indices] == stored, np.array(self.class_ids, np.int32)[indices], _UNKNOWN_ID)
        if mask.min() == _UNKNOWN_ID:
            raise InvalidFileError(self.pair.mask, MODIFIED)
        return mask


class ImageInfo(NamedTuple):
    """The properties of a readable image."""

    stored_size: Size
    transpose: Transpose
    band_count: int  # 3 for any ordinary gray or color image
    stats: IntensityStats | None  # None for 8 bits

    @property
    def size(self) -> Size:
        """The size after `transpose`."""
        return self.stored_size[::-1] if self.transpose in AXIS_SWAPPING_TRANSPOSES else self.stored_size


@dataclass(frozen=True, slots=True)
class Scan:
    """The content of a readable pair. `values`, `counts`, `colors` and `ids` are parallel, by ascending value."""

    pair: Pair
    digest: bytes
    image_digest: bytes
    image: ImageInfo
    mask_transpose: Transpose
    values: list[int]
    counts: list[int]
    colors: list[int]
    ids: list[int] | None  # None if only a color table can give them
    is_upright: bool = False  # whether the mask is known to match the image after its EXIF orientation
    error: str = ""  # why the values are not class ids, unless the data set has one class
    is_black_and_white: bool = False
    is_jpeg: bool = False
    is_palette: bool = False
    is_prediction: bool = False
    is_uncorrected: bool = False
    nodata: float | None = None
    transparent: Sequence[int] = ()  # some of `values`
    dropped: Sequence[tuple[int, int]] = ()  # the value and pixel count of what `drop_values` removed

    def drop_values(self, values: Collection[float]) -> "Scan":
        """Return the scan without `values`, whose pixels are then ignored."""
        is_kept = [value not in values for value in self.values]
        if all(is_kept):
            return self
        return replace(
            self,
            values=list(compress(self.values, is_kept)),
            counts=list(compress(self.counts, is_kept)),
            colors=list(compress(self.colors, is_kept)),
            ids=self.ids and list(compress(self.ids, is_kept)),
            transparent=[value for value in self.transparent if value not in values],
            dropped=[
                *self.dropped,
                *(item for item in zip(self.values, self.counts, strict=True) if item[0] in values),
            ],
        )


def scan_pairs(pairs: Sequence[Pair], diagnostics: Diagnostics, bands: Bands = None) -> list[Scan]:
    """Read every pair, on several threads. Files that are unchanged since an earlier call are not read again.

    Args:
        pairs: The pairs to read.
        diagnostics: Receives the errors of unreadable pairs.
        bands: The user's option.

    Returns:
        The scans of the readable pairs, in order, with one for each page of a stack.
    """

    def scan_batch(batch: Sequence[Pair]) -> list[Scan | InvalidFileError]:
        return [result for pair in batch for result in _scan_or_collect_errors(pair, bands)]

    with ThreadPoolExecutor(min(8, os.process_cpu_count() or 1)) as pool:
        results = list(chain.from_iterable(pool.map(scan_batch, batched(pairs, PAIRS_PER_TASK, strict=False))))
    diagnostics.problems += [result for result in results if isinstance(result, InvalidFileError)]
    return [result for result in results if isinstance(result, Scan)]


def infer_mask_orientation(scans: list[Scan]) -> list[Scan]:
    """Resolve the masks of `scans` that fit their image both before and after its EXIF orientation.

    They are taken to be in stored pixels if most masks whose size tells are.
    """
    votes = [
        scan.mask_transpose is not None
        for scan in scans
        if scan.image.size != scan.image.stored_size and not scan.is_upright
    ]
    if sum(votes) <= len(votes) / 2:
        return scans
    return [
        replace(scan, mask_transpose=scan.image.transpose, digest=hashlib.sha256(scan.digest + b"stored").digest())
        if scan.image.transpose is not None and scan.image.size == scan.image.stored_size and not scan.is_upright
        else scan
        for scan in scans
    ]


class _PairErrors(Exception):
    """Carries a pair's errors past the cache, which must not store them."""


def _copy_error(error: InvalidFileError) -> InvalidFileError:
    """Drop the traceback, which would keep decoded pixels alive."""
    return InvalidFileError(error.file, error.cause, error.detail)


def _scan_or_collect_errors(pair: Pair, bands: Bands) -> Sequence[Scan | InvalidFileError]:
    try:
        files = pair.photo.stat(), pair.mask.stat()
        if any(abs(time.time() - file.st_mtime) < MTIME_RESOLUTION_SECONDS for file in files):
            return _scan_pair.__wrapped__(pair, bands, None)
        return _scan_pair(pair, bands, tuple((f.st_size, f.st_mtime_ns, f.st_ctime_ns, f.st_ino) for f in files))
    except OSError as error:
        return [InvalidFileError(error.filename, str(error.strerror))]
    except InvalidFileError as error:
        return [_copy_error(error)]
    except _PairErrors as errors:
        return errors.args


@lru_cache(maxsize=65536)
def _scan_pair(pair: Pair, bands: Bands, file_versions: object) -> list[Scan]:
    pages = tiff.list_pages(pair.photo)
    mask_pages = [None] if pair.annotation else tiff.list_pages(pair.mask)
    if pages != mask_pages:
        cause = "a stack needs a mask for each page; save the labeled pages as separate images"
        raise InvalidFileError(pair.mask, cause, f"{len(mask_pages)} pages, its image {len(pages)}")
    is_embedded = pair.photo.suffix.lower() == ".json"
    image_digest = (
        hashlib.sha256(read_embedded_image(pair.photo)).digest() if is_embedded else compute_file_digest(pair.photo)
    )
    mask_digest = pair.annotation.digest if pair.annotation else compute_file_digest(pair.mask)
    scans = []
    for page in pages:
        name = pair.name if page is None else f"{pair.name}/{page + 1:04}"
        page_digest = image_digest if page is None else hashlib.sha256(image_digest + page.to_bytes(4)).digest()
        scans.append(_scan_page(pair._replace(name=name, page=page), bands, page_digest, mask_digest))
    return scans


def _scan_page(pair: Pair, bands: Bands, image_digest: bytes, mask_digest: bytes) -> Scan:
    errors = []
    try:
        image = _inspect_image(pair.photo, pair.page, bands)
    except InvalidFileError as error:
        if pair.annotation:
            raise
        errors.append(_copy_error(error))
    if annotation := pair.annotation:
        if not annotation.size:
            annotation = annotation._replace(size=image.size, is_upright=True)
        elif annotation.is_upright and annotation.size == image.stored_size != image.size:
            annotation = annotation.scale_polygons(image.size)  # Label Studio scales the view by the stored size
            mask_digest = annotation.digest
        pair = pair._replace(annotation=annotation)
    try:
        mask = load_mask(pair)
        values, counts = _count_values(mask, pair.mask)
    except InvalidFileError as error:
        errors.append(_copy_error(error))
    if errors:
        raise _PairErrors(*errors)
    if mask.size not in (image.size, image.stored_size):
        sizes = "{}×{}, its image {}×{}".format(*mask.size, *image.size)
        if annotation:
            cause = "the image was labeled at another size; use the images that were labeled"
            raise InvalidFileError(pair.mask, cause, f"{pair.photo.name}: {sizes}")
        raise InvalidFileError(pair.mask, "the mask's size is not its image's", sizes)
    digest = hashlib.sha256(image_digest + mask_digest).digest()
    mask_transpose = None if mask.size == image.size else image.transpose
    visible = [max(value, 0) for value in values] if mask.mode in ("RGBA", "LA") else values  # transparent as black
    ids = masks.to_gray_levels(visible) if masks.is_color(mask) else visible
    scan = Scan(pair, digest, image_digest, image, mask_transpose, values, counts, masks.get_colors(mask, visible), ids)
    if not annotation:
        return _add_mask_properties(scan, mask)
    is_uncorrected = pair.mask.suffix == ".json" and output_provenance.is_unmodified_annotation_file(pair.mask)
    return replace(scan, is_upright=annotation.is_upright, is_uncorrected=is_uncorrected)


def _add_mask_properties(scan: Scan, mask: Image.Image) -> Scan:
    stored = masks.to_value_array(mask)
    is_jpeg = mask.info.get("is_jpeg", False)
    error = masks.JPEG_ERROR if is_jpeg else INTERPOLATION_ERROR if masks.is_interpolated(stored) else ""
    is_gray = scan.ids is not None and scan.ids[0] >= 0 and scan.ids[-1] < 256
    has_mid_grays = any(32 <= id_ < 224 for id_ in scan.ids or ())
    is_prediction = masks.is_prediction(mask)
    return replace(
        scan,
        is_upright=is_prediction or mask.info.get("has_orientation", False),
        error=TOO_MANY_VALUES.format("values") if len(scan.values) > MAX_CLASSES + 1 else error,
        is_black_and_white=is_gray and (not has_mid_grays or masks.is_black_and_white(stored & 255)),
        is_jpeg=is_jpeg,
        is_palette=mask.mode in ("P", "PA"),
        is_prediction=is_prediction,
        is_uncorrected=is_prediction and output_provenance.is_unmodified(mask),
        nodata=mask.info.get("nodata"),
        transparent=masks.find_transparent_values(mask, scan.values),
    )


def _inspect_image(path: Path, page: int | None, bands: Bands) -> ImageInfo:
    info = None
    structure = tiff.read_structure(path)
    if structure.is_simple:
        with open_image(path) as image:
            size = image.size
            needs_values = bands or has_high_bit_depth(image)
            band_count = 4 if (image.format, image.mode) == ("TIFF", "RGBA") else 3  # the fourth is often infrared
            image.draft("L", (1, 1))  # a JPEG is still read to its end, but decoded at an eighth of its size
            transpose = get_exif_transpose(image)
            info = ImageInfo(image.size if image.format == "TIFF" else size, transpose, band_count, None)
        if not needs_values:
            return info
    values = to_band_array(decode_image(path, page))
    selected = select_bands(values, bands, path)
    stats = None if selected.dtype.name in ("uint8", "bool") else compute_intensity_stats(selected, structure.nodata)
    if info:
        return info._replace(stats=stats)
    return ImageInfo((values.shape[1], values.shape[0]), None, values.shape[2] if values.shape[2] > 1 else 3, stats)


def _count_values(mask: Image.Image, path: Path) -> tuple[list[int], list[int]]:
    if mask.mode in ("P", "L"):  # Pillow counts several times faster than numpy
        histogram = {value: count for value, count in enumerate(mask.histogram()) if count}
        return list(histogram), list(histogram.values())
    values, counts = np.unique(masks.to_value_array(mask), return_counts=True)
    if len(values) > (MAX_CLASSES + 1 if masks.is_color(mask) else MAX_INSTANCES):
        raise InvalidFileError(path, TOO_MANY_VALUES.format("colors" if masks.is_color(mask) else "values"))
    return values.tolist(), counts.tolist()
