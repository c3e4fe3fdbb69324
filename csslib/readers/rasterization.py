"""The shapes of an annotation file, and their rasterization into a mask."""

import hashlib
import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from csslib.readers.files import MAX_POINTS, TOO_MANY_POINTS, InvalidFileError, Size, validate_image_size

UNCOVERED_LABEL = ""  # of the area under no shape
IGNORE_LABEL = "__ignore__"
MAX_OVERSHOOT = 0.25  # of the image's width or height; a shape is clipped up to this far outside it
MAX_PERIMETER = 1_000_000  # pixels; pycocotools allocates about 100 bytes for each
LINE_WIDTH = 10  # labelme's, and the diameter of its points

# Shape types. Their values are part of data set fingerprints.
POLYGON = "polygon"  # parts: packed points of each polygon
BOX = "box"  # as POLYGON, but its pixels are ignored: it does not say which of them are the object
RLE = "runs"  # parts: COCO's compressed RLE
BITMAP = "picture"  # parts: the packed top-left corner, and a PNG
POLYLINE = "polyline"  # parts: packed points; a single point is a disk


class Shape(NamedTuple):
    """One labeled region."""

    label: str
    type: str
    parts: tuple[bytes, ...]
    is_rectangle: bool = False  # a polygon that was drawn as a box


class Annotation(NamedTuple):
    """The shapes of one image."""

    shapes: tuple[Shape, ...]
    size: Size | None = None  # of the image as annotated, if the file gives it
    is_normalized: bool = False  # whether coordinates run from 0 to 1
    is_ordered: bool = False  # whether later shapes lie on top; otherwise smaller ones do
    is_upright: bool = False  # whether the tool is known to show images in their EXIF orientation

    @property
    def labels(self) -> list[str]:
        """The label of each value in the mask that `rasterize_annotation` returns."""
        labels = (shape.label for shape in self.shapes if shape.type != BOX)
        return list(dict.fromkeys([UNCOVERED_LABEL, IGNORE_LABEL, *labels]))

    @property
    def digest(self) -> bytes:
        """A SHA-256 of the size and the shapes."""
        digest = hashlib.sha256(repr((self.size, self.is_normalized)).encode())
        for shape in self.shapes:
            digest.update(repr((shape.label, shape.type, list(map(len, shape.parts)))).encode() + b"".join(shape.parts))
        return digest.digest()

    def scale_polygons(self, size: Size) -> "Annotation":
        """Return the annotation with its polygons stretched from `self.size` to `size`."""
        scale = np.divide(size, self.size or size)
        shapes = [
            shape._replace(parts=tuple(pack_points(unpack_points(part) * scale) for part in shape.parts))
            if shape.type == POLYGON
            else shape
            for shape in self.shapes
        ]
        return self._replace(shapes=tuple(shapes), size=size)


class _Patch(NamedTuple):
    """A shape within its bounding box, so that a small shape costs little."""

    shape: Shape
    area: float
    left: int
    top: int
    decode: Callable[[], np.ndarray]


class _ShapeError(ValueError):
    pass


def pack_points(points: ArrayLike) -> bytes:
    """Return `points`, given as x, y, x, y, ... or as N×2, in a compact and hashable form."""
    return np.array(points, np.float64).reshape(-1, 2).tobytes()


def unpack_points(packed: bytes) -> np.ndarray:
    """Return the N×2 points of `packed`."""
    return np.frombuffer(packed).reshape(-1, 2)


def pack_rectangle(left: float, top: float, right: float, bottom: float) -> bytes:
    """Return the packed corners of the rectangle from (`left`, `top`) to (`right`, `bottom`)."""
    return pack_points([left, top, right, top, right, bottom, left, bottom])


