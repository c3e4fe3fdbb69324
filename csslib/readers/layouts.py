"""Find the image and mask directories of each split and group, and pair their files."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from csslib.errors import UserError
from csslib.readers.files import (
    LOSSLESS_SUFFIXES,
    Diagnostics,
    format_items,
    index_by_stem,
    is_hidden,
    list_directory,
    list_image_files,
    list_subdirectories,
    normalize_stem,
)
from csslib.readers.masks import is_plausible_mask
from csslib.readers.rasterization import Annotation

type StemmedFiles = list[tuple[str, Path]]  # each file with its stem, prefixed by any subdirectories

IMAGE_DIRECTORIES = ("images", "jpegimages", "image", "imgs", "img", "img_dir", "photos", "leftimg8bit", "imagestr")
MASK_DIRECTORIES = (
    *("masks", "segmentationclass", "labels", "annotations", "mask", "label", "annot", "ann_dir", "gt"),
    *("segmentationclasspng", "masks_machine", "gtfine", "ground_truth", "groundtruth", "segmentations"),
    *("masks_semantic_rgb", "labelstr"),
)
SPLIT_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_BY_WORD = {word: split for split, words in SPLIT_WORDS.items() for word in words}
PATH_TEMPLATES = ("{split}/{name}", "{name}/{split}", "{split}{name}", "{split}_{name}", "{name}_{split}")
MAX_GROUP_DEPTH = 3  # as in train/town/tile/
MASK_WORD = re.compile(r"(?i)(^|[-_.])(mask|label|seg|segmentation|gt)s?([-_.\d]|$)")
MASK_SUFFIX = re.compile(r"(?i)([-_.](mask|label|labels|seg|gt|L)|\.jpe?g|\.png)$")
VARIANT_SUFFIX = re.compile(r"[-_.][^-_./]*[^\W\d_][^-_./]*$")  # a last word, such as _labelIds or _1stHO
NON_LABEL_WORD = re.compile(
    r"(?i)colou?r|instance|object|visual|vi[sz]\b|overlay|human|preview|depth|disparity|predict|semantic_rgb"
)


class PairingError(UserError):
    """The names of the images and of the masks have nothing in common."""


class Pair(NamedTuple):
    """An image file and its labels."""

    name: str
    photo: Path
    mask: Path  # a mask file, or the file that `annotation` comes from
    annotation: Annotation | None = None
    page: int | None = None  # of a stack


@dataclass
class Layout:
    """The pairs of a directory, by split."""

    train: list[Pair] = field(default_factory=list)
    val: list[Pair] = field(default_factory=list)
    directories: list[Path] = field(default_factory=list)  # those read
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    annotation_format: str | None = None  # None for mask files
    names: dict[int, str] | None = None  # the classes, if annotation files list them
    possibly_unlabeled: set[Path] = field(default_factory=set)  # images; see `Record.may_be_unlabeled`

    @property
    def pairs(self) -> list[Pair]:
        """The training pairs, then the validation pairs."""
        return self.train + self.val

    def index_files(
        self, image_directory: Path, mask_directory: Path, masks: str | None = None
    ) -> tuple[dict[str, Path], dict[str, Path]]:
        """Return the files of `image_directory` and `mask_directory` by image stem. `masks` is the user's option."""
        option_directory, pattern = parse_masks_option(masks)
        images = self._list_files(image_directory, mask_directory)
        if mask_directory == image_directory:
            mask_paths = set(_select_masks([path for _, path in images], pattern))
            mask_files = [(stem, path) for stem, path in images if path in mask_paths]
            images = [(stem, path) for stem, path in images if path not in mask_paths]
        else:
            mask_files = self._list_files(mask_directory, image_directory)
            mask_files = [(stem, path) for stem, path in mask_files if fnmatchcase(path.name, pattern or "*")]
        mask_files = _match_stems(images, mask_files, self.diagnostics, option_directory or "")
        return index_by_stem(images, self.diagnostics.problems), index_by_stem(mask_files, self.diagnostics.problems)

    def pair_files(self, images: dict[str, Path], masks: dict[str, Path], stems: set[str] | None = None) -> list[Pair]:
        """Pair `images` with `masks` for the given `stems`, or for every stem. A missing file is a problem."""
        pairs = []
        for stem in sorted(images.keys() | masks.keys() if stems is None else stems):
            if stem in images and stem in masks:
                pairs.append(Pair(stem, images[stem], masks[stem]))
            elif stem in images:
                self.diagnostics.add_problem(images[stem], "this image's mask is missing")
            elif stem in masks:
                self.diagnostics.add_problem(masks[stem], "this mask's image is missing")
            else:
                self.diagnostics.add_problem(stem, "listed in a split, but both image and mask are missing")
        return pairs

    def _list_files(self, directory: Path, counterpart: Path, prefix: str = "") -> StemmedFiles:
        """Subdirectories are read if `counterpart` mirrors them, or if `directory` has no image of its own."""
        self.directories.append(directory)
        paths = list_image_files(directory)
        files = [(normalize_stem(prefix + path.stem), path) for path in paths]
        skipped_count = len(list_directory(directory)) - len(paths)
        for child in list_subdirectories(directory):
            mirror = counterpart / child.name
            is_mirrored = mirror != child and child.name.lower() not in SPLIT_BY_WORD and _has_images(mirror)
            if not paths or is_mirrored and _has_images(child):
                files += self._list_files(child, mirror, f"{prefix}{child.name}/")
                skipped_count -= 1
        if paths and skipped_count:
            note = f"{directory.name}: read {len(paths):,} image files, skipped {skipped_count:,} other entries."
            self.diagnostics.add_note(note)
        return files


