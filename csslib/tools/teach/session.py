"""A painting session: its images, classes, strokes and undo history, and saving it as a run."""

import math
from itertools import count
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np
from PIL import Image

from csslib.config import validate
from csslib.data.dataset import normalize_name
from csslib.data.transforms import Box
from csslib.errors import UserError, describe_unknown_name
from csslib.methods.plugins import STATISTICS
from csslib.protocol import train
from csslib.readers.class_tables import build_class_table
from csslib.readers.files import index_by_stem, is_hidden, list_directory
from csslib.readers.images import compute_file_digest, find_images, read_image
from csslib.runs.files import CONFIG, FORMAT, write_json
from csslib.runs.run import Run, read_run
from csslib.runs.serialization import load_step
from csslib.tools.extend import extend
from csslib.tools.predict import write_predictions
from csslib.tools.teach.history import Edit, History, MaskChange
from csslib.tools.teach.strokes import UNPAINTED, UNPAINTED_NAME, Points, StrokeDirectory, rasterize_stroke

BACKGROUND = "background"
MARKER_FILE = "teach.json"  # marks a directory that `teach` may write to


class PaintingSession:
    """The state of `teach`, without prediction and rendering. Images are identified by their file stems.

    Args:
        photos: The image directory.
        run: The run to extend, or None for a new model.
        out: The output directory.
        tile: As in `teach`.

    Attributes:
        files: Each image's path, by stem.
        folder: The strokes on disk.
        known: {name: id} of the run's classes, without its background.
        background: The model's name for its background; None if it has none.
        version: The number of edits to the strokes.
        lock: Held while the strokes are edited or trained on. A kernel may handle widget messages on another thread.
    """

    def __init__(
        self,
        photos: str | Path,
        run: str | Path | Run | None = None,
        out: str | Path | None = None,
        tile: int | bool | str = "auto",
    ) -> None:
        self.tile = validate({"tile": tile}).tile
        self.image_directory = image_directory = Path(photos).expanduser().resolve()
        self.files = index_by_stem(((file.stem, file) for file in find_images(image_directory)), [])
        self.run = None if run is None else read_run(run)
        self.out = Path(out or image_directory.parent / f"{image_directory.name}-taught").expanduser().resolve()
        self._validate_output_directory(image_directory)
        self.folder = StrokeDirectory(self.out / "strokes")
        for stem, copy in self.folder.list_images().items():
            original = self.files.setdefault(stem, copy)
            if original.name != copy.name or compute_file_digest(original) != compute_file_digest(copy):
                raise UserError(f"{self.out} has strokes on a different image named {stem}. Give another `out`.")

        self.known: dict[str, int] = {}
        self.background: str | None = BACKGROUND
        self._read_options: dict[str, Any] = {}
        if self.run:
            network, classes, state = load_step(self.run.path, self.run.resolve_step_index(None))
            is_solvable = network.architecture.head == "ridge" or state.keys() >= set(STATISTICS)
            if network.architecture.rule != "softmax" or not is_solvable:
                raise UserError(
                    f"{self.run.path} cannot be previewed while you paint: that needs softmax outputs, which `star` "
                    "lacks, and class statistics. Paint the new classes with `run` left out, then give the `strokes` "
                    "directory and this run to csslib.extend."
                )
            self.known = dict(zip(classes.names[1:], classes.ids[1:], strict=True))
            self.background = None if classes.closed else classes.names[0] if classes.has_background else BACKGROUND
            self._read_options = network.architecture.photo_options
        self.lock = RLock()
        self.history = History()
        self.version = 0
        self._sizes: dict[str, tuple[int, int]] = {}

    def photo(self, stem: str) -> Image.Image:
        """Read the image `stem` in RGB, as the model reads it."""
        if stem not in self.files:
            raise UserError(describe_unknown_name("image", str(stem), list(self.files)[:50]))
        image = read_image(self.files[stem], **self._read_options)
        self._sizes[stem] = image.size
        return image

    def get_size(self, stem: str) -> tuple[int, int]:
        """Return the width and height of the image `stem`."""
        return self._sizes.get(stem) or self.photo(stem).size

    def get_box(self, stem: str) -> Box:
        """Return the box of the whole image `stem`."""
        width, height = self.get_size(stem)
        return 0, 0, height, width

    def mask(self, stem: str) -> np.ndarray:
        """Read the H×W stroke mask of the image `stem`: 0 is the background, and UNPAINTED has no stroke."""
        return self.folder.read_mask(stem, self.get_size(stem))

    def list_painted_stems(self) -> list[str]:
        """List the stems of the images that have strokes."""
        stems = self.folder.list_images()
        return [stem for stem in stems if stem in self.files and self.folder.get_mask_path(stem).exists()]

    def classes(self) -> dict[str, int]:
        """Return {name: id} of every class that can be painted, without the background. Ids determine colors."""
        known = set(map(normalize_name, self.known))
        return self.known | {
            name: i for i, name in self.folder.classes().items() if i and normalize_name(name) not in known
        }

    def add_class(self, name: str) -> str:
        """Register the class `name`, unless it exists, and return its canonical spelling."""
        name = self._parse_name(name)
        with self.lock:
            if not (self.out / MARKER_FILE).exists():
                write_json(self.out / MARKER_FILE, {"format": FORMAT})
            if self.background:
                self.folder.register_class(BACKGROUND, [0])
            name = next((other for other in self.classes() if normalize_name(other) == normalize_name(name)), name)
            self._register_class(name)
        return name

    def paint(self, photo: str, name: str | None, points: Points, width: float) -> None:
        """Draw a stroke and write it to disk. The arguments are those of `Painter.paint`."""
        size = self.get_size(photo)
        _validate_stroke(points, width, size)
        indices = rasterize_stroke(points, width, size)
        with self.lock:
            class_id = UNPAINTED if name is None else self._register_class(self.add_class(name))
            change = MaskChange(photo, indices, np.full(len(indices), class_id, np.uint8))
            self._record_edit(Edit([change], self.folder.classes()))

    def rename_class(self, name: str, new_name: str) -> str:
        """Rename a painted class that the run does not have, and return the new name's canonical spelling."""
        with self.lock:
            class_id = self._find_class_id(name)
            new_name = self._parse_name(new_name)
            if not class_id or normalize_name(name) in map(normalize_name, self.known):
                raise UserError(f"{name!r} belongs to the model. Rename it with csslib.edit.")
            other_names = {BACKGROUND, *map(normalize_name, self.classes())} - {normalize_name(name)}
            if normalize_name(new_name) in other_names:
                raise UserError(f"There is already a class named {new_name!r}.")
            self.history.rename_class(self.folder.classes()[class_id], new_name)
            self.folder.write_classes(self.folder.classes() | {class_id: new_name})
            self.version += 1
        return new_name

    def delete_class(self, name: str) -> None:
        """Erase a class's strokes on every image, as one undoable edit. A class of the run stays in the model."""
        with self.lock:
            class_id = self._find_class_id(name)
            changes = []
            for stem in self.list_painted_stems():
                indices = np.flatnonzero(self.mask(stem) == class_id)
                changes.append(MaskChange(stem, indices, np.full(len(indices), UNPAINTED, np.uint8)))
            self._record_edit(Edit(changes, {}))
            self.folder.keep_classes({0, *self.folder.classes().keys() - {class_id}})

    def undo(self) -> str | None:
        """Revert the last edit, and return the stem of an image that changed; or None if there is nothing to undo."""
        return self._replay_edit(self.history.undo_stack, self.history.redo_stack)

    def redo(self) -> str | None:
        """Repeat the last edit that `undo` reverted. It returns what `undo` does."""
        return self._replay_edit(self.history.redo_stack, self.history.undo_stack)

    def export_masks(self, run: Run, out: str | Path | None = None) -> Path:
        """Predict every image with `run` into `out`, by default a new directory beside the strokes, and return that."""
        candidates = (self.out / _number_name("predictions", number) for number in count(1))
        path = Path(out).expanduser() if out else next(path for path in candidates if not path.exists())
        write_predictions(run.model(), self.image_directory, path)
        return path

    def save(self, out: str | Path | None = None, **settings: Any) -> Run:
        """Train on the strokes, and return the run. The arguments are those of `Painter.save`."""
        with self.lock:
            painted_ids = {
                class_id for stem in self.list_painted_stems() for class_id in list_painted_ids(self.mask(stem))
            }
            if not (painted_ids if self.run else painted_ids - {0}):
                raise UserError("Paint a class before you save.")
            if not self.run and len(painted_ids) < 2:
                raise UserError("A new model needs negative examples too. Paint some background.")
            self.folder.keep_classes({0, *painted_ids})
            defaults: dict[str, Any] = {"data": self.folder.path, "ignore": UNPAINTED}
            defaults |= {"background": 0 if self.background else "none"}
            defaults |= {"out": out} if out else {"out": self._choose_run_directory(), "overwrite": True}
            has_new_class = any(
                normalize_name(self.folder.classes().get(i, "")) not in map(normalize_name, self.known)
                for i in painted_ids - {0}
            )
            defaults["tile"] = self.tile if has_new_class else None
            if self.run:
                return extend(self.run, **defaults | settings)
            defaults["method"] = "ridge"
            return train(**defaults | settings)

    def _validate_output_directory(self, image_directory: Path) -> None:
        for read_only in (image_directory, *([self.run.path.resolve()] if self.run else [])):
            if self.out.is_relative_to(read_only):
                raise UserError(f"`out` must be outside {read_only}, which teach never modifies.")
        if image_directory.is_relative_to(self.out):
            raise UserError(f"`photos` must be outside `out`, {self.out}.")
        is_unmarked = self.out.exists() and not (self.out / MARKER_FILE).exists()
        if is_unmarked and not all(map(is_hidden, list_directory(self.out))):
            raise UserError(f"{self.out} contains other files. Give a new or empty directory as `out`.")

    def _register_class(self, name: str) -> int:
        """Prefer the model's own id, so that a class has one color in the masks and in the predictions."""
        used_ids = set(self.known.values())
        highest_id = max(used_ids, default=0)
        candidates = [self.known.get(name, 0), *sorted(range(UNPAINTED), key=lambda i: (i in used_ids, i < highest_id))]
        return self.folder.register_class(name, filter(None, candidates))

    def _parse_name(self, name: str) -> str:
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"A class needs a name, not {name!r}.")
        (name,) = build_class_table({0: name}).names.values()
        if normalize_name(name) in (BACKGROUND, normalize_name(self.background or BACKGROUND)):
            if self.background is None:
                raise UserError("This model has no background: every pixel is one of its classes.")
            return BACKGROUND
        if normalize_name(name) == UNPAINTED_NAME:
            raise UserError(f"{name!r} is reserved for pixels with no stroke. Choose another name.")
        return name

    def _find_class_id(self, name: str) -> int:
        """Return the mask value of the existing class `name`."""
        names = [*[BACKGROUND] * bool(self.background), *self.classes()]
        if normalize_name(str(name)) not in map(normalize_name, names):
            raise UserError(describe_unknown_name("class", str(name), names))
        return self._register_class(self.add_class(name))

    def _record_edit(self, edit: Edit) -> None:
        if (inverse := self._apply_edit(edit)).changes:
            self.history.record(inverse)

    def _replay_edit(self, source: list[Edit], destination: list[Edit]) -> str | None:
        with self.lock:
            if not source:
                return None
            if (inverse := self._apply_edit(source[-1])).changes:
                destination.append(inverse)
            return source.pop().changes[0].stem

    def _apply_edit(self, edit: Edit) -> Edit:
        """Write the changed masks, and return the inverse of `edit`."""
        inverse = []
        for stem, indices, values in edit.changes:
            table = np.full(UNPAINTED + 1, UNPAINTED, np.uint8)
            for value in edit.names.keys() & list_painted_ids(values):
                table[value] = self._register_class(edit.names[value])
            mask = self.mask(stem)
            is_changed = mask.flat[indices] != table[values]
            if is_changed.any():
                changed = indices[is_changed].astype(np.int32)
                inverse.append(MaskChange(stem, changed, mask.flat[changed]))
                mask.flat[indices] = table[values]
                self.folder.write_mask(stem, self.files[stem], mask)
                self.version += 1
        return Edit(inverse, self.folder.classes())

    def _choose_run_directory(self) -> Path:
        """Return the first of run, run-2, ... that is free, or that holds a save with the same parent model."""
        steps = self.run.steps if self.run else []
        for number in count(1):
            path = self.out / _number_name("run", number)
            if not (path / CONFIG).exists():
                break
            saved = read_run(path)
            if saved.record.get("planned_steps") == len(steps) + 1 and saved.steps[: len(steps)] in (steps, []):
                break
        return path


def _number_name(name: str, number: int) -> str:
    return name if number == 1 else f"{name}-{number}"


def list_painted_ids(mask: np.ndarray) -> list[int]:
    """List the class ids that are painted in `mask`."""
    return np.unique(mask[mask != UNPAINTED]).tolist()


def _validate_stroke(points: Points, width: float, size: tuple[int, int]) -> None:
    try:
        path = np.asarray(points, float)
        is_valid = path.shape[1:] == (2,) and len(path) and abs(path).max() < 1e6 and 0 < width < math.hypot(*size)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise UserError(
            f"`points` must be a list of points (x, y), and `width` between 0 and {math.hypot(*size):.0f}, in pixels."
        )
