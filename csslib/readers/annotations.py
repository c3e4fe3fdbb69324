"""Directories labeled by COCO, labelme or YOLO files: their images, splits and class ids."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from csslib.data.dataset import IGNORE
from csslib.errors import UserError
from csslib.readers import annotation_formats as formats
from csslib.readers.annotation_formats import Record
from csslib.readers.class_tables import MAX_ID, TEXT_TABLE_NAME, ClassTable, build_class_table, normalize_class_name
from csslib.readers.files import (
    DUPLICATE_STEM,
    Diagnostics,
    InvalidFileError,
    format_items,
    is_hidden,
    normalize_stem,
    read_json,
    select_images,
)
from csslib.readers.label_mapping import BACKGROUND_NAMES, LabelMapping, LabelOptions, infer_label_mapping
from csslib.readers.layouts import IMAGE_DIRECTORIES, MASK_DIRECTORIES, SPLIT_BY_WORD, Layout, Pair
from csslib.readers.rasterization import BOX, IGNORE_LABEL, POLYLINE, UNCOVERED_LABEL, Annotation, Shape
from csslib.readers.samples import Scan

FORMATS = ("coco", "labelme", "yolo")
MAX_SEARCH_DEPTH = 6
GENERIC_WORDS = {*IMAGE_DIRECTORIES, *MASK_DIRECTORIES, "instances", "coco", "ann", "json", "data", "dataset", "set"}
MISSING_IMAGE = "the image that it labels is missing; put it in the data's directory, or remove its labels"
BOX_ADVICE = "Label with polygons or a brush, and export for segmentation rather than detection."


@dataclass
class _Export:
    """The content of all the files of one format."""

    records: list[Record] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)


class _SplitNames:
    """Tells names that denote a split (train2017, instances_val) from those that only hold its word (crash_test)."""

    def __init__(self, names: Iterable[str]) -> None:
        parsed = {}
        splits_by_remainder = defaultdict(set)
        for name in set(names):
            words = re.findall("[a-z]+", name.lower())
            if splits := [SPLIT_BY_WORD[word] for word in words if word in SPLIT_BY_WORD]:
                remainder = tuple(word for word in words if word not in SPLIT_BY_WORD and word not in GENERIC_WORDS)
                parsed[name] = splits[-1], remainder
                splits_by_remainder[remainder].add(splits[-1])
        self.certain = {
            name: split
            for name, (split, remainder) in parsed.items()
            if not remainder or len(splits_by_remainder[remainder]) > 1  # sheep_val beside sheep_train
        }
        has_both = {"train", "val"} <= {split for split, _ in parsed.values()}
        self.probable = {name: split for name, (split, _) in parsed.items() if has_both}

    def find_split(self, names: Sequence[str]) -> str:
        """Return the split that the innermost of the path components `names` denotes, or ""."""
        splits = (table[name] for table in (self.certain, self.probable) for name in names[::-1] if name in table)
        return next(splits, "")


def find_annotation_layout(root: Path, images: str | None, masks: str | None) -> Layout | None:
    """Find a COCO, labelme or YOLO export.

    Args:
        root: The directory to search.
        images: The user's option: a directory name, path or pattern.
        masks: The same for annotation files, or one of `FORMATS`.

    Returns:
        The layout, or None if there is no annotation file.
    """
    files = list(_walk_directory(root, MAX_SEARCH_DEPTH))
    image_paths = select_images(_filter_files(files, root, images))
    requested_format = masks.lower() if masks and masks.lower() in FORMATS else None
    label_paths = _filter_files(files, root, None if requested_format else masks)
    exports = _read_json_exports(label_paths) if requested_format != "yolo" else {}
    if requested_format in (None, "yolo") and (records := _read_yolo(label_paths, image_paths, root, (images, masks))):
        exports["yolo"] = _Export(records)
    names = [name for name in exports if requested_format in (None, name)]
    if len(names) > 1:
        choices = " or ".join(f"--masks {name}" for name in names)
        raise UserError(f"{root} holds labels in {len(names)} formats. Choose with {choices}.")
    return _build_layout(exports[names[0]], names[0], image_paths, root) if names else None


def _walk_directory(directory: Path, depth: int) -> Iterator[Path]:
    for path in sorted(directory.glob("*"), key=str):
        if is_hidden(path):
            continue
        if not path.is_dir():
            yield path
        elif depth:
            yield from _walk_directory(path, depth - 1)


def _filter_files(files: list[Path], root: Path, option: str | None) -> list[Path]:
    """Return the files that `option` names: by a pattern, a path, or a directory name at any level."""
    if not option or not Path(option).parts:
        return files
    if Path(option).is_absolute() and Path(option).exists() or ".." in Path(option).parts:
        path = (root / option).resolve()
        return list(_walk_directory(path, MAX_SEARCH_DEPTH)) if path.is_dir() else [path] * path.exists()
    return [file for file in files if any(path.match(option) for path in (file, *file.parents) if root in path.parents)]


def _read_json_exports(files: list[Path]) -> dict[str, _Export]:
    exports: dict[str, _Export] = defaultdict(_Export)
    for path in files:
        if path.suffix.lower() != ".json" or formats.COCO_OTHER_TASKS.match(path.name):
            continue
        document = read_json(path, formats.pack_coco_polygons)
        if not isinstance(document, dict):
            continue
        try:
            if "annotations" in document and "images" in document:
                records, names = formats.parse_coco(path, document)
                exports["coco"].records += records
                exports["coco"].names = names | exports["coco"].names
            elif "shapes" in document and "imagePath" in document:
                exports["labelme"].records.append(formats.parse_labelme(path, document))
        except InvalidFileError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            raise InvalidFileError(path, f"{cause}; correct it in the labeling tool, and export it again") from None
    return dict(exports)


def _read_yolo(files: list[Path], images: list[Path], root: Path, options: Iterable[str | None]) -> list[Record]:
    """A label file has its image's path, with `labels` for `images`. An image without one has no objects."""
    named_parts = (part.lower() for option in options if option for part in Path(option).parts)
    roles = {*IMAGE_DIRECTORIES, *MASK_DIRECTORIES, *named_parts}

    def build_key(path: Path) -> tuple[str, ...]:
        directories = (part for part in _get_parts(path.parent, root) if part.lower() not in roles)
        return *directories, normalize_stem(path.stem)

    texts = [path for path in files if path.suffix.lower() == ".txt" and not TEXT_TABLE_NAME.match(path.name)]
    if not any(map(formats.is_yolo_file, texts)):
        return []
    images = [image for image in images if image.parent.name.lower() not in MASK_DIRECTORIES] or images
    images_by_key = {build_key(image): image for image in images}
    matches = {text: images_by_key.get(build_key(text)) for text in texts}
    records = [
        Record(text, str(image or text.stem), formats.parse_yolo(text))
        for text, image in matches.items()
        if image or formats.is_yolo_file(text)
    ]
    labeled = {image for image in matches.values() if image}
    directories = {image.parent for image in labeled}
    for image in images:
        if image.parent in directories and image not in labeled:
            if (other := images_by_key[build_key(image)]) != image:
                raise InvalidFileError(f"{image} and {other.name}", DUPLICATE_STEM)
            records.append(Record(image, str(image), Annotation((), is_normalized=True)))
    return records


