"""Pascal VOC with SBD, ADE20K and Cityscapes: their downloads, class names and layouts."""

import os
import re
import shutil
import sys
import tarfile
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import pooch
from filelock import FileLock

from csslib.data.dataset import IGNORE
from csslib.errors import UserError
from csslib.readers.class_tables import ClassTable, build_class_table
from csslib.readers.files import InvalidFileError, list_directory, list_image_files, normalize_stem, read_lines
from csslib.readers.layouts import SPLIT_WORDS, Layout

TIMEOUT_SECONDS = 60.0  # without data from the host


@dataclass(frozen=True)
class Archive:
    """A data set's download."""

    url: str
    md5: str
    directory: str  # at the top of the archive
    substitute: str | None = None  # a directory in the cache that makes the archive unnecessary


DOWNLOADS = {  # the first archive's directory is the one to open
    "voc": (
        Archive(
            "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
            md5="6cd6e144f989b92b3379bac3b3de84fd",
            directory="VOCdevkit",
        ),
        Archive(
            "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/benchmark.tgz",
            md5="82b4d87ceb2ed10f6038a1cba92111cb",
            directory="benchmark_RELEASE",
            substitute="VOCdevkit/VOC2012/SegmentationClassAug",
        ),
    ),
    "ade": (
        Archive(
            "https://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
            md5="7328b3957e407ddae1d3cbf487f149ef",
            directory="ADEChallengeData2016",
        ),
    ),
}
VOC_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
VOC_TRAIN_COUNT = 10_582  # with SBD's masks
ADE_TABLE = "objectInfo150.txt"
CITYSCAPES_NAMES = (  # by training id
    *("road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign", "vegetation"),
    *("terrain", "sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"),
)
CITYSCAPES_LABEL_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)  # by training id


def fetch_archive(archive: Archive) -> Path:
    """Return the directory of `archive` in the cache, downloading and extracting it unless it is there."""
    cache = Path(os.environ.get("CSSLIB_CACHE") or pooch.os_cache("csslib")).expanduser()
    directory = cache / archive.directory
    path = cache / archive.url.rsplit("/", 1)[1]
    if archive.substitute and (cache / archive.substitute).is_dir():
        return cache / archive.substitute
    if directory.is_dir():  # without the lock, so that a read-only cache works
        return directory
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not directory.is_dir():
                _retrieve_archive(archive, path, directory)
    except OSError as error:
        raise UserError(f"Cannot write to {cache}: {error}. Set CSSLIB_CACHE to another directory.") from error
    return directory


