"""`csslib predict`: a model's predictions as files that labeling tools import, and that `check` reads back."""

import hashlib
import math
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
from PIL import Image

from csslib.errors import UserError, describe_unknown_name
from csslib.inference.segmenter import Segmenter, find_image_files
from csslib.readers import output_provenance
from csslib.readers.class_tables import build_class_table
from csslib.readers.files import InvalidFileError
from csslib.readers.images import compute_file_digest
from csslib.readers.tiff import list_pages
from csslib.runtime.progress import log
from csslib.tools import output_formats

OutputFormat = Literal["masks", "coco", "labelme"]
CLASS_FILE = "classes.yaml"
COCO_FILE = "annotations.json"
OVERLAY_DIRECTORY = "overlays"
CONFIDENCE_DIRECTORY = "confidence"
LABEL_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".jpg", ".jpeg", ".json")
MAX_OVERLAY_SIZE = 1600
CLASS_FILE_ORIGIN = output_provenance.format_origin(output_provenance.PREDICTION, hashlib.sha256(b"classes").digest())


class _Job(NamedTuple):
    """One image file, and the paths of its outputs."""

    source: Path
    name: str  # its relative path, without the suffix
    origin: str  # for the stamps
    geotiff_tags: list[output_formats.TiffTag]
    labels: Path | None  # a mask or a labelme file
    confidence: Path | None
    overlays: dict[int | None, Path]  # by page

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.labels, self.confidence, *self.overlays.values()) if path]


def write_predictions(
    model: Segmenter,
    source: str | Path,
    output_directory: str | Path,
    overwrite: bool = False,
    confidence: bool = False,
    output_format: OutputFormat = "masks",
) -> list[Path]:
    """Predict images, and write their labels, overlays and classes. docs/predicting.md describes the files.

    Args:
        model: The trained model.
        source: An image file, or a directory, whose subdirectories are mirrored in `output_directory`.
        output_directory: Where to write.
        overwrite: Whether to replace files other than unmodified predictions of the same images.
        confidence: Whether to write confidence maps. One that exists is always rewritten, so it never goes stale.
        output_format: "masks" for class ids as PNG or TIFF; "coco" or "labelme" for polygons.

    Returns:
        The label files: one for each image, or the one COCO file.

    Raises:
        UserError: Before writing, if a file would be lost; or after the rest are written, if some images failed.
    """
    if output_format not in get_args(OutputFormat):
        raise UserError(describe_unknown_name("format", output_format, get_args(OutputFormat)))
    source = Path(source).expanduser()
    directory = Path(output_directory).expanduser()
    if directory.is_dir() and source.resolve() in directory.resolve().parents:
        log.warning(f"Skipped {directory}, the output directory.")
    files = find_image_files(
        source, exclude=[directory, directory / OVERLAY_DIRECTORY, directory / CONFIDENCE_DIRECTORY]
    )
    failures: dict[Path, UserError] = {}
    jobs = []
    for name, file in files.items():
        try:
            jobs.append(_plan_job(file, name, directory, confidence, output_format))
        except (InvalidFileError, OSError) as error:
            failures[file] = InvalidFileError(file, str(error.strerror)) if isinstance(error, OSError) else error

    targets = {path: job.origin for job in jobs for path in job.outputs}
    coco = output_formats.CocoWriter(model) if output_format == "coco" else None
    if coco:
        source_digest = hashlib.sha256(os.fsencode(source.resolve())).digest()
        targets[directory / COCO_FILE] = output_provenance.format_origin(output_provenance.PREDICTION, source_digest)
    previous_classes = _read_classes(directory / CLASS_FILE)
    if not model.classes.items() <= previous_classes.items():  # a file to which the user added classes is kept
        targets[directory / CLASS_FILE] = CLASS_FILE_ORIGIN
    _validate_paths(jobs, directory)
    if not overwrite:
        output_provenance.validate_replaceable(targets)
        changes_ids = directory / CLASS_FILE in targets and not previous_classes.items() <= model.classes.items()
        _validate_other_labels(jobs, directory, set(targets), changes_ids)

    if jobs and directory / CLASS_FILE in targets:
        output_formats.write_class_file(directory / CLASS_FILE, model.classes, CLASS_FILE_ORIGIN)
    for job, results in groupby(_predict_pages(model, jobs, failures), lambda result: result[0]):
        try:
            _write_job(job, (layers for _, layers in results), model, coco)
        except InvalidFileError as error:
            failures.setdefault(job.source, error)
    if coco and coco.images:
        coco.write_file(directory / COCO_FILE, targets[directory / COCO_FILE])
    if failures:
        heading = f"{len(failures)} of {len(files)} images could not be predicted:"
        raise UserError("\n".join([heading, *map(str, failures.values())]))
    return [directory / COCO_FILE] if coco else [job.labels for job in jobs if job.labels]


def _plan_job(source: Path, name: str, directory: Path, confidence: bool, output_format: OutputFormat) -> _Job:
    pages = list_pages(source)
    if len(pages) > 1 and output_format != "masks":
        raise InvalidFileError(
            source, f"a stack of {len(pages):,} pages, which {output_format} cannot label; use --format masks"
        )
    tags = output_formats.read_geotiff_tags(source)
    raster = f"{name}.tif" if tags or len(pages) > 1 else f"{name}.png"
    labels = {"masks": directory / raster, "labelme": directory / f"{name}.json", "coco": None}[output_format]
    confidence_path = directory / CONFIDENCE_DIRECTORY / raster
    overlay_names = {page: name if page is None else f"{name}/{page + 1:04}" for page in pages}
    overlays = {page: directory / OVERLAY_DIRECTORY / f"{stem}.jpg" for page, stem in overlay_names.items()}
    origin = output_provenance.format_origin(output_provenance.PREDICTION, compute_file_digest(source))
    has_confidence = confidence or confidence_path.exists()
    return _Job(source, name, origin, tags, labels, confidence_path if has_confidence else None, overlays)


