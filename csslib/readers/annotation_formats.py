"""Parsers for COCO, labelme and YOLO annotation files."""

import base64
import math
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from csslib.readers.files import MAX_POINTS, TOO_MANY_POINTS, InvalidFileError, JsonObject, Size, read_text
from csslib.readers.rasterization import (
    BITMAP,
    BOX,
    POLYGON,
    POLYLINE,
    RLE,
    Annotation,
    Shape,
    pack_points,
    pack_rectangle,
    unpack_points,
)

COCO_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|image_info)_")  # beside instances_*.json
YOLO_SYNTAX = "a YOLO line is a class index, then x and y from 0 to 1 for three points or more"
YOLO_POSE_ERROR = "YOLO pose labels: a box and keypoints do not outline the object; export for segmentation"


class Record(NamedTuple):
    """What an annotation file says about one image."""

    path: Path
    image_name: str  # as the file gives it
    annotation: Annotation
    has_embedded_image: bool = False
    may_be_unlabeled: bool = False  # it has no shapes, and its tool also exports images that nobody has opened


def _parse_label(name: object) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int | float) or not str(name).strip():
        raise ValueError(f"a class name is {'null' if name is None else 'empty or not text'}")
    return str(name)


def pack_coco_polygons(item: JsonObject) -> JsonObject:
    """Pack the polygons of `item` during parsing: as Python floats, a large file takes four times the memory."""
    parts = item.get("segmentation")
    if parts and isinstance(parts, list):
        with suppress(ValueError, TypeError, OverflowError):  # `parse_coco` reports it
            item["segmentation"] = tuple(map(pack_points, parts if isinstance(parts[0], list) else [parts]))
    return item


def parse_coco(path: Path, document: JsonObject) -> tuple[list[Record], dict[int, str]]:
    """Parse a COCO file. A crowd counts as its class.

    Args:
        path: The file.
        document: Its content, parsed with `pack_coco_polygons` as the object hook.

    Returns:
        A record for each image, and the names by id of the categories that label something.
    """
    categories = {category["id"]: category["name"] for category in document["categories"]}
    sizes = {image["id"]: _parse_size(image, "width", "height") for image in document["images"]}
    if len(sizes) < len(document["images"]):
        raise InvalidFileError(path, "two of its images have one id, as after joining files by hand; number them again")
    shapes = defaultdict(list)
    names = {}
    for item in document["annotations"]:
        image_id = item["image_id"]
        category_id = item["category_id"]
        if image_id not in sizes or category_id not in categories:
            missing = f"category {category_id!r}" if image_id in sizes else f"image {image_id!r}"
            raise InvalidFileError(path, f"annotation {item.get('id')} is of {missing}, which the file does not list")
        if shape := _parse_coco_shape(item, _parse_label(categories[category_id]), sizes[image_id]):
            shapes[image_id].append(shape)
            names[int(category_id)] = shape.label
    info = document.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    records = []
    for image in document["images"]:
        annotation = Annotation(tuple(shapes[image["id"]]), sizes[image["id"]], is_upright=is_label_studio)
        may_be_unlabeled = is_label_studio and not annotation.shapes
        if annotation.size or not may_be_unlabeled:  # Label Studio has no size for a remote task without annotations
            records.append(Record(path, str(image["file_name"]), annotation, may_be_unlabeled=may_be_unlabeled))
    return records, names


def _parse_size(item: JsonObject, width_key: str, height_key: str) -> Size | None:
    return (int(item[width_key]), int(item[height_key])) if item.get(width_key) and item.get(height_key) else None


def _parse_coco_shape(item: JsonObject, label: str, size: Size | None) -> Shape | None:
    segmentation = item.get("segmentation")
    if isinstance(segmentation, dict):
        return Shape(label, RLE, (_compress_rle(segmentation, size),))
    if segmentation and not isinstance(segmentation, tuple):
        raise ValueError(f"annotation {item.get('id')} has a polygon that is not a list of x and y")
    if parts := tuple(part for part in segmentation or () if len(unpack_points(part)) >= 3):
        return Shape(label, POLYGON, parts)
    if not item.get("bbox"):
        return None
    left, top, width, height = map(float, item["bbox"])
    return Shape(label, BOX, (pack_rectangle(left, top, left + width, top + height),))


def _compress_rle(rle: JsonObject, size: Size | None) -> bytes:
    from pycocotools import mask as coco

    height, width = map(int, rle["size"])
    counts = rle["counts"]
    lengths = _decompress_rle(counts.encode()) if isinstance(counts, str) else np.array(counts)
    if (width, height) != size or lengths.sum() != width * height or lengths.min() < 0:
        raise ValueError(f"the RLE of {width}×{height} pixels does not fit its image")
    if isinstance(counts, str):
        return counts.encode()
    uncompressed: Any = {"size": [height, width], "counts": counts}
    compressed: Any = coco.frPyObjects(uncompressed, height, width)
    return compressed["counts"]


