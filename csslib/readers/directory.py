"""Read a labeled directory into a validated `Dataset`."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from csslib.data.dataset import IGNORE, Dataset, normalize_name
from csslib.errors import UserError
from csslib.readers import annotations, benchmarks
from csslib.readers.annotation_formats import YOLO_POSE_ERROR
from csslib.readers.class_tables import (
    SUPERVISELY_COLOR_TABLE,
    SUPERVISELY_ID_TABLE,
    ClassNames,
    ClassTable,
    build_class_table,
    find_table_files,
)
from csslib.readers.diagnostics import describe_holdout, describe_images, describe_masks
from csslib.readers.files import Diagnostics, InvalidFileError, list_image_files, list_subdirectories
from csslib.readers.images import infer_intensity_range
from csslib.readers.label_mapping import ClassOption, LabelMapping, LabelOptions, map_masks
from csslib.readers.layouts import (
    DirectoryIndex,
    Layout,
    PairingError,
    find_grouped_layout,
    find_mask_layout,
    parse_masks_option,
    reject_brush_export,
)
from csslib.readers.samples import Bands, FileSample, Scan, infer_mask_orientation, scan_pairs
from csslib.readers.splitting import split_samples
from csslib.readers.ultralytics import DatasetYaml, apply_declared_splits, find_dataset_yaml

type IntensityRange = tuple[float, ...] | None


def open_directory(
    path: Path,
    *,
    class_names: ClassNames | None = None,
    background: ClassOption = None,
    ignore: ClassOption = None,
    images: str | None = None,
    masks: str | None = None,
    masks_hold: str | None = None,
    bands: Sequence[int] | None = None,
    photo_range: Sequence[float] | None = None,
    allow_no_class: bool = False,
) -> Dataset:
    """Read and validate every file of a labeled directory. docs/folders.md describes the options in full.

    Args:
        path: The directory.
        class_names: Names as a list or by id, or the path of a class file.
        background: The id or name of the background, or a keyword.
        ignore: The id, name or color of unlabeled pixels, or a keyword.
        images: The image directory, in an unusual layout.
        masks: The mask directory, a file pattern, an annotation file or an annotation format.
        masks_hold: "ids" or "objects", if the masks' encoding is ambiguous.
        bands: The bands to use as red, green and blue, from 1.
        photo_range: The values of black and white in images of more than 8 bits.
        allow_no_class: Accept a directory in which no training mask holds a class.

    Returns:
        The data set. Without a validation split, one is held out.

    Raises:
        UserError: One error that lists every invalid file.
    """
    images = images and str(Path(images).expanduser())
    masks = masks and str(Path(masks).expanduser())
    options = _build_options(background, ignore, masks_hold)._replace(allow_no_class=allow_no_class)
    roots = _find_roots(path.expanduser().resolve(), images or parse_masks_option(masks)[0])
    config = find_dataset_yaml(roots)
    has_voc_layout = benchmarks.has_voc_layout(roots[0]) and not (images or masks)
    layout = benchmarks.read_voc_layout(roots[0]) if has_voc_layout else _find_layout(roots, config, images, masks)
    if layout.annotation_format:
        annotations.validate_annotations(layout, options)
    root = roots[-1 if layout.annotation_format else 0]
    diagnostics = layout.diagnostics
    selected_bands = tuple(bands) if bands else None
    train_scans = scan_pairs(layout.train, diagnostics, selected_bands)
    scans = infer_mask_orientation(train_scans + scan_pairs(layout.val, diagnostics, selected_bands))
    if not train_scans:
        raise diagnostics.build_error(root, "" if diagnostics.problems else f"Found no images with masks in {root}.")
    try:
        dataset_name, table = _find_table(class_names, roots, layout, config, has_voc_layout)
        if layout.annotation_format:
            mapping, scans = annotations.map_annotations(table, layout, scans, options)
        else:
            mapping, scans = map_masks(benchmarks.resolve_cityscapes_table(table, layout), scans, options, diagnostics)
        intensity_range = tuple(map(float, photo_range)) if photo_range else _infer_range(scans)
    except UserError as error:
        raise diagnostics.build_error(root, str(error)) from None
    samples = [_build_sample(scan, mapping, selected_bands, intensity_range, diagnostics) for scan in scans]
    if diagnostics.problems:
        raise diagnostics.build_error(root, mapping.describe_unknown_colors(scans))

    train = samples[: len(train_scans)]
    val = samples[len(train_scans) :]
    if held_out := not val:
        train, val = split_samples(train)
        diagnostics.add_note(describe_holdout(train, val))
    if not allow_no_class and not any(sample.pixels.keys() - {mapping.background} for sample in train):
        raise UserError(f"No training mask in {root} holds a class: every pixel is background or ignored.")
    diagnostics.notes += describe_images(scans, selected_bands, intensity_range)
    diagnostics.notes += describe_masks(scans, samples, mapping)
    image_options = {"bands": selected_bands, "photo_range": intensity_range}
    return Dataset(
        dataset_name,
        mapping.classes,
        mapping.background,
        train,
        val,
        compute_dataset_fingerprint(mapping.classes, mapping.background, train, val),
        mapping.ignore,
        held_out,
        {name: list(value) for name, value in image_options.items() if value},
        tuple(diagnostics.notes),
        unsplit=samples if held_out else (),
    )


def compute_dataset_fingerprint(
    classes: Mapping[int, str], background: int | None, *splits: Sequence[FileSample]
) -> str:
    """Return a digest of `classes`, `background` and the files of `splits`. Runs store it, so it must stay stable."""
    digest = hashlib.sha256(repr((classes, background)).encode())
    for samples in splits:
        digest.update(b"split")
        for sample in samples:
            digest.update(sample.digest + repr(sample.class_ids).encode())
    return digest.hexdigest()


def _build_options(background: ClassOption, ignore: ClassOption, masks_hold: str | None) -> LabelOptions:
    if normalize_name(str(ignore)) == "unannotated":
        return LabelOptions(background, None, masks_hold, unannotated="ignore")
    if normalize_name(str(background)) == "unannotated":
        return LabelOptions(None, ignore, masks_hold, unannotated="background")
    return LabelOptions(background, ignore, masks_hold)


def _find_roots(path: Path, option_directory: str | None) -> list[Path]:
    """Return the data's own directory, then those that wrap it up to `path`, as extracting an archive leaves them."""
    if not path.is_dir():
        raise UserError(f"{path} is not a directory. data is shapes, underwater, voc, ade or the path of a directory.")
    children = {child.name: child for child in list_subdirectories(path)}
    inner = children.get("VOCdevkit") or children.get("VOC2012") or children.get("ADEChallengeData2016")
    if (
        len(children) == 1
        and not list_image_files(path)
        and not (option_directory and (path / option_directory).is_dir())
    ):
        (inner,) = children.values()
    return [*_find_roots(inner, option_directory), path] if inner else [path]