def _read_classes(path: Path) -> dict[int, str]:
    """An unreadable class file names no classes, and its stamp then decides whether it may be replaced."""
    try:
        return build_class_table(path).names
    except UserError:
        return {}


def _validate_paths(jobs: list[_Job], directory: Path) -> None:
    """Refuse outputs that would be mixed with the input images or with each other, even under `overwrite`."""
    for job in jobs:
        if job.labels and job.name.partition("/")[0] in (OVERLAY_DIRECTORY, CONFIDENCE_DIRECTORY) and "/" in job.name:
            raise UserError(f"{job.source} is in a subdirectory whose name predict uses for its own output. Rename it.")
    counts = Counter(path for job in jobs for path in job.outputs)
    if duplicate := next((path for path, count in counts.items() if count > 1), None):
        raise UserError(f"Two images would both be written to {duplicate}. Rename one of them.")
    input_directories = {path for job in jobs for path in (job.source.parent.resolve(), job.source.resolve().parent)}
    raster_directories = {path.parent for path in counts if path.suffix != ".json"}
    if shared := input_directories & {path.resolve() for path in raster_directories}:
        raise UserError(
            f"{min(shared)} holds the input images, and could not be read with masks among them. "
            f"Give --out a separate directory, such as {directory / 'predictions'}."
        )


def _validate_other_labels(jobs: list[_Job], directory: Path, targets: set[Path], changes_ids: bool) -> None:
    """Refuse to leave label files that would make `directory` ambiguous, or be read with the wrong class names."""
    names = {job.name for job in jobs}
    known = {path.resolve() for path in (*targets, *(job.source for job in jobs))}
    parents = {(directory / name).parent for name in names}
    for path in directory.rglob("*") if changes_ids else (path for parent in parents for path in parent.glob("*")):
        relative = path.relative_to(directory)
        is_auxiliary = relative.parts[0] in (OVERLAY_DIRECTORY, CONFIDENCE_DIRECTORY)
        if path.suffix.lower() not in LABEL_SUFFIXES or is_auxiliary or path.resolve() in known:
            continue
        if relative.with_suffix("").as_posix() in names or path.name == COCO_FILE:
            cause = "has the stem of a file to be written, or is in another format; a directory with both is ambiguous"
        elif changes_ids:
            cause = f"uses the classes in {directory / CLASS_FILE}, which differ from this model's"
        else:
            continue
        raise UserError(f"Nothing was written: {path} {cause}. Give another --out, or --overwrite to write anyway.")


def _predict_pages(
    model: Segmenter, jobs: list[_Job], failures: dict[Path, UserError]
) -> Iterator[tuple[_Job, list[np.ndarray]]]:
    """Yield each page's job and layers, after writing its overlay. Unreadable files are added to `failures`."""
    pending: deque[tuple[_Job, Path, Image.Image]] = deque()  # the pages in the model's current batch

    def read_pages() -> Iterator[Image.Image]:
        for job in jobs:
            try:
                for page, overlay_path in job.overlays.items():
                    image = model.read_image(job.source, page)
                    scale = min(1, MAX_OVERLAY_SIZE / max(image.size))
                    size = math.ceil(image.width * scale), math.ceil(image.height * scale)
                    pending.append((job, overlay_path, image.resize(size, reducing_gap=2)))
                    yield image
            except UserError as error:
                failures[job.source] = error

    for layers in model.predict_layers(read_pages(), any(job.confidence for job in jobs)):
        job, overlay_path, thumbnail = pending.popleft()
        output_formats.write_overlay(overlay_path, thumbnail, layers[0], model, job.origin)
        yield job, layers


def _write_job(
    job: _Job, pages: Iterable[list[np.ndarray]], model: Segmenter, coco: output_formats.CocoWriter | None
) -> None:
    """Write the labels and the confidence map of one image file, from each page's [mask, confidence]."""
    rasters = {
        index: path for index, path in enumerate((job.labels, job.confidence)) if path and path.suffix != ".json"
    }

    def select_layers() -> Iterator[list[np.ndarray]]:
        page_count = 0
        for layers in pages:
            if coco:
                coco.add_image(job.name + job.source.suffix, layers[0])
            elif job.labels and job.labels.suffix == ".json":
                output_formats.write_labelme_file(job.labels, job.source, layers[0], model, job.origin)
            page_count += 1
            yield [layers[index] for index in rasters]
        if page_count < len(job.overlays):  # a partial stack is not kept
            raise InvalidFileError(job.source, f"page {page_count + 1} could not be read")

    if job.geotiff_tags or len(job.overlays) > 1:
        output_formats.write_tiffs(list(rasters.values()), select_layers(), job.origin, job.geotiff_tags)
        return
    for path, layer in zip(rasters.values(), next(select_layers()), strict=True):
        output_formats.write_png(path, layer, job.origin, model.background, is_mask=path == job.labels)