def _build_layout(export: _Export, format_name: str, images: list[Path], root: Path) -> Layout:
    layout = Layout(annotation_format=format_name, names=export.names or None)
    images_by_stem = defaultdict(list)
    for path in images:
        images_by_stem[normalize_stem(path.stem)].append(path)
    file_parts = {
        path: _get_parts(path.parent, root) + ((path.stem,) if format_name == "coco" else ())
        for path in {record.path for record in export.records}
    }
    image_parts = [_get_parts(directory, root) for directory in {path.parent for path in images}]
    split_names = _SplitNames(name for parts in (*file_parts.values(), *image_parts) for name in parts)

    def find_split(path: Path) -> str:
        return split_names.find_split(_get_parts(path.parent, root))

    def match_image(record: Record, split: str) -> Path | None:
        """Tools record paths from other machines, so take the image of that stem whose path fits best."""
        if format_name == "yolo":
            return Path(record.image_name) if Path(record.image_name).is_absolute() else None
        same_stem = images_by_stem.get(normalize_stem(record.path.stem), ())
        siblings = [path for path in same_stem if path.parent == record.path.parent]
        if format_name == "labelme" and len(siblings) == 1:  # both may have been renamed
            return siblings[0]
        recorded = PurePosixPath(record.image_name.replace("\\", "/"))
        candidates = images_by_stem.get(normalize_stem(recorded.stem), [])
        if len(candidates) > 1:
            if (direct := Path(os.path.normpath(record.path.parent / recorded))) in candidates:
                return direct
            scores = {
                path: (
                    _count_shared(path.parts[::-1], recorded.parts[::-1]),
                    _count_shared(path.parts, record.path.parts),
                    find_split(path) == split,
                    _is_outermost(path, recorded, candidates),
                )
                for path in candidates
            }
            candidates = sorted(candidates, key=scores.__getitem__, reverse=True)
            if scores[candidates[0]] == scores[candidates[1]]:
                cause = f"{record.image_name} could be {candidates[0]} or {candidates[1]}"
                raise InvalidFileError(record.path, f"{cause}; name its directory with --images")
        if not candidates:
            return record.path if record.has_embedded_image else None
        is_split_directory = format_name == "coco" and split and find_split(record.path) == split
        if is_split_directory and find_split(candidates[0]) not in ("", split):  # train/0.jpg is not val/0.jpg
            return None
        return candidates[0]

    splits: dict[str, dict[Path, Record]] = defaultdict(dict)
    matched: dict[Path, Record] = {}
    for record in export.records:
        split = split_names.find_split(file_parts[record.path])
        if not (image := match_image(record, split)):
            if split != "test" and not record.may_be_unlabeled:
                layout.diagnostics.add_problem(record.path, MISSING_IMAGE, record.image_name)
        elif (first := matched.setdefault(image, record)) is not record:
            cause = f"two files label one image; remove one, or choose with --masks {first.path.name!r}"
            layout.diagnostics.add_problem(f"{first.path} and {record.path.name}", cause, image.name)
        else:
            splits[split or find_split(image) or "train"][image] = record
    layout.train = _build_pairs(splits["train"] or splits["val"] or splits["test"])
    layout.val = _build_pairs(splits["val"]) if splits["train"] else []
    layout.directories = sorted({path.parent for pair in layout.pairs for path in (pair.photo, pair.mask)})
    layout.possibly_unlabeled = {image for image, record in matched.items() if record.may_be_unlabeled}
    if count := len(set(images) - {pair.photo for pair in layout.pairs}):
        layout.diagnostics.add_note(f"{count:,} images are not read: they have no labels, or are in a test split.")
    return layout


