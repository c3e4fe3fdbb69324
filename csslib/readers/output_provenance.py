"""Provenance stamps in the files that csslib writes for a user: each file's input, and whether it was modified."""

import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from csslib.errors import UserError
from csslib.readers import tiff
from csslib.readers.files import InvalidFileError, open_image

PREDICTION = "csslib prediction"
CONTACT_SHEET = "csslib contact sheet"
MODEL = "csslib model"
MAX_LISTED_FILES = 10
_BLANK_DIGEST = "0" * 64
_STAMP_PATTERN = r"(csslib [a-z ]+ of [0-9a-f]{64}), sha256 ([0-9a-f]{64})"
_TIFF_DESCRIPTION_TAG = 270


def format_origin(file_type: str, input_digest: bytes) -> str:
    """Return the start of a stamp: the `file_type`, such as PREDICTION, and the SHA-256 of the file's input."""
    return f"{file_type} of {input_digest.hex()}"


def format_stamp(file_origin: str, image: Image.Image | np.ndarray | None = None) -> str:
    """Return the comment for a losslessly stored `image`; with no image, a blank one for `seal_content` to complete."""
    return f"{file_origin}, sha256 {_BLANK_DIGEST if image is None else _compute_pixel_digest(image)}"


def build_png_options(file_origin: str, image: Image.Image) -> dict[str, Any]:
    """Return the keyword arguments with which Pillow saves `image` as a PNG stamped with `file_origin`."""
    info = PngImagePlugin.PngInfo()
    info.add_text("comment", format_stamp(file_origin, image))
    return {"format": "PNG", "pnginfo": info}


def seal_content(content: bytes) -> bytes:
    """Return a file's `content` with its own digest written into its blank stamp."""
    digest = hashlib.sha256(content).hexdigest()
    return content.replace(f"sha256 {_BLANK_DIGEST}".encode(), f"sha256 {digest}".encode(), 1)


def read_comment(image: Image.Image) -> str:
    """Return the comment of `image`, a PNG or a TIFF page."""
    return str(image.info.get("comment") or getattr(image, "tag_v2", {}).get(_TIFF_DESCRIPTION_TAG, ""))


def is_unmodified(image: Image.Image) -> bool:
    """Return whether `image` has the pixels that it was stamped with. Editors keep the comment when they save."""
    match = re.fullmatch(_STAMP_PATTERN, read_comment(image))
    return bool(match and match[2] == _compute_pixel_digest(image))


def is_unmodified_annotation_file(path: Path) -> bool:
    """Return whether the COCO or labelme file at `path` is exactly as `predict` wrote it."""
    status = path.stat()
    return _is_sealed_prediction(path, (status.st_size, status.st_mtime_ns))


@lru_cache(16)  # one COCO file labels many images
def _is_sealed_prediction(path: Path, file_version: tuple[int, int]) -> bool:
    (entry,) = _read_stamps(path)
    return bool(entry and entry[0].startswith(PREDICTION) and entry[1])


def validate_replaceable(targets: Mapping[Path, str]) -> None:
    """Raise a UserError unless each file of `targets`, {path: origin}, is absent, or unmodified and of that origin."""
    conflicts = [f"  {path} {cause}" for path, expected in targets.items() if (cause := _find_conflict(path, expected))]
    if conflicts:
        heading = "Nothing was written, since files would be lost."
        advice = "Write somewhere else, or give --overwrite (in Python, overwrite=True)."
        remainder = [f"  and {len(conflicts) - MAX_LISTED_FILES:,} more"] * (len(conflicts) > MAX_LISTED_FILES)
        raise UserError("\n".join([f"{heading} {advice}", *conflicts[:MAX_LISTED_FILES], *remainder]))


def _find_conflict(path: Path, expected_origin: str) -> str | None:
    if not path.exists():
        return None
    try:
        stamps = _read_stamps(path)
    except (InvalidFileError, OSError):
        stamps = [None]
    for entry in stamps:
        if entry is None:
            return "exists, and has no csslib stamp"
        actual_origin, is_unmodified = entry
        if not is_unmodified:
            return "has been changed since csslib wrote it"
        if actual_origin != expected_origin:
            return "was made from another input"
    return None


def _read_stamps(path: Path) -> list[tuple[str, bool] | None]:
    """Return, for the file or for each of its pages, its origin and whether it is unmodified."""
    if path.suffix.lower() not in (".png", ".tif"):
        content = path.read_bytes()
        seal = re.search(_STAMP_PATTERN.encode(), content)
        return [
            seal and (seal[1].decode(), seal_content(content.replace(seal[2], _BLANK_DIGEST.encode(), 1)) == content)
        ]
    stamps = []
    for page in tiff.list_pages(path):
        with open_image(path, page or 0) as image:
            match = re.fullmatch(_STAMP_PATTERN, read_comment(image))
            stamps.append(match and (match[1], is_unmodified(image)))
    return stamps


def _compute_pixel_digest(image: Image.Image | np.ndarray) -> str:
    values = np.asarray(image)
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()