class DirectoryIndex:
    """The directories up to two levels under `root`, by lowercase relative path."""

    def __init__(self, root: Path) -> None:
        self.root = root
        paths = (path for child in list_subdirectories(root) for path in (child, *_list_readable(child)))
        self.paths = {path.relative_to(root).as_posix().lower(): path for path in paths}

    def find_directory(self, names: tuple[str, ...], split_words: tuple[str, ...]) -> Path | None:
        """Return the first directory with images that has one of `names`, in the split named by `split_words`."""
        keys = [form.format(split=word, name=name) for name in names for word in split_words for form in PATH_TEMPLATES]
        candidates = (self.paths.get(key.lower().strip("/"), self.root / key) for key in keys or names)
        return next(filter(_has_images, candidates), None)

    def format_paths(self, directories: list[Path] | None = None) -> str:
        """List the first few of `directories`, or of all."""
        return format_items((os.path.relpath(path, self.root) for path in directories or self.paths.values()), 12)


def parse_masks_option(masks: str | None) -> tuple[str | None, str | None]:
    """Split the option `masks` into a directory and a file name pattern, either of which may be None."""
    if not masks or "*" not in Path(masks).name:
        return masks, None
    return str(Path(masks).parent) if len(Path(masks).parts) > 1 else None, Path(masks).name


def find_mask_layout(root: Path, images: str | None = None, masks: str | None = None) -> Layout | None:
    """Find image and mask directories, with splits above, below or in their names, or with none.

    Args:
        root: The directory to search.
        images: The user's option: the image directory's name or path.
        masks: The same for masks, optionally ending in a file name pattern.

    Returns:
        The layout, or None if there are no such directories.
    """
    index = DirectoryIndex(root)
    layout = Layout()
    directories = {}
    option_directory, pattern = parse_masks_option(masks)
    for split, words in (*SPLIT_WORDS.items(), ("all", ())):
        image_directory = index.find_directory((images,) if images else IMAGE_DIRECTORIES, words)
        mask_directory = index.find_directory((option_directory,) if option_directory else MASK_DIRECTORIES, words)
        if not image_directory and not images:  # images may lie directly in the split's directory
            candidates = [index.paths[word] for word in words if word in index.paths] if words else [root]
            if not words and mask_directory and root not in (mask_directory, *mask_directory.parents):
                image_directory = root if _has_images(root) else None  # as after `predict ROOT --out MASKS`
            image_directory = next(filter(list_image_files, candidates), image_directory)
        if image_directory and not (mask_directory or option_directory):
            mask_directory = image_directory if _select_masks(list_image_files(image_directory), pattern) else None
        if image_directory and mask_directory:
            directories[split] = image_directory, mask_directory
        elif split in ("train", "val") and (unpaired := image_directory or mask_directory):
            missing = "mask" if image_directory else "image"
            layout.diagnostics.add_problem(unpaired, f"no {missing} directory goes with it")
    if not directories:
        return None
    first = next(split for split in ("train", "val", "all", "test") if split in directories)
    if first == "val" and "all" in directories and list_image_files(directories["all"][0]):
        first = "all"
    if not masks:
        _validate_unique_mask_directory(index, SPLIT_WORDS.get(first, ()), *directories[first])
    layout.train = layout.pair_files(*layout.index_files(*directories[first], masks))
    if first != "val" and "val" in directories:
        layout.val = layout.pair_files(*layout.index_files(*directories["val"], masks))
    used = {path for directory in layout.directories for path in (directory, *directory.parents)}
    if unused := [path for path in index.paths.values() if path not in used and path.parent in used]:
        layout.diagnostics.add_note(f"Directories not read: {index.format_paths(unused)}.")
    return layout


