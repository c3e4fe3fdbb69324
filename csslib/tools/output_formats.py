"""The files that `predict` writes: masks, overlays, the class file, and COCO and labelme annotations."""

import io
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image
from pycocotools import mask as coco_mask
from tifffile import DATATYPE, TiffFile, TiffWriter

from csslib.inference.segmenter import Segmenter
from csslib.readers import output_provenance
from csslib.runs.files import write_atomically
from csslib.tools.polygons import trace_polygons
from csslib.viz.colors import build_palette
from csslib.viz.sheets import render_overlay

# ModelPixelScale, ModelTiepoint, ModelTransformation, the GeoKey directory and its two parameter tags, and RPC.
GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
LABELME_VERSION = "5.5.0"  # of the file format

TiffTag = tuple[int | str, int | str, int | None, Any, bool]  # as in tifffile's `extratags`


def read_geotiff_tags(path: Path) -> list[TiffTag]:
    """Return the tags that georeference the image file at `path`; none unless it is a GeoTIFF."""
    with path.open("rb") as file:
        if path.suffix.lower() not in (".tif", ".tiff") or file.read(2) not in (b"II", b"MM"):
            return []
    with TiffFile(path) as tiff:
        tags = [tag for tag in tiff.pages.first.tags if tag.code in GEOTIFF_TAGS]
        # Numbers are decoded, since the byte order may change. Text stays raw, since GeoKeys hold offsets into it.
        return [
            tag.astuple() if tag.dtype == DATATYPE.ASCII else (tag.code, tag.dtype, tag.count, tag.value, True)
            for tag in tags
        ]


def write_png(path: Path, layer: np.ndarray, origin: str, background: int | None = None, is_mask: bool = True) -> None:
    """Write an H×W `layer` to `path`, stamped with `origin`. An 8-bit mask gets the classes' palette."""
    image = Image.fromarray(layer)
    if is_mask and image.mode == "L":
        image.putpalette(build_palette(256, background).tobytes())
    with write_atomically(path, durable=False) as temporary:
        image.save(temporary, **output_provenance.build_png_options(origin, image))


def write_tiffs(paths: Sequence[Path], pages: Iterable[Sequence[np.ndarray]], origin: str, tags: list[TiffTag]) -> None:
    """Write layer i of each of `pages` to `paths[i]`, with the extra `tags`. If `pages` raises, no file is kept."""
    with ExitStack() as stack:
        writers = [
            stack.enter_context(TiffWriter(stack.enter_context(write_atomically(path, durable=False))))
            for path in paths
        ]
        for layers in pages:
            for writer, layer in zip(writers, layers, strict=False):
                description = output_provenance.format_stamp(origin, layer)
                writer.write(layer, compression="zlib", description=description, metadata=None, extratags=tags)


def write_overlay(path: Path, thumbnail: Image.Image, mask: np.ndarray, model: Segmenter, origin: str) -> None:
    """Write a JPEG of `model`'s full-size `mask` over the image's `thumbnail`, with a legend."""
    resized = np.asarray(Image.fromarray(mask).resize(thumbnail.size, Image.Resampling.NEAREST))
    jpeg = io.BytesIO()
    overlay = render_overlay(thumbnail, resized, model.classes, model.background)
    overlay.save(jpeg, "JPEG", quality=90, comment=output_provenance.format_stamp(origin))
    _write_sealed(path, jpeg.getvalue())


def write_class_file(path: Path, classes: dict[int, str], origin: str) -> None:
    """Write `classes`, {id: name}, as YAML, which keeps any name intact and holds the stamp in a comment."""
    table = yaml.safe_dump({"names": classes}, allow_unicode=True)
    _write_sealed(path, f"# {output_provenance.format_stamp(origin)}\n{table}".encode())


def write_labelme_file(path: Path, image_path: Path, mask: np.ndarray, model: Segmenter, origin: str) -> None:
    """Write `model`'s H×W `mask` of the image at `image_path` as labelme polygons."""
    image_path = image_path.parent.resolve() / image_path.name
    if image_path.anchor == (directory := path.parent.resolve()).anchor:
        image_path = image_path.relative_to(directory, walk_up=True)
    shapes = [
        {
            "label": model.classes[class_id],
            "points": vertices.tolist(),
            "group_id": None,
            "shape_type": "polygon",
            "flags": {},
        }
        for class_id, vertices in trace_polygons(mask, model.classes.keys() - {model.background})
    ]
    document = {
        "csslib": output_provenance.format_stamp(origin),
        "version": LABELME_VERSION,
        "flags": {},
        "shapes": shapes,
        "imagePath": image_path.as_posix(),
        "imageData": None,
        "imageHeight": mask.shape[0],
        "imageWidth": mask.shape[1],
    }
    _write_sealed(path, json.dumps(document).encode())


class CocoWriter:
    """Collects `model`'s masks as polygons, for one COCO file.

    A category's id is its class's id. Importers reserve 0 for the background, so if a class has it, all ids rise by 1.
    """

    def __init__(self, model: Segmenter) -> None:
        self.classes = {class_id: name for class_id, name in model.classes.items() if class_id != model.background}
        self.id_offset = int(0 in self.classes)
        self.images: list[dict[str, object]] = []
        self.annotations: list[dict[str, object]] = []

    def add_image(self, file_name: str, mask: np.ndarray) -> None:
        """Add the image with this relative `file_name`, and an annotation for each region of its H×W `mask`."""
        height, width = mask.shape
        image_id = len(self.images) + 1
        self.images.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        for class_id, vertices in trace_polygons(mask, self.classes):
            segmentation = [vertices.ravel().tolist()]
            (rle,) = coco_mask.frPyObjects(segmentation, height, width)
            annotation = {
                "id": len(self.annotations) + 1,
                "image_id": image_id,
                "category_id": class_id + self.id_offset,
                "segmentation": segmentation,
                "area": int(coco_mask.area(rle)),
                "bbox": coco_mask.toBbox(rle).tolist(),
                "iscrowd": 0,
            }
            self.annotations.append(annotation)

    def write_file(self, path: Path, origin: str) -> None:
        """Write the images added so far to `path`, stamped with `origin`."""
        document = {
            "info": {"description": output_provenance.format_stamp(origin)},
            "licenses": [],
            "categories": [
                {"id": i + self.id_offset, "name": name, "supercategory": ""} for i, name in self.classes.items()
            ],
            "images": self.images,
            "annotations": self.annotations,
        }
        _write_sealed(path, json.dumps(document).encode())


def _write_sealed(path: Path, content: bytes) -> None:
    with write_atomically(path, durable=False) as temporary:
        temporary.write_bytes(output_provenance.seal_content(content))
