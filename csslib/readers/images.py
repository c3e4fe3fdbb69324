"""List and decode images, in the same way for training and prediction."""

import hashlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from csslib.errors import UserError
from csslib.readers import tiff
from csslib.readers.files import (
    MODIFIED,
    SUFFIXES,
    InvalidFileError,
    apply_transpose,
    get_exif_transpose,
    index_by_stem,
    is_hidden,
    is_image,
    list_directory,
    list_image_files,
    open_image,
    validate_image_size,
)

ImageSource = str | Path | Image.Image | np.ndarray
type Bands = Sequence[int] | None  # one or three, counted from 1
BANDS_SELECTED = "csslib bands"  # a key of `Image.info`, so that bands are not selected twice
PERCENTILE_SAMPLE_SIZE = 300_000


class IntensityStats(NamedTuple):
    """The distribution of the values in an image of more than 8 bits."""

    dtype_max: float  # 1 for floats, else 65535
    minimum: float  # -inf if it is the no-data value
    low: float  # percentile 0.05
    high: float  # percentile 99.95
    maximum: float  # inf if it is the no-data value


def read_image(
    source: ImageSource, page: int | None = None, bands: Bands = None, photo_range: Sequence[float] | None = None
) -> Image.Image:
    """Read an image as a viewer shows it.

    Args:
        source: A path, a PIL image, or an H×W or H×W×C array.
        page: The index of the image in a TIFF stack.
        bands: The bands to use as red, green and blue, from 1; the first three by default.
        photo_range: The values of black and white in an image of more than 8 bits; inferred by default.

    Returns:
        An 8-bit RGB image, with its EXIF orientation applied.
    """
    nodata = None
    if isinstance(source, str | Path):
        name = str(source)
        path = Path(source).expanduser()
        nodata = tiff.read_structure(path).nodata
        source = decode_image(path, page)
    elif isinstance(source, np.ndarray):
        name = "The array"
        source = _validate_array(source, photo_range)
    elif isinstance(source, Image.Image):
        name = "The image"
        validate_image_size(*source.size, name)
        source = apply_transpose(source, get_exif_transpose(source))
    else:
        raise UserError(f"An image is a path, a PIL image or a numpy array, not {type(source).__name__}.")
    if isinstance(source, Image.Image):
        if source.mode == "P":
            source = source.convert("RGBA")  # a palette may hold transparency
        if not has_high_bit_depth(source) and (not bands or BANDS_SELECTED in source.info):
            return source if source.mode == "RGB" else source.convert("RGB")
    values = select_bands(to_band_array(source), bands, name)
    if values.dtype != np.uint8:
        values = _scale_to_uint8(values, *_resolve_range(values, photo_range, nodata))
    image = Image.fromarray(values if values.shape[2] == 3 else values[..., 0]).convert("RGB")
    image.info[BANDS_SELECTED] = True
    return image


def decode_image(path: Path, page: int | None = None) -> Image.Image | np.ndarray:
    """Return the stored values of `page` of `path`, upright: as an H×W×C array if no PIL mode can hold them."""
    structure = tiff.read_structure(path)
    if page is None and len(structure.planes) > 1:
        raise InvalidFileError(path, f"a stack of {len(structure.planes):,} pages, where one image is needed")
    if (page or 0) >= len(structure.planes):
        raise InvalidFileError(path, MODIFIED)
    read_plane = tiff.read_plane if structure.needs_tifffile else _read_with_pillow
    channels = [read_plane(path, index) for index in structure.planes[page or 0]]
    return channels[0] if len(channels) == 1 else np.dstack(list(map(to_band_array, channels)))


