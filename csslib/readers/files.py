"""List and open input files, and collect the errors and notes about them."""

import base64
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from csslib.data.dataset import MAX_PIXELS
from csslib.errors import UserError

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif")
HEIF_SUFFIXES = (".heic", ".heif")
SUFFIXES = (*JPEG_SUFFIXES, *LOSSLESS_SUFFIXES, ".webp", ".avif", *HEIF_SUFFIXES)
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# After "#", a hex color or a spreadsheet's error value is data. Excel's `sep=;` and a Markdown fence are not.
COMMENT_LINE = re.compile(r"\s*#(?![0-9a-fA-F]{6}\b|N/A|[A-Z/0]+[!?])|sep=.\s*$|```")
MAX_TEXT_BYTES = 32_000_000
MAX_JSON_BYTES = 1_000_000_000
MAX_ARRAY_BYTES = 12_000_000  # of JSON numbers in one array
MAX_POINTS = 100_000  # in one polygon or polyline
MAX_NESTING = 32
MAX_FILES_LISTED = 50  # for each cause
TOO_MANY_PIXELS = f"more than the limit of {MAX_PIXELS:,} pixels; scale it down"
TOO_MANY_POINTS = f"a polygon has more than the limit of {MAX_POINTS:,} points; simplify it"
TOO_DEEP = f"nested more than the limit of {MAX_NESTING} levels"
DAMAGED = "truncated or damaged"
MODIFIED = "changed since the directory was opened; start again"
DUPLICATE_STEM = "two files with one stem; rename or remove one"

type Size = tuple[int, int]  # width, height
type Transpose = Image.Transpose | None
type JsonObject = dict[str, Any]


class InvalidFileError(UserError):
    """An error in one `file`. `cause` is free of per-file `detail`, so that a report can group files by it."""

    def __init__(self, file: object, cause: str = "", detail: str = "") -> None:
        self.file = file
        self.cause = cause
        self.detail = detail
        self.location = f"{file} ({detail})" if detail else str(file)
        super().__init__(f"{self.location}: {cause}" if cause else self.location)


@dataclass
class Diagnostics:
    """The notes and per-file errors that accumulate while a directory is read."""

    notes: list[str] = field(default_factory=list)
    problems: list[InvalidFileError] = field(default_factory=list)

    def add_note(self, note: str) -> None:
        """Record `note`, unless it is already recorded."""
        if note not in self.notes:
            self.notes.append(note)

    def add_problem(self, file: object, cause: str, detail: str = "") -> None:
        """Record an error in `file`; see `BadFile`."""
        self.problems.append(InvalidFileError(file, cause, detail))

    def build_error(self, root: Path, summary: str = "") -> UserError:
        """Return one error: `summary`, then the problems grouped by cause, with paths relative to `root`."""
        files_by_cause = defaultdict(list)
        for problem in self.problems:
            files_by_cause[problem.cause].append(problem.location.removeprefix(str(root)).lstrip("/\\"))
        lines = [summary] if summary else []
        if count := len(self.problems):
            lines.append(f"{count:,} problem{'s' * (count > 1)} in {root}")
        for cause, files in files_by_cause.items():
            lines += [f"  {cause}:", *(f"    {file}" for file in files[:MAX_FILES_LISTED])]
            if len(files) > MAX_FILES_LISTED:
                lines.append(f"    and {len(files) - MAX_FILES_LISTED:,} more")
        return UserError("\n".join(lines))


@contextmanager
def open_image(path: Path, page: int = 0) -> Iterator[Image.Image]:
    """Open `page` of an image file lazily. Any decoding error inside the block is raised as `BadFile`."""
    try:
        source = io.BytesIO(read_embedded_image(path)) if path.suffix.lower() == ".json" else path
        with Image.open(source, formats=_load_formats(path)) as image:
            if page:
                image.seek(page)
            validate_image_size(*image.size, path)
            yield image
    except InvalidFileError:
        raise
    except Image.DecompressionBombError:
        raise InvalidFileError(path, TOO_MANY_PIXELS) from None
    except Image.UnidentifiedImageError:
        reject_lfs_pointer(path)
        raise InvalidFileError(path, f"empty, damaged or not an image ({', '.join(FORMATS)})") from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, RuntimeError) as error:  # by Pillow's decoders
        raise InvalidFileError(path, getattr(error, "strerror", None) or DAMAGED) from error


def _load_formats(path: Path) -> tuple[str, ...]:
    """Return the Pillow formats to try for `path`, registering the HEIF plug-in if its suffix needs it."""
    if path.suffix.lower() not in HEIF_SUFFIXES:
        return FORMATS
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise InvalidFileError(path, "HEIC needs Pillow's plug-in: pip install pillow-heif") from None
    register_heif_opener()
    return (*FORMATS, "HEIF")


def read_embedded_image(path: Path) -> bytes:
    """Return the encoded image in the `imageData` of the labelme file at `path`."""
    document = read_json(path)
    try:
        return base64.b64decode(document["imageData"])
    except (KeyError, TypeError, ValueError):
        raise InvalidFileError(path, "its imageData is missing or is not base64") from None