def find_grouped_layout(
    root: Path, images: str | None, masks: str | None, depth: int = MAX_GROUP_DEPTH
) -> Layout | None:
    """Apply `find_mask_layout` to each tile, town or patient up to `depth` under `root`, and join the results."""
    groups = {}
    for child in _list_readable(root) if depth else ():
        if group := find_mask_layout(child, images, masks) or find_grouped_layout(child, images, masks, depth - 1):
            groups[child] = group
    groups = {path: group for path, group in groups.items() if SPLIT_BY_WORD.get(path.name.lower()) != "test"} or groups
    if not groups:
        return None
    layout = Layout()
    layout.diagnostics.notes = next(iter(groups.values())).diagnostics.notes  # the first group's stand for all
    for child, group in groups.items():
        split = SPLIT_BY_WORD.get(child.name.lower())
        prefix = "" if split else f"{child.name}/"
        for pairs, target in ((group.train, layout.val if split == "val" else layout.train), (group.val, layout.val)):
            target += [pair._replace(name=prefix + pair.name) for pair in pairs]
        layout.directories += group.directories
        layout.diagnostics.problems += group.diagnostics.problems
    if not layout.train:
        layout.train, layout.val = layout.val, []
    if unused := [child.name for child in list_subdirectories(root) if child not in groups]:
        layout.diagnostics.add_note(f"Directories not read: {format_items(unused, 12)}.")
    return layout


def reject_brush_export(files: list[Path]) -> None:
    """Raise if `files` are Label Studio's brush masks, whose task numbers only its database maps to images."""
    if path := next((path for path in files if re.match(r"task-\d+-annotation-\d+-by-", path.name)), None):
        raise PairingError(
            f"{path.parent} is a Label Studio brush export. Names such as {path.name} give a task's number, and "
            "nothing says which image a task is. Export the project again as `Brush labels to COCO`, or as `COCO` "
            "for polygons, and put the images beside its JSON file."
        )


def _validate_unique_mask_directory(
    index: DirectoryIndex, split_words: tuple[str, ...], image_directory: Path, mask_directory: Path
) -> None:
    """A directory called masks may hold regions of interest, with the labels beside it under any name."""
    word = "|".join(sorted(SPLIT_BY_WORD, key=len, reverse=True))
    names = {re.sub(f"(?i)^({word})_?|_({word})$", "", path.name) for path in index.paths.values()} - {""}
    candidates = {path: name for name in sorted(names) if (path := index.find_directory((name,), split_words))}
    for directory, name in candidates.items():
        if directory in (image_directory, mask_directory) or NON_LABEL_WORD.search(name):
            continue
        try:
            images, masks = Layout().index_files(image_directory, directory)
        except UserError:
            continue
        paired = [path for stem, path in masks.items() if stem in images]
        if len(paired) > len(masks) / 2 and is_plausible_mask(paired[0]):
            raise UserError(
                f"{index.format_paths([mask_directory])}/ and {index.format_paths([directory])}/ could both be the "
                f"labels in {index.root}. Choose with --masks {candidates.get(mask_directory, '*_mask.*')!r} "
                f"or --masks {name!r}."
            )


def _select_masks(files: list[Path], pattern: str | None) -> list[Path]:
    """Return the masks in a directory that also holds the images."""
    if pattern:
        return [path for path in files if fnmatchcase(path.name, pattern)]
    masks = [path for path in files if MASK_SUFFIX.search(path.stem)]
    masks = masks or [path for path in files if MASK_WORD.search(path.stem) and path.suffix.lower() != ".jpg"]
    if len(masks) in (0, len(files)):
        masks = _select_masks_by_format(files)
    return [] if masks and masks[0].with_suffix(".json").exists() else masks  # labelme annotates it: it is an image


def _select_masks_by_format(files: list[Path]) -> list[Path]:
    """Where most stems come twice, as in 1.jpg and 1.png, return the files of the format that holds masks."""
    stem_counts = Counter(path.with_suffix("") for path in files)
    for suffix in LOSSLESS_SUFFIXES:
        masks = [path for path in files if path.suffix.lower() == suffix]
        paired = [path for path in masks if stem_counts[path.with_suffix("")] > 1]
        if len(paired) > len(stem_counts) / 2 and any(map(is_plausible_mask, paired[:3])):
            return masks
    return []