def _retrieve_archive(archive: Archive, path: Path, directory: Path) -> None:
    """Extract into a temporary directory, so that a partial extraction is never taken for the data."""
    if path.exists() and (md5 := pooch.file_hash(str(path), "md5")) != archive.md5:  # pooch would overwrite it
        raise UserError(
            f"{path} has the checksum {md5}, not {archive.md5}. It was kept: delete it to download it again, "
            "or extract it yourself if you trust it."
        )
    temporary = path.with_name(path.name + ".unpacking")
    shutil.rmtree(temporary, ignore_errors=True)  # a killed process may have left it
    extractor = (pooch.Unzip if path.suffix == ".zip" else pooch.Untar)(extract_dir=temporary.name)
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, progressbar=sys.stderr.isatty(), chunk_size=1 << 20)
    try:
        pooch.retrieve(archive.url, f"md5:{archive.md5}", path.name, path.parent, extractor, downloader)
        (temporary / directory.name).rename(directory)
    except (OSError, ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        if path.exists():
            raise UserError(f"Could not extract {path}, which was kept: {error}") from error
        advice = f"Try again, or get the file elsewhere and save it as {path}."
        raise UserError(f"Could not download {archive.url}: {str(error).rstrip('.')}. {advice}") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def has_voc_layout(root: Path) -> bool:
    """Return whether `root` has VOC's directories, which labelme and CVAT also write."""
    return (root / "JPEGImages").is_dir() and _find_voc_masks(root).is_dir()


def is_pascal_voc(root: Path, layout: Layout) -> bool:
    """Return whether the `layout` of `root` holds VOC's own images: by their names, or for 2007 by their XML files."""
    if all(re.fullmatch(r"20(0[7-9]|1[0-2])_\d{6}", pair.name) for pair in layout.pairs):
        return True
    path = root / "Annotations" / f"{layout.pairs[0].name}.xml"
    return path.is_file() and b"The VOC2007 Database" in path.read_bytes()


def read_voc_layout(root: Path) -> Layout:
    """Return the pairs of `root`, split by the lists in ImageSets, with SBD's masks if they are present."""
    layout = Layout()
    add_note = layout.diagnostics.add_note
    images, masks = layout.index_files(root / "JPEGImages", _find_voc_masks(root))
    lists = {path.stem.lower(): path for path in sorted(root.glob("ImageSets/Segmentation*/*.txt"), reverse=True)}

    def read_lists(*names: str) -> set[str]:
        return {stem for name in names if name in lists for stem in _read_stems(lists[name])}

    val = read_lists(*SPLIT_WORDS["val"])
    train = read_lists(*SPLIT_WORDS["train"], "default")
    if not train:  # beside a list, images without masks are normal: VOC has 14,000
        train = (set(masks) if lists else images.keys() | masks.keys()) - read_lists(*SPLIT_WORDS["test"])
    if sbd := _find_sbd_masks(root):
        extra = {path.stem: path for path in sbd.glob("[!.]*") if path.suffix in (".png", ".mat")}
        train |= extra.keys() | read_lists("train_aug", "trainaug")
        if sbd.name == "cls":
            train.update(*(_read_stems(path) for name in ("train", "val") for path in sbd.parent.glob(f"{name}.txt")))
        masks = extra | masks  # VOC's own masks are the finer ones
        add_note(f"Training uses SBD's masks from {sbd}, without the validation images.")
    unlabeled = (train | val) - masks.keys() if (root / "labelmap.txt").is_file() and lists else set()
    if unlabeled:
        add_note(f"Skipped {len(unlabeled):,} listed images with no mask, as CVAT leaves those never labeled.")
    layout.train = layout.pair_files(images, masks, train - val - unlabeled)
    layout.val = layout.pair_files(images, masks, val - unlabeled)
    if not layout.train:
        layout.train, layout.val = layout.val, []
    if not sbd and root.name == "VOC2012" and is_pascal_voc(root, layout):
        add_note(
            f"No SBD masks were found, so training has {len(train - val):,} images, not the published "
            f"{VOC_TRAIN_COUNT:,}. Put SegmentationClassAug in VOC2012, or benchmark_RELEASE beside VOCdevkit."
        )
    if unlisted_count := len(images.keys() - train - val):
        add_note(f"Skipped {unlisted_count:,} images that are in neither the training nor the validation list.")
    return layout


def _find_voc_masks(root: Path) -> Path:
    """Older labelme fills SegmentationClass with arrays, and writes its masks to SegmentationClassPNG."""
    default = root / "SegmentationClass"
    legacy = root / "SegmentationClassPNG"
    return legacy if legacy.is_dir() and not (default.is_dir() and list_image_files(default)) else default


def _read_stems(path: Path) -> set[str]:
    """A line is a stem, or `/JPEGImages/stem.jpg /SegmentationClassAug/stem.png`."""
    lines = (normalize_stem(line.strip()) for line in read_lines(path))
    return {Path(line.split()[0]).stem if "JPEGImages/" in line else line for line in lines}


def _find_sbd_masks(root: Path) -> Path | None:
    bases = (root, *root.parents[:2]) if root.name == "VOC2012" else (root,)
    paths = [root / "SegmentationClassAug", root / "cls", *(base / "benchmark_RELEASE/dataset/cls" for base in bases)]
    return next((path for path in paths if path.is_dir() and list_directory(path)), None)


def read_ade_table(path: Path) -> ClassTable:
    """Read ADE20K's class file at `path`. Each class takes the first of its synonyms that no earlier class has."""
    names = ["background"]
    for line in map(str.strip, read_lines(path)[1:]):
        synonyms = [synonym.strip() for synonym in line.split("\t")[-1].split(",")]
        if line.split("\t")[0].strip() != str(len(names)):
            raise InvalidFileError(path, f"expected class {len(names)} and tabs in {line!r}")
        names.append(next((name for name in synonyms if name not in names), f"{synonyms[0]} {len(names)}"))
    return build_class_table(names)


def resolve_cityscapes_table(table: ClassTable | None, layout: Layout) -> ClassTable | None:
    """If `layout` has Cityscapes' masks, and `table` is None or 19 plain names, return the 19 training classes."""
    match = re.search(r"_gt(?:Fine|Coarse)_label(Train)?Ids$", layout.train[0].mask.stem)
    if not match or table and (table.has_ids or table.colors or len(table.names) != len(CITYSCAPES_NAMES)):
        return table
    table = replace(table or build_class_table(CITYSCAPES_NAMES), has_ids=True)
    layout.diagnostics.add_note("The masks are Cityscapes': its 19 training classes are read, and the rest is ignored.")
    if match[1]:
        return table
    training_ids = {label_id: training_id for training_id, label_id in enumerate(CITYSCAPES_LABEL_IDS)}
    return replace(table, value_map=dict.fromkeys(range(-1, 34), IGNORE) | training_ids)