def reject_lfs_pointer(path: Path) -> None:
    """Raise `BadFile` if `path` is the text stub that Git LFS leaves in place of a file."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise InvalidFileError(path, "a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def validate_image_size(width: int, height: int, name: object) -> None:
    """Raise `BadFile` for `name` unless `width` × `height` is between 1 and `MAX_PIXELS`."""
    if not (width > 0 and 0 < width * height <= MAX_PIXELS):
        raise InvalidFileError(
            name, TOO_MANY_PIXELS if min(width, height) > 0 else "has no pixels", f"{width}×{height}"
        )


def get_exif_transpose(image: Image.Image) -> Transpose:
    """Load `image`, and return the transpose that its EXIF orientation asks for."""
    image.load()  # Pillow transposes a TIFF on loading, and drops its tag
    return EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def apply_transpose(image: Image.Image, transpose: Transpose) -> Image.Image:
    """Return `image` after `transpose`, without the metadata that would transpose it again."""
    if transpose is None:
        return image
    image = image.transpose(transpose)
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return image


def _validate_text_file(path: Path, max_bytes: int) -> None:
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise InvalidFileError(path, f"larger than the limit of {max_bytes:,} bytes", f"{size:,} bytes")
        reject_lfs_pointer(path)
    except OSError as error:
        raise InvalidFileError(path, str(error.strerror)) from error


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of the UTF-8 file at `path`, which has at most `max_bytes`."""
    _validate_text_file(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidFileError(path, "not UTF-8 text; save it as UTF-8") from None


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """Return the lines of `read_text(path, max_bytes)` that are neither blank nor comments, with their endings."""
    lines = read_text(path, max_bytes).splitlines(keepends=True)
    return [line for line in lines if line.strip() and not COMMENT_LINE.match(line)]


def read_json(path: Path, object_hook: Callable[[JsonObject], JsonObject] | None = None) -> Any:
    """Parse the JSON file at `path`, passing each object through `object_hook`."""
    _validate_text_file(path, MAX_JSON_BYTES)
    with path.open("rb") as file:  # the parser would allocate the whole array before any limit could apply
        while len(block := file.read(MAX_ARRAY_BYTES)) == MAX_ARRAY_BYTES:
            if b'"' not in block and b"," in block:
                raise InvalidFileError(path, TOO_MANY_POINTS, f"an array of over {MAX_ARRAY_BYTES:,} bytes")
    text = read_text(path, MAX_JSON_BYTES)
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise InvalidFileError(path, "truncated, or not valid JSON; export it again", f"line {error.lineno}") from None
    except ValueError:  # Python's limit on the digits of an integer
        raise InvalidFileError(path, "holds an integer with thousands of digits") from None
    except RecursionError:
        raise InvalidFileError(path, TOO_DEEP) from None


def is_hidden(path: Path) -> bool:
    """Return whether `path` is a hidden or system file, or a directory that `predict` writes beside its labels."""
    if path.name in ("overlays", "confidence"):
        return (path.parent / "classes.yaml").is_file()
    return path.name.startswith(".") or path.name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def is_image(path: Path) -> bool:
    """Return whether `path` has an image suffix and is not hidden."""
    return path.suffix.lower() in SUFFIXES and not is_hidden(path)


def select_images(paths: Iterable[Path]) -> list[Path]:
    """Return the images among `paths`, without HEIC and AVIF originals that have a converted copy beside them."""
    images = list(filter(is_image, paths))
    originals = {path for path in images if path.suffix.lower() in (".avif", *HEIF_SUFFIXES)}
    converted = {path.with_suffix("") for path in images if path not in originals} if originals else set()
    return [path for path in images if path not in originals or path.with_suffix("") not in converted]


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory`, sorted by name."""
    try:
        return sorted(directory.iterdir(), key=str)
    except OSError as error:
        raise InvalidFileError(directory, str(error.strerror)) from error


def list_image_files(directory: Path) -> list[Path]:
    """Return the images directly in `directory`."""
    return select_images(list_directory(directory))


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the directories directly in `directory` that are not hidden."""
    return [path for path in list_directory(directory) if not is_hidden(path) and path.is_dir()]


def normalize_stem(stem: str) -> str:
    """Return `stem` in NFC, since macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", stem)


def index_by_stem(stems_and_files: Iterable[tuple[str, Path]], problems: list[InvalidFileError]) -> dict[str, Path]:
    """Index `stems_and_files` by stem, and append an error to `problems` for each duplicate stem."""
    files: dict[str, Path] = {}
    for stem, path in stems_and_files:
        first = files.setdefault(normalize_stem(stem), path)
        if first != path:
            problems.append(InvalidFileError(f"{first} and {path.name}", DUPLICATE_STEM))
    return files


def format_items(items: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` of `items` with commas, and count the rest."""
    texts = list(map(str, items))
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")