def rasterize_annotation(annotation: Annotation, path: Path, image_path: Path) -> Image.Image:
    """Draw an annotation as a mask.

    Args:
        annotation: The shapes, with their `size` set.
        path: The annotation file, for errors.
        image_path: The annotated image, for errors.

    Returns:
        A mask of `annotation.size`, whose values index `annotation.labels`.
    """
    assert annotation.size
    width, height = annotation.size
    validate_image_size(width, height, path)
    values = {label: value for value, label in enumerate(annotation.labels)}
    mask = np.zeros((height, width), np.uint8 if len(values) <= 256 else np.uint16)
    patches = []
    try:
        for shape in annotation.shapes:
            patches.append(_build_patch(shape, annotation))
        if not annotation.is_ordered:
            patches.sort(key=lambda patch: (patch.shape.type != BOX, -patch.area))
        for shape, _, left, top, decode in patches:
            pixels = decode()
            region = mask[top:, left:][: pixels.shape[0], : pixels.shape[1]]
            value = values[IGNORE_LABEL if shape.type == BOX else shape.label]
            np.copyto(region, value, where=pixels[: region.shape[0], : region.shape[1]])
    except (ValueError, OSError, Image.DecompressionBombError) as error:
        cause = str(error) if isinstance(error, _ShapeError) else "a shape's mask is damaged; export it again"
        raise InvalidFileError(path, cause, f"{shape.label!r} in {image_path.name}, {width}×{height}") from None
    return Image.fromarray(mask)


def _build_patch(shape: Shape, annotation: Annotation) -> _Patch:
    from pycocotools import mask as coco

    size = np.array(annotation.size)
    if shape.type == RLE:
        rle: Any = {"size": size[::-1].tolist(), "counts": shape.parts[0]}
        left, top, width, height = coco.toBbox(rle).astype(int).tolist()
        window = np.s_[top : top + height, left : left + width]
        return _Patch(shape, float(coco.area(rle)), left, top, lambda: _decode_rle(rle)[window])
    if shape.type == BITMAP:
        bitmap = Image.open(io.BytesIO(shape.parts[1]), formats=["PNG"])
        corner = unpack_points(shape.parts[0])[0].round()
        start, _ = _clip_bounds([np.array([corner, corner + bitmap.size])], size)
        x_offset, y_offset = (start - corner).astype(int)
        return _Patch(shape, 0, start[0], start[1], lambda: np.asarray(bitmap.convert("L"))[y_offset:, x_offset:] > 0)
    polygons = [unpack_points(part) * (size if annotation.is_normalized else 1) for part in shape.parts]
    start, end = _clip_bounds(polygons, size, LINE_WIDTH if shape.type == POLYLINE else 0)
    for points in polygons:
        if len(points) > MAX_POINTS:
            raise _ShapeError(TOO_MANY_POINTS)
        if abs(points[1:] - points[:-1]).max(axis=1).sum() > MAX_PERIMETER:
            raise _ShapeError(f"a polygon is longer than the limit of {MAX_PERIMETER:,} pixels; simplify it")
    width, height = np.maximum(end - start, 1).tolist()
    if shape.type == POLYLINE:
        return _Patch(shape, 0, start[0], start[1], partial(_draw_polyline, polygons[0] - start, (width, height)))
    rle = coco.merge(coco.frPyObjects([(points - start).ravel().tolist() for points in polygons], height, width))
    return _Patch(shape, float(coco.area(rle)), start[0], start[1], partial(_decode_rle, rle))


def _clip_bounds(polygons: Sequence[np.ndarray], size: np.ndarray, margin: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the top-left and bottom-right corners of `polygons` plus `margin`, clipped to an image of `size`."""
    points = np.concatenate(polygons)
    low = points.min(0)
    high = points.max(0)
    is_near = (low >= -MAX_OVERSHOOT * size) & (high <= (1 + MAX_OVERSHOOT) * size)
    if not (is_near & (low <= size) & (high >= 0)).all():
        raise _ShapeError("a shape lies outside its image; were the images resized after labeling?")
    return np.maximum(low - margin, 0).astype(int), np.minimum(np.ceil(high) + margin, size).astype(int)


def _draw_polyline(points: np.ndarray, size: Size) -> np.ndarray:
    canvas = Image.new("L", size)
    if len(points) == 1:
        ImageDraw.Draw(canvas).circle(points[0].tolist(), LINE_WIDTH / 2, fill=1)
    else:
        ImageDraw.Draw(canvas).line(list(map(tuple, points.tolist())), fill=1, width=LINE_WIDTH, joint="curve")
    return np.asarray(canvas) > 0


def _decode_rle(rle: Any) -> np.ndarray:
    from pycocotools import mask as coco

    return coco.decode(rle).view(bool)