def _match_stems(images: StemmedFiles, masks: StemmedFiles, diagnostics: Diagnostics, directory: str) -> StemmedFiles:
    """Return `masks`, each under its image's stem if it has an image. `directory` is the option's, for messages."""
    stems = {stem for stem, _ in images}
    by_suffix = _strip_mask_suffixes(masks, stems)
    if not images or all(stem in stems for stem, _ in by_suffix):
        return by_suffix
    reject_brush_export([path for _, path in masks])
    if images[0][1].parent.name == "imagesTr" and {f"{masks[0][0]}_0000", f"{masks[0][0]}_0001"} <= stems:
        raise UserError(
            f"{images[0][1].parent} has a file for each channel of an image, such as {masks[0][0]}_0001. "
            "Merge each image's channels into one multi-band TIFF."
        )
    masks = _select_variant(masks, len(images), diagnostics, directory)
    by_suffix = _strip_mask_suffixes(masks, stems)
    by_part = _match_varying_parts(images, masks)
    suffix_count = len(stems.intersection(stem for stem, _ in by_suffix))
    part_count = len(stems.intersection(stem for stem, _ in by_part))
    if max(suffix_count, part_count) < min(len(images), len(masks)) / 2:
        raise PairingError(
            f"The masks' names do not pair with the images': an image is {images[0][1]}, and a mask is {masks[0][1]}. "
            "Files pair by stem, or by the part of the name that varies, as in image_001 and mask_001, and each "
            "image has one mask. Rename the masks, or name the right directories with --images and --masks."
        )
    if part_count <= suffix_count:
        return by_suffix
    stem, mask = next(file for file in by_part if file[0] in stems)
    diagnostics.add_note(f"Files pair by the part of the name that varies: {dict(images)[stem].name} with {mask.name}.")
    return by_part


def _strip_mask_suffixes(masks: StemmedFiles, image_stems: set[str]) -> StemmedFiles:
    return [(stem if stem in image_stems else MASK_SUFFIX.sub("", stem), path) for stem, path in masks]


def _match_varying_parts(images: StemmedFiles, masks: StemmedFiles) -> StemmedFiles:
    """Return no masks unless the varying parts are unique among the images and among the masks."""
    stems = dict(zip(_find_varying_parts(images), (stem for stem, _ in images), strict=True))
    parts = _find_varying_parts(masks)
    if len(stems) < len(images) or len(set(parts)) < len(masks):
        return []
    return [(stems.get(part, f"/{stem}"), path) for part, (stem, path) in zip(parts, masks, strict=True)]


def _find_varying_parts(files: StemmedFiles) -> list[tuple[str, ...]]:
    """Return each stem's words and numbers, without the prefix, the suffix and the words that all stems share."""
    names = [[word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", stem.casefold())] for stem, _ in files]
    for _ in ("prefix", "suffix"):
        shared_length = len(os.path.commonprefix(names))
        names = [name[shared_length:][::-1] for name in names]
    shared_words = {word for word in set.intersection(*map(set, names)) if word.isalpha()}
    return [tuple(word for word in name if word not in shared_words) for name in names]


def _select_variant(masks: StemmedFiles, image_count: int, diagnostics: Diagnostics, directory: str) -> StemmedFiles:
    """Where each image has several mask files, as in Cityscapes, return those that hold the class ids."""
    variants: dict[str, StemmedFiles] = defaultdict(list)
    for stem, path in masks:
        variants[match[0] if (match := VARIANT_SUFFIX.search(stem)) else ""].append((stem, path))
    if len(variants) < 2 or len(masks) < 1.5 * image_count or min(map(len, variants.values())) <= image_count / 2:
        return masks
    suffixes = [suffix for suffix in variants if not NON_LABEL_WORD.search(suffix)] or list(variants)
    suffixes = [suffix for suffix in suffixes if "trainid" in suffix.lower()] or suffixes  # derived from labelIds
    examples = {suffix: variants[suffix][0][1] for suffix in suffixes}
    if len(suffixes) > 1:
        patterns = (
            Path(directory, f"*{suffix}{path.suffix}").as_posix() for suffix, path in examples.items() if suffix
        )
        raise UserError(
            f"Each image has several masks, such as {' and '.join(examples[suffix].name for suffix in suffixes[:3])}. "
            f"Choose with {' or '.join(f'--masks {pattern!r}' for pattern in patterns)}. "
            "If each holds one class, merge them into one mask of class ids."
        )
    diagnostics.add_note(
        f"Each image has {len(variants)} label files; those like {examples[suffixes[0]].name} are read."
    )
    return variants[suffixes[0]]


def _list_readable(directory: Path) -> list[Path]:
    """Return the readable subdirectories: an unrelated one that is not, such as lost+found, is no error."""
    paths = sorted(directory.glob("*/"))
    return [path for path in paths if not is_hidden(path) and path.is_dir() and os.access(path, os.R_OK)]


def _has_images(directory: Path) -> bool:
    return directory.is_dir() and (
        bool(list_image_files(directory)) or any(map(_has_images, list_subdirectories(directory)))
    )