def _count_shared(first: Sequence[str], second: Sequence[str]) -> int:
    return len(os.path.commonprefix([tuple(first), tuple(second)]))


def _is_outermost(image: Path, recorded: PurePosixPath, candidates: list[Path]) -> bool:
    """For `recorded` a.png, images/a.png fits better than images/north/a.png: its base holds every candidate."""
    base = Path(*image.parts[: -len(recorded.parts)])
    return all(path.is_relative_to(base) for path in candidates)


def _build_pairs(records: dict[Path, Record]) -> list[Pair]:
    base = Path(os.path.commonpath({image.parent for image in records})) if records else Path()
    pairs = [
        Pair(image.relative_to(base).with_suffix("").as_posix(), image, record.path, record.annotation)
        for image, record in records.items()
    ]
    return sorted(pairs, key=lambda pair: (pair.name, pair.photo))


def _get_parts(path: Path, root: Path) -> tuple[str, ...]:
    return path.parts[len(root.parts) :] if path.is_relative_to(root) else path.parts[-1:]


def validate_annotations(layout: Layout, options: LabelOptions) -> None:
    """Reject a `layout` of boxes alone, apply `options` to its unannotated images, and note what is assumed."""
    _resolve_unannotated(layout, options)
    shapes_by_source: dict[Path, list[Shape]] = defaultdict(list)
    empty_count = 0
    for pair in layout.pairs:
        assert pair.annotation
        shapes_by_source[pair.mask if layout.annotation_format == "coco" else pair.mask.parent] += (
            pair.annotation.shapes
        )
        empty_count += not pair.annotation.shapes
    for source, shapes in shapes_by_source.items():
        if {shape.type for shape in shapes} == {BOX}:
            raise UserError(f"{source} holds only bounding boxes, which do not outline the objects. {BOX_ADVICE}")
    shapes = [shape for group in shapes_by_source.values() for shape in group]
    is_oriented = layout.annotation_format == "yolo" and formats.are_oriented_boxes(shapes)
    if (is_oriented or shapes and all(shape.is_rectangle for shape in shapes)) and options.masks_hold != "objects":
        raise UserError(
            f"{next(iter(shapes_by_source))} holds only {'oriented ' * is_oriented}bounding boxes, which do not "
            f"outline the objects. {BOX_ADVICE} If each object fills its rectangle, give --masks-hold objects."
        )
    top = "later" if layout.annotation_format == "labelme" else "smaller"
    add_note = layout.diagnostics.add_note
    add_note(f"The labels are {layout.annotation_format} shapes. Where two overlap, the {top} lies on top.")
    if any(shape.is_rectangle for shape in shapes):
        add_note("labelme's rectangles are filled with their class. Outline an object that only lies inside one.")
    if any(shape.type == POLYLINE for shape in shapes):
        add_note("labelme's lines and points are drawn 10 pixels wide, as labelme draws them.")
    if box_count := sum(shape.type == BOX for shape in shapes):
        add_note(f"{box_count:,} objects have a box and no outline, so the pixels in their boxes are ignored.")
    if empty_count:
        add_note(f"{empty_count:,} images have no shapes, and count as all background.")