def _find_layout(roots: list[Path], config: DatasetYaml | None, images: str | None, masks: str | None) -> Layout:
    """Try mask directories, then annotation files, then a mask directory for each group."""
    root = roots[0]
    try:
        layout = find_mask_layout(root, images, masks or (config.mask_directory if config else None))
    except PairingError:
        if not (layout := annotations.find_annotation_layout(roots[-1], images, masks)):
            raise
    if not layout and config and "kpt_shape" in config.document and masks in (None, "yolo"):
        raise InvalidFileError(config.path, YOLO_POSE_ERROR, "kpt_shape")
    layout = layout or annotations.find_annotation_layout(roots[-1], images, masks)
    if layout := layout or find_grouped_layout(root, images, masks):
        if config:
            apply_declared_splits(config, layout)
        return layout
    reject_brush_export([file for path in (root, *list_subdirectories(root)) for file in path.glob("task-*")])
    if any((path / "meta.json").exists() for path in roots):
        raise UserError(f"{root} looks like a Supervisely project with no masks. Export it with `Export as masks`.")
    raise UserError(
        f"Found no images in {images or 'images'}/ with masks in {masks or 'masks'}/, and no COCO, labelme or YOLO "
        f"labels, under {root}, which holds {DirectoryIndex(root).format_paths() or 'no directories'}. "
        "Name the two directories with the options images and masks."
    )