def to_band_array(image: Image.Image | np.ndarray) -> np.ndarray:
    """Return the H×W×C values of `image`. Palette indices become their colors."""
    if isinstance(image, Image.Image) and image.mode == "P":
        image = image.convert("RGBA")
    return np.atleast_3d(np.asarray(image))


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` has over 8 bits a band. Call it before loading: Pillow loads 16-bit color as 8-bit."""
    return image.mode.startswith(("I", "F")) or _is_16_bit_color(image)


def select_bands(values: np.ndarray, bands: Bands, name: object) -> np.ndarray:
    """Return the `bands` of H×W×C `values`, as H×W×3 or H×W×1. `name` identifies the image in errors."""
    count = values.shape[2]
    if not bands:
        return values[..., : 3 if count >= 3 else 1]
    if max(bands) > count:
        raise InvalidFileError(name, f"bands names band {max(bands)}, which this image lacks", f"it has {count}")
    return values[..., [band - 1 for band in bands]]


def compute_intensity_stats(values: np.ndarray, nodata: float | None = None) -> IntensityStats:
    """Summarize `values` without NaN and `nodata`. Percentiles omit the extremes, which often mean no data."""
    is_float = values.dtype.kind == "f"
    dtype_max = 1 if is_float else 65535
    values = values[np.isfinite(values)] if is_float else values.ravel()
    extremes = [float(values.min()), float(values.max())] if values.size else [0, 0]
    sampled = values[:: values.size // PERCENTILE_SAMPLE_SIZE * 3 + 1].astype(np.float64)  # the stride meets every band
    inner = sampled[(sampled > extremes[0]) & (sampled < extremes[1])]
    valid = [value for value in extremes if nodata is None or not math.isclose(value, nodata, rel_tol=1e-6)]
    if not valid:  # neutral in `infer_intensity_range`
        return IntensityStats(dtype_max, math.inf, math.inf, -math.inf, -math.inf)
    low, high = np.percentile(inner if inner.size else valid, [0.05, 99.95], method="nearest").tolist()
    minimum = extremes[0] if extremes[0] in valid else -math.inf
    maximum = extremes[1] if extremes[1] in valid else math.inf
    return IntensityStats(dtype_max, minimum, low, high, maximum)


def infer_intensity_range(stats: Sequence[IntensityStats]) -> tuple[float, float]:
    """Return black and white for images with these `stats`: their data type's if they span a quarter of it."""
    dtype_max = max(item.dtype_max for item in stats)
    minimum = min(item.minimum for item in stats)
    low = min(item.low for item in stats)
    high = max(item.high for item in stats)
    maximum = max(item.maximum for item in stats)
    if low > high:  # every value is the no-data value
        return 0, dtype_max
    outlier_distance = 3 * (high - low) or sys.float_info.max  # hot pixels lie beyond it
    black = minimum if low - minimum <= outlier_distance else low
    white = maximum if maximum - high <= outlier_distance else high
    if black > -0.001 and white < dtype_max + 0.001 and (white - black >= dtype_max / 4 or white == black):
        return 0, dtype_max
    return black, white if white > black else black + 1


def compute_file_digest(path: Path) -> bytes:
    """Return the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def find_images(directory: str | Path) -> list[Path]:
    """Return the images directly in `directory`, by name. It is an error if there are none, or two share a stem."""
    problems: list[InvalidFileError] = []
    images = index_by_stem(((path.stem, path) for path in list_image_files(Path(directory).expanduser())), problems)
    if problems:
        raise UserError("\n".join(map(str, problems)))
    if not images:
        raise UserError(f"{directory} holds no images ({', '.join(SUFFIXES)}).")
    return list(images.values())


class ImageListing(NamedTuple):
    """The result of `list_images`."""

    images: list[Path]
    skipped: dict[Path, str]  # path: reason


def list_images(directory: str | Path, exclude: Sequence[Path] = ()) -> ImageListing:
    """List the images under a directory, at any depth, and every other file with the reason for skipping it.

    Files are selected by suffix and are not opened. Hidden and system files (.DS_Store, __MACOSX) are in neither list.

    Args:
        directory: The root of the search. Every returned path starts with it.
        exclude: Subdirectories that are neither searched nor reported, such as an output directory.

    Returns:
        The images in path order, and the skipped paths. Two images in one directory may have the same stem.
    """
    root = Path(directory).expanduser()
    excluded = {path.resolve() for path in exclude}
    listing = ImageListing([], {})

    def visit_directory(current: Path, ancestors: set[Path]) -> None:
        for path in list_directory(current):
            if is_hidden(path) or path.resolve() in excluded:
                continue
            if not path.is_dir():
                if is_image(path):
                    listing.images.append(path)
                else:
                    listing.skipped[path] = "the suffix is not that of a supported image format"
            elif path.resolve() in ancestors:
                listing.skipped[path] = "a link to a directory that contains it"
            else:
                try:
                    visit_directory(path, ancestors | {path.resolve()})
                except InvalidFileError as error:
                    listing.skipped[path] = error.cause

    visit_directory(root, {root.resolve()})
    return listing


def _resolve_range(values: np.ndarray, requested: Sequence[float] | None, nodata: float | None) -> Sequence[float]:
    """Return `requested`, unless it is meant for another data type: integer counts against fractions of 1."""
    if values.dtype == bool:
        return 0, 1
    if requested and values.dtype.kind == "f":
        is_for_counts = requested[1] - requested[0] > 100 and values.min() >= 0 and 0 < values.max() <= 1
        return (0, 1) if is_for_counts else requested
    if requested and (requested[1] > 1 or requested[0] < 0 or values.max() <= 1):
        return requested
    return infer_intensity_range([compute_intensity_stats(values, nodata)])


def _scale_to_uint8(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map `black` and NaN to 0, and `white` to 255."""
    scaled = (np.clip(values.astype(np.float32), black, white) - np.float32(black)) * np.float32(255 / (white - black))
    return np.rint(np.nan_to_num(scaled, copy=False)).astype(np.uint8)


def _read_with_pillow(path: Path, index: int) -> Image.Image | np.ndarray:
    with open_image(path, index) as image:
        is_16_bit = _is_16_bit_color(image)
        transpose = get_exif_transpose(image)
        upright = apply_transpose(image, transpose)
    if not is_16_bit:
        return upright
    with open_image(path, index) as low:  # Pillow keeps each value's high byte; with the order swapped, its low byte
        low.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in low.tile]  # type: ignore[attr-defined]
        return np.asarray(upright).astype(np.uint16) << 8 | np.asarray(apply_transpose(low, transpose))


def _get_raw_mode(decoder_args: Any) -> str:
    return str(decoder_args[0] if isinstance(decoder_args, tuple) else decoder_args)


def _is_16_bit_color(image: Image.Image) -> bool:
    modes = (_get_raw_mode(tile.args) for tile in getattr(image, "tile", ()))
    return any(mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16") for mode in modes)


def _swap_byte_order(decoder_args: Any) -> Any:
    mode = _get_raw_mode(decoder_args)
    mode = mode[:-1] + ("L" if mode[-1] == "B" or mode[-1] == "N" and sys.byteorder == "big" else "B")
    return (mode, *decoder_args[1:]) if isinstance(decoder_args, tuple) else mode


def _validate_array(array: np.ndarray, photo_range: Sequence[float] | None) -> np.ndarray:
    """Without `photo_range`, floats must lie in 0..1, and integers other than uint16 in 0..255."""
    has_channels_last = array.ndim == 3 and (array.shape[2] <= 4 or array.shape[2] < min(array.shape[:2]))
    if array.dtype.kind not in "buif" or not (array.ndim == 2 or has_channels_last):
        detail = f"{array.dtype} {array.shape}"
        raise InvalidFileError("The array", "an image is H×W or H×W×C numbers, with channels last", detail)
    validate_image_size(array.shape[1], array.shape[0], "The array")
    if photo_range or array.dtype.name in ("uint8", "uint16"):
        return array
    white = 1 if array.dtype.kind in "bf" else 255
    minimum = float(array.min())
    maximum = float(array.max())
    if not (minimum > -0.001 and maximum < white + 0.001):  # allows for rounding, and catches NaN
        raise InvalidFileError(
            "The array", f"{array.dtype} values must lie in 0..{white}", f"{minimum:g} to {maximum:g}"
        )
    return _scale_to_uint8(array, 0, white)
