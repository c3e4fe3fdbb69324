"""Strokes on disk, as an ordinary labeled data set. Each edit rereads the files, so two widgets can share them."""

import json
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from csslib.data.dataset import normalize_name
from csslib.errors import UserError
from csslib.readers.class_tables import build_class_table
from csslib.readers.files import InvalidFileError, index_by_stem, list_image_files, open_image
from csslib.runs.files import write_atomically
from csslib.viz.colors import build_palette

UNPAINTED = 255
UNPAINTED_NAME = "unpainted"
Points = Sequence[Sequence[float]]  # (x, y) in image pixels


class StrokeDirectory:
    """A directory with a copy of each painted image in images/, its strokes in masks/, and classes.json."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.class_file = path / "classes.json"

    def classes(self) -> dict[int, str]:
        """Read {mask value: class name}."""
        names = build_class_table(self.class_file).names if self.class_file.exists() else {}
        return {class_id: name for class_id, name in names.items() if class_id != UNPAINTED}

    def register_class(self, name: str, candidate_ids: Iterable[int]) -> int:
        """Return the mask value of the class `name`. A new class gets the first free one of `candidate_ids`."""
        classes = self.classes()
        for class_id, listed_name in classes.items():
            if normalize_name(listed_name) == normalize_name(name):
                return class_id
        for class_id in candidate_ids:
            if class_id not in classes and class_id < UNPAINTED:
                self.write_classes(classes | {class_id: name})
                return class_id
        raise UserError(f"{self.path} can hold at most {UNPAINTED - 1} classes. Save, and continue with another `out`.")

    def keep_classes(self, class_ids: Collection[int]) -> None:
        """Remove every class but `class_ids` from classes.json."""
        self.write_classes({class_id: name for class_id, name in self.classes().items() if class_id in class_ids})

    def list_images(self) -> dict[str, Path]:
        """Return the paths of the image copies, by stem."""
        files = list_image_files(self.path / "images") if (self.path / "images").is_dir() else []
        return index_by_stem(((file.stem, file) for file in files), [])

    def get_mask_path(self, stem: str) -> Path:
        """Return the mask path of the image `stem`. The file exists only while the image has strokes."""
        return self.path / "masks" / f"{stem}.png"

    def read_mask(self, stem: str, size: tuple[int, int]) -> np.ndarray:
        """Return the H×W uint8 mask of the image `stem`, whose width and height are `size`."""
        if not (file := self.get_mask_path(stem)).exists():
            return np.full(size[::-1], UNPAINTED, np.uint8)
        with open_image(file) as mask:
            if mask.mode not in ("P", "L") or mask.size != size:
                raise InvalidFileError(
                    file, f"expected a palette image of {size[0]}×{size[1]}; restore it, or delete it"
                )
            return np.array(mask)

    def write_mask(self, stem: str, image_path: Path, mask: np.ndarray) -> None:
        """Store `mask` and a copy of `image_path` under `stem`, or delete both if `mask` has no strokes."""
        copy_path = self.path / "images" / image_path.name
        if mask.min() == UNPAINTED and image_path != copy_path:  # the copy is kept if the original was deleted
            self.get_mask_path(stem).unlink(missing_ok=True)
            copy_path.unlink(missing_ok=True)
            return
        mask_image = Image.fromarray(mask)
        mask_image.putpalette(build_palette(256, 0).tobytes())
        with write_atomically(self.get_mask_path(stem)) as partial_mask:
            mask_image.save(partial_mask, "PNG", transparency=UNPAINTED, compress_level=1)
            if not copy_path.exists():
                with write_atomically(copy_path) as partial_copy:
                    shutil.copyfile(image_path, partial_copy)

    def write_classes(self, classes: dict[int, str]) -> None:
        """Replace classes.json by {mask value: class name}."""
        rows = [{"id": i, "name": name} for i, name in sorted((classes | {UNPAINTED: UNPAINTED_NAME}).items())]
        with write_atomically(self.class_file) as partial:
            partial.write_text(json.dumps(rows, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def rasterize_stroke(points: Points, width: float, size: tuple[int, int]) -> np.ndarray:
    """Return the flat indices that a round brush of `width` covers along `points`, in an image of `size` (W, H)."""
    path = np.asarray(points, float)
    bitmap = Image.new("1", size)
    draw = ImageDraw.Draw(bitmap)
    draw.line(path.ravel().tolist(), 1, max(1, round(width)))
    for x, y in path:
        draw.circle((x, y), max(0.5, width / 2 - 0.5), 1)
    return np.flatnonzero(np.asarray(bitmap))