def _decompress_rle(text: bytes) -> np.ndarray:
    """Return the run lengths. pycocotools does not expose them, and decodes a short list without an error."""
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - 48  # five bits each; the sixth says that more follow
    ends = np.flatnonzero(digits & 32 == 0)
    starts = np.append(0, ends[:-1] + 1)
    if not len(ends) or ends[-1] != len(digits) - 1:
        raise ValueError("an RLE is truncated")
    digits = np.where(digits & 48 == 16, digits - 32, digits & 31)  # the last digit of a number carries its sign
    lengths = np.add.reduceat(digits << 5 * (np.arange(len(digits)) - starts.repeat(ends - starts + 1)), starts)
    lengths[1::2] = lengths[1::2].cumsum()  # stored as differences
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths


def parse_labelme(path: Path, document: JsonObject) -> Record:
    """Return the record of the labelme file at `path`, whose content is `document`."""
    size = _parse_size(document, "imageWidth", "imageHeight")
    shapes = tuple(shape for item in document["shapes"] if (shape := _parse_labelme_shape(item, size)))
    annotation = Annotation(shapes, size, is_ordered=True)
    return Record(path, str(document["imagePath"]), annotation, has_embedded_image=bool(document.get("imageData")))


def _parse_labelme_shape(item: JsonObject, size: Size | None) -> Shape | None:
    shape_type = (item.get("shape_type") or "polygon").strip().lower()
    label = _parse_label(item["label"])
    points = np.array(item["points"], np.float64).reshape(-1, 2)
    if shape_type == "points" or shape_type == "polygon" and len(points) < 3:  # a prompt, or no area
        return None
    if shape_type in ("point", "line", "linestrip"):
        return Shape(label, POLYLINE, (pack_points(points),))
    if shape_type == "mask":
        return Shape(label, BITMAP, (pack_points(points[0]), base64.b64decode(item["mask"])))
    if shape_type == "rectangle":
        return Shape(label, POLYGON, (pack_rectangle(*points.min(0), *points.max(0)),), is_rectangle=True)
    if shape_type in ("oriented_rectangle", "rotation"):
        return Shape(label, POLYGON, (pack_points(points),), is_rectangle=True)
    if shape_type == "circle":
        center = points[0]
        angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
        points = center + math.dist(*points) * np.column_stack([np.cos(angles), np.sin(angles)])
        if size and (center >= 0).all() and (center <= size).all():  # with its center inside, any radius is valid
            points = points.clip(0, size)
    elif shape_type != "polygon":
        raise ValueError(f"the shape type {shape_type!r} is unknown")
    return Shape(label, POLYGON, (pack_points(points),))


def is_yolo_file(path: Path) -> bool:
    """Return whether the text file at `path` starts with a class index and four numbers."""
    with path.open("rb") as file:
        return bool(re.match(rb"\W*\d[\d.]*([ \t,;]+[-+.\deE]+){4}", file.read(200)))


def parse_yolo(path: Path) -> Annotation:
    """Return the shapes in the YOLO file at `path`, each labeled with its class index."""
    shapes = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        fields = line.split(maxsplit=2 * MAX_POINTS + 1)
        if not fields or fields[0].startswith("#"):
            continue
        if len(fields) > 2 * MAX_POINTS + 1:
            raise InvalidFileError(path, TOO_MANY_POINTS, f"line {line_number}")
        try:
            class_index, *numbers = map(float, fields)
            visibilities = set(numbers[6::3])
            if len(numbers) % 3 == 1 and 2 in visibilities and visibilities <= {0, 1, 2}:
                raise InvalidFileError(path, YOLO_POSE_ERROR, f"line {line_number}")
            shapes.append(_parse_yolo_shape(class_index, numbers))
        except InvalidFileError:
            raise
        except (ValueError, OverflowError):
            raise InvalidFileError(path, YOLO_SYNTAX, f"line {line_number}") from None
    return Annotation(tuple(shapes), is_normalized=True)


def _parse_yolo_shape(class_index: float, numbers: list[float]) -> Shape:
    if class_index != abs(int(class_index)):
        raise ValueError
    label = str(int(class_index))
    if len(numbers) > 5:
        return Shape(label, POLYGON, (pack_points(numbers),))
    x, y, width, height = numbers[:4]  # a fifth is a detector's confidence
    return Shape(label, BOX, (pack_rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2),))


def are_oriented_boxes(shapes: list[Shape]) -> bool:
    """Return whether YOLO `shapes` are rotated rectangles, which are parallelograms in normalized coordinates."""
    polygons = [unpack_points(shape.parts[0]) for shape in shapes]
    if not polygons or any(len(points) != 4 for points in polygons):
        return False
    a, b, c, d = np.stack(polygons, axis=1)
    tolerance = 0.01 * np.linalg.norm(c - a, axis=1)
    is_parallelogram = np.linalg.norm(a + c - b - d, axis=1) <= tolerance
    is_rotated = abs(b - a).min(axis=1) > tolerance
    return bool(is_parallelogram.mean() >= 0.9 and (is_parallelogram & is_rotated).any())  # some are clipped