def _find_table(
    class_names: ClassNames | None, roots: list[Path], layout: Layout, config: DatasetYaml | None, has_voc_layout: bool
) -> tuple[str, ClassTable | None]:
    """Return the data set's `kind`, and the classes that the user or its files name."""
    mapping_path = config.path if config and config.document.get("label_mapping") else None
    if class_names:
        table = build_class_table(class_names)
        if mapping_path and not table.value_map:
            layout.diagnostics.add_note(f"class_names is given, so {mapping_path.name}'s label_mapping is not applied.")
        return "folder", table
    if (roots[0] / benchmarks.ADE_TABLE).is_file():
        return "ade", benchmarks.read_ade_table(roots[0] / benchmarks.ADE_TABLE)
    if layout.names:
        return "folder", None
    if files := _list_table_files(roots, layout) + ([mapping_path] if mapping_path else []):
        tables = {file: build_class_table(file) for file in files}
        best = max(files, key=lambda file: (len(tables[file].value_map), len(tables[file].colors)))
        if other := next((file for file in files if tables[file].names != tables[best].names), None):
            raise UserError(f"{best} and {other} name different classes. Correct one, or choose with class_names.")
        layout.diagnostics.add_note(f"Class names are from {best.name}.")
        return "folder", tables[best]
    if has_voc_layout and benchmarks.is_pascal_voc(roots[0], layout):
        return "voc", build_class_table(benchmarks.VOC_NAMES)
    return "folder", None


def _list_table_files(roots: list[Path], layout: Layout) -> list[Path]:
    """Search `roots`, then the directories that were read. Beside masks, a text file overrides a tool's own."""
    nearby = dict.fromkeys(path for directory in layout.directories for path in (directory, directory.parent))
    texts, tool_files = find_table_files(roots)
    if not texts:
        texts, inner_tool_files = find_table_files(path for path in nearby if roots[0] in path.parents)
        tool_files = tool_files or inner_tool_files
    if not texts and not tool_files:  # the options may name directories elsewhere, such as the output of `predict`
        texts, tool_files = find_table_files(dict.fromkeys(layout.directories))
    is_colored = layout.train[0].mask.parent.name == "masks_semantic_rgb"
    unused_name = SUPERVISELY_ID_TABLE if is_colored else SUPERVISELY_COLOR_TABLE
    tool_files = [path for path in tool_files if path.name != unused_name]
    return texts if texts and not layout.annotation_format else texts + tool_files


def _infer_range(scans: Sequence[Scan]) -> IntensityRange:
    """Return black and white for the images of more than 8 bits; None if each data type's own range applies."""
    stats = [scan.image.stats for scan in scans if scan.image.stats]
    floats = [item for item in stats if item.dtype_max == 1]
    integers = [item for item in stats if item.dtype_max != 1]
    if floats and integers and infer_intensity_range(floats) == (0, 1):
        if infer_intensity_range(integers) != (0, 65535):
            raise UserError("Some images are floats from 0 to 1, and others a camera's counts. Save them all one way.")
        return None
    return tuple(map(float, infer_intensity_range(stats))) if stats else None


def _build_sample(
    scan: Scan, mapping: LabelMapping, bands: Bands, intensity_range: IntensityRange, diagnostics: Diagnostics
) -> FileSample:
    class_ids = mapping.map_values(scan, diagnostics)
    values, counts = zip(*sorted([*zip(scan.values, scan.counts, strict=True), *scan.dropped]), strict=True)
    stats = scan.image.stats
    intensity_range = intensity_range if stats else None
    digest = scan.digest
    if bands or stats and intensity_range not in (None, (0, stats.dtype_max)):
        digest = hashlib.sha256(digest + repr((bands, intensity_range)).encode()).digest()
    return FileSample(
        scan.pair,
        digest,
        scan.image_digest,
        scan.image.transpose,
        scan.mask_transpose,
        values,
        tuple(class_ids.get(value, IGNORE) for value in values),
        counts,
        bands,
        intensity_range,
        scan.is_uncorrected,
    )