def _resolve_unannotated(layout: Layout, options: LabelOptions) -> None:
    names = [pair.photo.name for pair in layout.pairs if pair.photo in layout.possibly_unlabeled]
    if not names or options.unannotated == "background":
        return
    if options.unannotated is None and options.background != "none":
        raise UserError(
            f"{len(names):,} images have no annotation ({format_items(names, 3)}), and Label Studio's export does not "
            "say whether anyone labeled them. To skip them, give --ignore unannotated. "
            "If they show none of the classes, give --background unannotated."
        )
    if options.unannotated == "ignore":
        layout.train = [pair for pair in layout.train if pair.photo not in layout.possibly_unlabeled]
        layout.val = [pair for pair in layout.val if pair.photo not in layout.possibly_unlabeled]
        layout.diagnostics.add_note(f"Skipped {len(names):,} images with no annotation: {format_items(names)}.")


def map_annotations(
    table: ClassTable | None, layout: Layout, scans: Sequence[Scan], options: LabelOptions
) -> tuple[LabelMapping, list[Scan]]:
    """Assign class ids to the labels of shapes. The area under no shape is the background, or else is ignored.

    A class keeps its id, unless a foreground class has id 0: then all move up by one, and the background is 0.

    Args:
        table: The class names, if the user or a class file gives them.
        layout: A layout of annotation files.
        scans: The scans of its pairs.
        options: The user's options.

    Returns:
        The mapping, and the scans with their `ids` set to class ids.
    """
    files_by_label = {
        label: pair.mask for pair in layout.pairs if pair.annotation for label in pair.annotation.labels[2:]
    }
    is_indexed = layout.annotation_format == "yolo"
    if table is None and is_indexed:
        raise UserError(
            f"No class names were found for YOLO's classes {format_items(sorted(files_by_label, key=int), 30)}. "
            "Put its data.yaml in the data's directory, or list them from class 0, as in --class-names cat,dog."
        )
    if not files_by_label:
        raise UserError("The annotation files hold no shape with an area. Label with polygons or a brush.")
    names = (table or _build_table(list(files_by_label), layout.names or {})).names
    has_background = any(normalize_class_name(name) in BACKGROUND_NAMES for name in names.values())
    offset = 0
    if options.background in (None, 0) and not has_background:
        options = options._replace(background=0)
        offset = int(0 in names)
    classes = ClassTable({class_id + offset: name for class_id, name in names.items()})
    mapping = infer_label_mapping(classes, [], options, layout.diagnostics)
    ids = {str(id_) if is_indexed else normalize_class_name(name): id_ + offset for id_, name in names.items()}
    if mapping.background is not None:
        ids = dict.fromkeys(BACKGROUND_NAMES, mapping.background) | ids
    ids |= {UNCOVERED_LABEL: IGNORE if mapping.background is None else mapping.background, IGNORE_LABEL: IGNORE}
    _validate_labels(files_by_label, ids, layout.diagnostics)

    def assign_ids(scan: Scan) -> Scan:
        labels = scan.pair.annotation.labels if scan.pair.annotation else []
        return replace(scan, ids=[ids.get(normalize_class_name(labels[value]), IGNORE) for value in scan.values])

    return mapping, list(map(assign_ids, scans))


def _validate_labels(files_by_label: dict[str, Path], ids: dict[str, int], diagnostics: Diagnostics) -> None:
    for label, path in files_by_label.items():
        if normalize_class_name(label) not in ids:
            diagnostics.add_problem(path, f"the label {label!r} is not among the class names; add it to them")


def _build_table(labels: list[str], categories: dict[int, str]) -> ClassTable:
    """Number `labels` by their ids in `categories` if all have a valid one, and otherwise alphabetically."""
    names = {normalize_class_name(label): label for label in sorted(labels, reverse=True)}
    ids = {normalize_class_name(name): class_id for class_id, name in sorted(categories.items(), reverse=True)}
    if all(0 <= ids.get(key, -1) < MAX_ID for key in names):
        return build_class_table({ids[key]: name for key, name in names.items()})
    ordered = sorted(names, key=lambda key: (key not in BACKGROUND_NAMES, key))
    return build_class_table({class_id: names[key] for class_id, key in enumerate(ordered)})
