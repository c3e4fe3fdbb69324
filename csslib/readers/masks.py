"""Decode a mask file to its stored values, before they are mapped to classes."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from csslib.readers import output_provenance, tiff
from csslib.readers.files import (
    InvalidFileError,
    apply_transpose,
    get_exif_transpose,
    open_image,
    reject_lfs_pointer,
    validate_image_size,
)
from csslib.readers.images import decode_image, to_band_array

WHITE = 0xFFFFFF  # a color is one integer, 0xRRGGBB
GRAY = 0x010101  # times a gray level gives its color
TRANSPARENT_VALUE = -1  # of a pixel that an alpha channel makes transparent, whatever its color
NODATA_VALUE = -2  # replaces a no-data value that int32 may not hold, such as NaN
JPEG_ERROR = (
    "JPEG compression alters a mask's labels, unless it is black and white with one class; export it again as PNG"
)


def open_mask(path: Path, page: int | None = None) -> Image.Image:
    """Decode a mask file.

    Args:
        path: An image file, or one of SBD's .mat files.
        page: The index of the mask in a TIFF stack.

    Returns:
        The mask with its EXIF orientation applied; a JPEG is gray. Its `info` may hold "comment", "nodata",
        "is_jpeg" and "has_orientation".
    """
    if path.suffix == ".mat":
        return _open_sbd_mask(path)
    structure = tiff.read_structure(path)
    planes = structure.planes[min(page or 0, len(structure.planes) - 1)]
    if structure.needs_tifffile or len(planes) > 1:
        return _convert_array(to_band_array(decode_image(path, page)), structure.nodata, path)
    with open_image(path, planes[0]) as image:
        transpose = get_exif_transpose(image)
        mask = apply_transpose(image, transpose)
        comment = output_provenance.read_comment(image)
        is_jpeg = image.format in ("JPEG", "MPO")
        is_min_white = image.format == "TIFF" and not image.getexif().get(ExifTags.Base.PhotometricInterpretation)
    if mask.mode == "F":
        return _convert_array(to_band_array(mask), structure.nodata, path)
    if is_min_white and mask.mode in ("1", "L"):  # Pillow inverts these for display, but labels are the stored values
        mask = ImageOps.invert(mask)
    if is_jpeg:
        if is_color(mask) and np.mean(np.ptp(np.asarray(mask.convert("RGB"))[::2, ::2], axis=2) > 48) > 0.001:
            raise InvalidFileError(path, JPEG_ERROR)
        mask = mask.convert("L")
    mask.info |= {"comment": comment, "is_jpeg": is_jpeg, "has_orientation": transpose is not None}
    if structure.nodata is not None:
        mask.info["nodata"] = structure.nodata * (GRAY if is_color(mask) else 1)
    return mask


def is_color(mask: Image.Image) -> bool:
    """Return whether the pixels of `mask` are colors, rather than ids or palette indices."""
    return len(mask.getbands()) > 2


def is_prediction(mask: Image.Image) -> bool:
    """Return whether `csslib predict` wrote `mask`, which may have been edited since."""
    return mask.info.get("comment", "").startswith(output_provenance.PREDICTION)


def to_value_array(mask: Image.Image) -> np.ndarray:
    """Return the H×W palette indices, gray levels or colors of `mask`, and `TRANSPARENT_VALUE` below half opacity."""
    if is_color(mask):
        pixels = np.frombuffer(mask.convert("RGB").tobytes("raw", "BGRX"), "<i4")
        values = pixels.reshape(mask.height, mask.width) & WHITE
    else:
        values = np.asarray(mask.getchannel(0) if mask.mode in ("LA", "PA") else mask)
    if _has_alpha(mask):
        alpha = np.asarray(mask.getchannel("A"))
        return np.where(alpha > alpha.max() // 2, values, np.int32(TRANSPARENT_VALUE)).astype(np.int32)
    return values if values.dtype == np.uint8 else values.astype(np.int32, copy=False)


def find_transparent_values(mask: Image.Image, values: list[int]) -> list[int]:
    """Return those of `values` that are transparent in `mask`, by its alpha channel or its transparency chunk."""
    transparency = mask.info.get("transparency")
    if isinstance(transparency, bytes):  # an opacity for each palette index
        return [value for value in values if transparency[value : value + 1] == b"\0"]
    if isinstance(transparency, tuple):  # one color
        transparency = int.from_bytes(channel % 256 for channel in transparency)
    return [value for value in values if value == (TRANSPARENT_VALUE if mask.mode in ("RGBA", "LA") else transparency)]


def get_colors(mask: Image.Image, values: list[int]) -> list[int]:
    """Return the display color of each of the `values` of `mask`."""
    if is_color(mask):
        return values
    if palette := mask.getpalette():
        return [int.from_bytes(palette[3 * value : 3 * value + 3]) for value in values]
    return [value * (WHITE if mask.mode == "1" else GRAY) for value in values]


def to_gray_levels(colors: list[int]) -> list[int] | None:
    """Return the gray level of each of `colors`, or None if one is not gray."""
    return None if any(color % GRAY for color in colors) else [color // GRAY for color in colors]


def is_interpolated(values: np.ndarray) -> bool:
    """Return whether H×W `values` have the ramps between labels that smooth resizing leaves."""
    rows = values[:: max(1, len(values) // 64)].astype(np.int32)
    slopes = np.sign(np.diff(rows))
    on_ramp = rows[:, 1:-1][slopes[:, 1:] * slopes[:, :-1] > 0]
    step_count = np.count_nonzero(slopes)
    if step_count > slopes.size / 2 or len(on_ramp) <= max(20, step_count / 4):  # noise, or mostly sharp edges
        return False
    ramp_values, counts = np.unique(on_ramp, return_counts=True)
    ordered = np.sort(rows, axis=None)
    totals = np.searchsorted(ordered, ramp_values, "right") - np.searchsorted(ordered, ramp_values)
    return bool(np.count_nonzero(counts > totals / 2) > 2)  # real classes have interiors, however many edges


def is_black_and_white(values: np.ndarray) -> bool:
    """Return whether H×W gray `values` have mid-grays only along edges; a third class would have flat regions."""
    row_indices = np.arange(0, len(values) - 1, max(1, len(values) // 128))
    rows = values[row_indices].astype(np.int32)
    next_rows = values[row_indices + 1]
    is_gray = (rows >= 32) & (rows < 224)
    is_flat = is_gray[:, 1:] & (abs(np.diff(rows)) < 3) & (abs(rows - next_rows)[:, 1:] < 3)
    return bool(is_flat.sum() <= max(4, is_gray.sum() / 4) and is_gray.sum() <= is_gray.size / 2)


def is_plausible_mask(path: Path) -> bool:
    """Return whether the image at `path` has few values, and is neither an overlay nor an unedited prediction."""
    try:
        mask = open_mask(path)
    except InvalidFileError:
        return False
    counts = np.sort(np.unique(to_value_array(mask), return_counts=True)[1])
    has_few_values = bool(counts[-32:].sum() > 0.9 * counts.sum())
    return (
        has_few_values and not (is_prediction(mask) and output_provenance.is_unmodified(mask)) and not _has_alpha(mask)
    )


def _has_alpha(mask: Image.Image) -> bool:
    return mask.mode in ("RGBA", "LA") and mask.getchannel("A").getextrema() != (255, 255)


def _convert_array(values: np.ndarray, nodata: float | None, path: Path) -> Image.Image:
    if values.shape[2] > 1:
        raise InvalidFileError(path, "a mask with a band for each class; merge them into one band of class ids")
    if nodata is not None and not abs(nodata) < 2**31:
        values = np.where(np.isclose(values, nodata, equal_nan=True), np.int32(NODATA_VALUE), values)
        nodata = NODATA_VALUE
    if np.any(values % 1):
        raise InvalidFileError(path, "a mask with fractions, as smooth resizing leaves; class ids are integers")
    mask = Image.fromarray(values[..., 0].astype(np.int32))
    mask.info["nodata"] = nodata
    return mask


def _open_sbd_mask(path: Path) -> Image.Image:
    from scipy.io import loadmat  # slow to import, and only SBD needs it

    reject_lfs_pointer(path)
    try:
        mask = Image.fromarray(loadmat(path)["GTcls"][0]["Segmentation"][0])
    except Exception as error:  # scipy raises many exception types for a damaged file
        raise InvalidFileError(path, "truncated, or not one of SBD's class masks") from error
    validate_image_size(*mask.size, path)
    return mask
