"""A page of images under their masks, to check that a directory is read as intended."""

import hashlib
import io
import math
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

from csslib.data.dataset import Dataset, Sample
from csslib.errors import UserError
from csslib.readers import output_provenance
from csslib.readers.samples import FileSample
from csslib.viz.colors import get_class_color, overlay_mask
from csslib.viz.image_grid import ImageGrid
from csslib.viz.selection import select_samples

COLUMN_COUNT = 4
CELL_SIZE = 340  # pixels


def write_contact_sheet(dataset: Dataset, path: str | Path, overwrite: bool = False) -> Path:
    """Write overlays of up to eight training and four validation samples.

    Args:
        dataset: The data set to show.
        path: The output file, in a format that Pillow writes. Without a suffix, it gets ".png".
        overwrite: Replace any file. Otherwise only an unmodified PNG sheet of the same data set is replaced.

    Returns:
        The path of the file.
    """
    path = Path(path).expanduser()
    path = path if path.suffix else Path(f"{path}.png")
    pairs = [sample.pair for sample in (*dataset.train, *dataset.val) if isinstance(sample, FileSample)]
    data_directories = {file.parent for pair in pairs for file in (pair.photo, pair.mask) if file.suffix != ".json"}
    if path.parent.resolve() in {directory.resolve() for directory in data_directories}:
        raise UserError(f"{path} would be among the data's images or masks. Give --sheet a file in another directory.")
    origin = output_provenance.format_origin(
        output_provenance.CONTACT_SHEET, hashlib.sha256(dataset.fingerprint.encode()).digest()
    )
    if not overwrite:
        output_provenance.validate_replaceable({path: origin})
    sheet = _build_grid(dataset).render()
    buffer = io.BytesIO()  # an encoding error must not truncate an existing file
    buffer.name = path.name
    try:
        sheet.save(
            buffer, **(output_provenance.build_png_options(origin, sheet) if path.suffix.lower() == ".png" else {})
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(buffer.getvalue())
    except (OSError, ValueError, KeyError) as error:  # the last two: a suffix that Pillow cannot write
        raise UserError(f"Cannot write the contact sheet to {path}: {error}") from error
    return path


def _build_grid(dataset: Dataset) -> ImageGrid:
    rows: dict[str, tuple[Sample, ...]] = {}
    for split, samples, row_count in (("train", dataset.train, 2), ("val", dataset.val, 1)):
        selected = _select_for_sheet(dataset, samples, row_count * COLUMN_COUNT)
        rows |= {" " * index + split: row for index, row in enumerate(batched(selected, COLUMN_COUNT, strict=False))}
    panels = {label: [_render_thumbnail(sample, dataset) for sample in row] for label, row in rows.items()}
    titles = {label: [sample.name for sample in row] for label, row in rows.items()}
    shown_ids = {class_id for row in rows.values() for sample in row for class_id in sample.pixels}
    legend = {f"{i} {dataset.classes[i]}": get_class_color(i) for i in dataset.foreground if i in shown_ids}
    height = CELL_SIZE * min(1, max(panel.height / panel.width for row in panels.values() for panel in row))
    return ImageGrid(panels, titles, legend, cell_size=(CELL_SIZE, max(1, round(height))))


def _select_for_sheet(dataset: Dataset, samples: Sequence[Sample], count: int) -> list[Sample]:
    """Select one sample of each EXIF orientation first: its mask is the most likely to be misaligned."""
    by_orientation = {sample.image_transpose: sample for sample in samples if isinstance(sample, FileSample)}
    rotated = [sample for orientation, sample in by_orientation.items() if orientation is not None][: count // 2]
    others = select_samples(samples, count, [[class_id] for class_id in dataset.foreground])
    return list(dict.fromkeys([*rotated, *others]))[:count]


def _render_thumbnail(sample: Sample, dataset: Dataset) -> Image.Image:
    image = sample.photo()
    scale = min(1, CELL_SIZE / max(image.size))
    image = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)), reducing_gap=2)
    mask = Image.fromarray(sample.mask()).resize(image.size, Image.Resampling.NEAREST)
    return overlay_mask(image, np.asarray(mask), dataset.classes, dataset.background)
