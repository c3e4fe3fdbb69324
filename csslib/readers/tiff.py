"""TIFF files: stacks, no-data values, and the band counts and data types that Pillow does not read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csslib.readers.files import DAMAGED, InvalidFileError, validate_image_size

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage, TiffPageSeries

PILLOW_DTYPES = ("bool", "uint8", "uint16", "int16", "int32", "float32")
GDAL_NODATA_TAG = 42113


class TiffStructure(NamedTuple):
    """The images in a file. The defaults describe any file that is not a TIFF."""

    planes: tuple[tuple[int, ...], ...] = ((0,),)  # the plane indices of each image; several if planes are channels
    needs_tifffile: bool = False
    nodata: float | None = None

    @property
    def is_simple(self) -> bool:
        """Whether the file is one plane that Pillow decodes."""
        return self.planes == ((0,),) and not self.needs_tifffile


def read_structure(path: Path) -> TiffStructure:
    """Return the structure of the image file at `path`. Thumbnails and pyramid levels are not images."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return TiffStructure()
    try:
        with path.open("rb") as file:
            is_tiff = file.read(2) in (b"II", b"MM")
        status = path.stat()
    except OSError as error:
        raise InvalidFileError(path, str(error.strerror)) from error
    return _parse_structure(path, (status.st_size, status.st_mtime_ns, status.st_ino)) if is_tiff else TiffStructure()


def list_pages(path: Path) -> list[int | None]:
    """Return the index of each image in the stack at `path`, or [None] for a file of one image."""
    count = len(read_structure(path).planes)
    return list(range(count)) if count > 1 else [None]


def read_plane(path: Path, index: int) -> np.ndarray:
    """Return the H×W×C values of plane `index` of the TIFF at `path`."""
    with _open_tiff(path) as tiff:
        is_contiguous = _is_single_ifd_stack(tiff)
        page = tiff.pages[0 if is_contiguous else index].aspage()
        validate_image_size(page.imagewidth, page.imagelength, path)
        if not _can_decode(page):
            cause = "its compression needs one more package: pip install imagecodecs"
            raise InvalidFileError(path, cause, getattr(page.compression, "name", ""))
        if is_contiguous:
            dtype = np.dtype(page.dtype).newbyteorder("<" if tiff.byteorder == "<" else ">")
            offset = page.dataoffsets[0] + index * page.nbytes
            values = tiff.filehandle.read_array(dtype, page.size, offset).reshape(page.shape)
        else:
            values = page.asarray()
        return np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]


@lru_cache(maxsize=1024)
def _parse_structure(path: Path, file_version: object) -> TiffStructure:
    with _open_tiff(path) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
        first = pages[0]
        nodata_text = first.tags.valueof(GDAL_NODATA_TAG, "").strip()
        nodata = float(nodata_text.replace(",", ".")) if nodata_text else None
        if _is_single_ifd_stack(tiff):
            series = tiff.series[0]
            if series.nbytes > tiff.filehandle.size:
                raise InvalidFileError(path, DAMAGED)
            return TiffStructure(_group_channels(series, list(range(series.size // first.size))), True, nodata)
        if len(pages) == 2 and pages[1].size < first.size / 4:  # a thumbnail that is not marked as one
            pages = [first]
        images: tuple[tuple[int, ...], ...] = tuple((page.index,) for page in pages)
        if len(pages) > 1 and first.axes == "YX" and any("C" in series.axes for series in tiff.series):
            images = ()
            for series in tiff.series:  # ImageJ and OME store each channel as a page
                if not series.keyframe.is_reduced:
                    images += _group_channels(series, [page.index for page in series.pages if page is not None])
        return TiffStructure(images, not all(map(_suits_pillow, pages)), nodata)


def _is_single_ifd_stack(tiff: TiffFile) -> bool:
    """ImageJ writes large stacks as one page header followed by all the planes."""
    return (tiff.is_imagej or tiff.is_shaped) and not tiff.pages.is_multipage and tiff.series[0].is_truncated


def _group_channels(series: TiffPageSeries, plane_indices: list[int]) -> tuple[tuple[int, ...], ...]:
    indices = np.array(plane_indices)[:, None]
    if "C" in series.axes and series.keyframe.axes == "YX":
        axis = series.axes.index("C")
        indices = np.moveaxis(indices.reshape(series.shape[:-2]), axis, -1).reshape(-1, series.shape[axis])
    return tuple(map(tuple, indices.tolist()))


def _suits_pillow(page: TiffPage) -> bool:
    """Pillow is preferred, since it has every common compression built in."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    dtype = np.dtype(page.dtype).name
    if page.samplesperpixel == 1:
        return dtype in PILLOW_DTYPES
    extra = page.extrasamples
    is_color = page.photometric != PHOTOMETRIC.MINISBLACK
    has_alpha = len(extra) == 1 and extra[0] != EXTRASAMPLE.UNSPECIFIED
    if dtype == "uint8" and (has_alpha or is_color and not extra):
        return True
    is_rgb = is_color and len(extra) < 2 and dtype in ("uint8", "uint16") and page.axes == "YXS"
    return is_rgb and not _can_decode(page)


def _can_decode(page: TiffPage) -> bool:
    from tifffile import TIFF

    return page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS


@contextmanager
def _open_tiff(path: Path) -> Iterator[TiffFile]:
    from tifffile import TiffFile

    try:
        with TiffFile(path) as tiff:
            yield tiff
    except InvalidFileError:
        raise
    except Exception as error:  # tifffile and its codecs raise many exception types for a damaged file
        raise InvalidFileError(path, DAMAGED) from error
