"""The kernel side of the painting widget.

A stroke is written to disk when its message arrives. Slow work is a job: a generator that the front end advances,
one message per step. So strokes are handled between steps, and every update is a reply to a message: Colab drops
updates from background threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from anywidget import AnyWidget
from PIL import Image
from traitlets import Bool, Dict, Int, List, Unicode

from csslib.data.transforms import Box, crop_mask
from csslib.errors import UserError, describe_unknown_name
from csslib.runs.run import Run
from csslib.tools.teach import layers
from csslib.tools.teach.predictions import Predictions
from csslib.tools.teach.session import BACKGROUND, PaintingSession
from csslib.tools.teach.strokes import Points
from csslib.viz.colors import BACKGROUND as BACKGROUND_COLOR
from csslib.viz.colors import get_class_color

IMAGE_SIZE = 900  # the longer side, in pixels
OVERLAY_ALPHA = 170  # of the predicted regions, before the front end's opacity; their outlines are opaque
THUMBNAIL_SIZE = 200
THUMBNAIL_COUNT = 8
MAX_THUMBNAIL_TILES = 5  # an image with more tiles gets no prediction on its thumbnail
SCORE_SIZE = 512  # the longer side of the scores that an overlay is drawn from
MAX_SEEN_CANDIDATES = 64  # images that "Most uncertain" compares, of those already shown
MAX_NEW_TILES = 24  # and tiles of other images that it may encode
MIN_NEW_CANDIDATES = 3
MAX_SUGGESTIONS = 1000  # image names that are offered for completion


class Painter(AnyWidget):
    """The widget that `csslib.teach` returns. `paint`, `undo` and `save` do from code what its controls do."""

    _esm = Path(__file__).with_name("widget.js").read_text(encoding="utf-8")
    _css = Path(__file__).with_name("widget.css").read_text(encoding="utf-8")

    classes = List[dict[str, Any]]().tag(sync=True)
    image = Dict().tag(sync=True)
    image_names = List[str]().tag(sync=True)
    detail = Dict().tag(sync=True)  # the visible part of the image, when zoomed in
    overlay = Dict().tag(sync=True)
    strokes = Dict().tag(sync=True)
    thumbnails = List[dict[str, Any]]().tag(sync=True)
    status = Unicode().tag(sync=True)
    error = Unicode().tag(sync=True)
    saving = Bool().tag(sync=True)
    can_undo = Bool().tag(sync=True)
    can_redo = Bool().tag(sync=True)
    job_step = Int().tag(sync=True)  # incremented to request a "continue" message

    def __init__(self, painting: PaintingSession) -> None:
        super().__init__()
        self.painting = painting
        self.predictions = Predictions(painting)
        self._stems = list(painting.files)
        self._stem = next(iter(painting.list_painted_stems()), self._stems[0])
        self._box: Box | None = None  # the visible part of that image; None for all of it
        self._seen_stems: dict[str, None] = {}  # of the images that have been predicted, the latest last
        self._last_stroke_id: str | None = None
        self._last_save: tuple[Run, int] | None = None  # the run, and `painting.version` at that time
        self._has_view = False  # nothing is rendered or predicted until a front end connects
        self._job: Iterator[None] = iter(())
        self._load_resized = lru_cache(4 * THUMBNAIL_COUNT)(self._read_resized)
        self._load_image = lru_cache(1)(painting.photo)
        self.image_names = self._stems[:MAX_SUGGESTIONS]
        self.on_msg(self._handle_message)

    def __repr__(self) -> str:
        return "A widget appears here when you run the notebook in JupyterLab."

    def paint(self, photo: str, name: str | None, points: Points, width: float) -> None:
        """Draw one stroke, and write it to disk.

        Args:
            photo: The image's file name, without the suffix.
            name: A new or known class, or "background". None erases.
            points: The (x, y) that the brush passes through, in image pixels.
            width: The brush's diameter, in image pixels.

        Example:
            >>> painter.paint("IMG_0412", "diver", [(95, 15), (60, 70)], width=12)
        """
        self.painting.paint(photo, name, points, width)
        self._show_image(photo)

    def undo(self) -> None:
        """Revert the last stroke."""
        self._show_image(self.painting.undo() or self._stem)

    def redo(self) -> None:
        """Repeat the last stroke that `undo` reverted."""
        self._show_image(self.painting.redo() or self._stem)

    def rename_class(self, name: str, new_name: str) -> None:
        """Rename a painted class. A class of the run is renamed by `csslib.edit`."""
        self.painting.rename_class(name, new_name)
        self._show_image(self._stem)

    def delete_class(self, name: str) -> None:
        """Erase the strokes of the class `name` on every image. `undo` restores them."""
        self.painting.delete_class(name)
        self._show_image(self._stem)

    def export_masks(self, out: str | Path | None = None) -> Path:
        """Save the model if it lacks any stroke, and write its masks of all images, as `csslib predict` does.

        Args:
            out: The output directory. By default it is a new one beside the strokes.

        Returns:
            That directory.
        """
        is_current = self._last_save and self._last_save[1] == self.painting.version
        return self.painting.export_masks(self._last_save[0] if self._last_save and is_current else self.save(), out)

    def save(self, out: str | Path | None = None, **settings: Any) -> Run:
        """Train on the strokes with `extend`, or with `train` if there is no parent run.

        Args:
            out: The run directory. By default it is beside the strokes, and replaces the last save.
            settings: Other arguments of `extend` or `train`, such as `old_data`.

        Returns:
            The new run.
        """
        with self.painting.lock:
            run = self.painting.save(out, **settings)
            self._last_save = run, self.painting.version
        self._sync_classes()
        return run

    def picture(self, photo: str, side: int = 480) -> Image.Image:
        """Render the image `photo` under its prediction and strokes, with a longer side of `side` pixels."""
        image = self._load_resized(photo, side)
        prediction = self._render_prediction(photo, image.size)
        return layers.composite_layers(image, prediction, self._render_strokes(photo, image.size))

    def _handle_message(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        """Handle one front-end message, and acknowledge its `id`, even after an error."""
        if message["action"] == "continue":
            if message["step"] == self.job_step:  # every view of the widget sends this; only the first counts
                self._advance_job()
            return
        self.error = ""
        self._has_view = True
        reply = {"id": message["id"]}
        with self._report_errors():
            match message["action"]:
                case "show":
                    stem = message.get("stem", self._stem)
                    if stem not in self.painting.files:
                        raise UserError(describe_unknown_name("image", stem, self._stems[:MAX_SUGGESTIONS]))
                    self._box = self._box if "stem" in message else None  # a new view starts zoomed out
                    self._show_image(stem)
                case "view" if message["stem"] == self._stem:
                    self._box = tuple(message["box"]) if message["box"] else None
                    self._show_image(self._stem)
                case "navigate":
                    index = self._stems.index(self._stem) + message["offset"]
                    self._show_image(self._stems[index % len(self._stems)])
                case "paint":
                    with self._report_errors():
                        self.painting.paint(message["stem"], message["name"], message["points"], message["width"])
                    self._last_stroke_id = message["id"]
                    self._show_image(self._stem)
                case "undo":
                    self.undo()
                case "redo":
                    self.redo()
                case "rename_class":
                    reply["selected_class"] = self.painting.rename_class(message["name"], message["new_name"])
                    self._show_image(self._stem)
                case "delete_class":
                    self.delete_class(message["name"])
                case "export_masks":
                    self.saving = True
                    self.status = "Training on the strokes, and predicting every image…"
                    self.status = f"Wrote the masks to {self.export_masks()}"
                case "add_class":
                    reply["selected_class"] = self.painting.add_class(message["name"])
                    self._sync_classes()
                case "show_most_uncertain":
                    self._start_job(self._show_most_uncertain())
                case "save":
                    self.saving = True
                    self.status = "Training on the strokes…"
                    self.save()
                    self.status = self._describe_state()
        self.saving = False
        self.send(reply)

    def _show_image(self, stem: str) -> None:
        """Send the visible part of the image and its strokes, and start the job that updates the predictions."""
        if stem != self._stem:
            self._box = None
        self._stem = stem
        if not self._has_view:
            return
        self._sync_classes()
        self.can_undo = bool(self.painting.history.undo_stack)
        self.can_redo = bool(self.painting.history.redo_stack)
        image = {"stem": stem, "number": self._stems.index(stem) + 1, "count": len(self._stems)}
        strokes: dict[str, Any] = {"stem": stem, "last_id": self._last_stroke_id}
        with self._report_errors():
            width, height = self.painting.get_size(stem)
            url = self.image.get("url") if self.image.get("stem") == stem else None
            image |= {
                "url": url or layers.to_data_url(self._load_resized(stem, IMAGE_SIZE)),
                "width": width,
                "height": height,
            }
            box, size = self._get_viewport()
            if self._box and (self.detail.get("stem"), self.detail.get("box")) != (stem, box):
                top, left, height, width = box
                crop = self._load_image(stem).resize(
                    size, Image.Resampling.BICUBIC, (left, top, left + width, top + height), 2
                )
                self.detail = {"stem": stem, "box": box, "url": layers.to_data_url(crop)}
            strokes |= {"box": box, "url": layers.to_data_url(self._render_strokes(stem, size, box))}
        self.image = image
        self.strokes = strokes
        self._start_job(self._update_predictions(stem))

    def _get_viewport(self) -> tuple[Box, layers.Size]:
        """Return the visible box of the current image, and the size of its layers."""
        box = self._box or self.painting.get_box(self._stem)
        return box, layers.scale_to_fit((box[3], box[2]), IMAGE_SIZE)

    def _sync_classes(self) -> None:
        colors = {BACKGROUND: BACKGROUND_COLOR} if self.painting.background else {}
        colors |= {name: get_class_color(class_id) for name, class_id in self.painting.classes().items()}
        self.classes = [{"name": name, "color": f"rgb{color}"} for name, color in colors.items()]

    def _start_job(self, job: Iterator[None]) -> None:
        """Replace the current job with `job`."""
        self._job = job
        self.job_step += 1

    def _advance_job(self) -> None:
        with self._report_errors(), suppress(StopIteration):
            next(self._job)
            self.job_step += 1

    def _update_predictions(self, stem: str) -> Iterator[None]:
        """Update the visible region, then the thumbnails, and then encode the rest of the image."""
        with self._report_errors():
            box, size = self._get_viewport()
            for _ in self.predictions.prepare_scores(stem, box):
                self.status = "Encoding the image…"
                yield
            layer = self._render_prediction(stem, size, box, OVERLAY_ALPHA)
            self.overlay = {"stem": stem, "box": box, "url": layer and layers.to_data_url(layer)}
            self._seen_stems[stem] = self._seen_stems.pop(stem, None)
        self.status = self._describe_state()
        painted = self.painting.list_painted_stems()
        start = self._stems.index(stem) // THUMBNAIL_COUNT * THUMBNAIL_COUNT
        previous_urls = {thumbnail["stem"]: thumbnail["url"] for thumbnail in self.thumbnails}
        urls = {other: previous_urls.get(other) for other in self._stems[start : start + THUMBNAIL_COUNT]}
        for other in urls:
            yield
            with suppress(UserError):  # the error is shown when that image is opened
                small = self._load_resized(other, THUMBNAIL_SIZE)
                prediction = None
                if len(self.predictions.list_tiles(other)) <= MAX_THUMBNAIL_TILES:
                    yield from self.predictions.prepare_scores(other)
                    prediction = self._render_prediction(other, small.size)
                    self._seen_stems.setdefault(other)
                urls[other] = layers.to_data_url(layers.composite_layers(small, prediction))
            if not previous_urls.get(other) or other == list(urls)[-1]:
                self.thumbnails = [{"stem": key, "url": url, "painted": key in painted} for key, url in urls.items()]
        with suppress(UserError):
            yield from self.predictions.prepare_scores(stem)

    def _describe_state(self) -> str:
        if self._last_save:
            run, version = self._last_save
            if version == self.painting.version:
                return f"Saved the model in {run.path}"
            return f"The model in {run.path} lacks your latest strokes, which are on disk. Save again to include them."
        image_count = len(self.painting.list_painted_stems())
        if self.painting.run and not image_count:
            return "Name a new class and paint it, or correct a known one. Then paint over what is predicted wrongly."
        if not self.painting.run and not self.overlay.get("url"):
            return "Name a class and paint it, and paint some background."
        tile_size = self.predictions.preview.tile_size
        tiles = f" The new classes are predicted in tiles of about {tile_size} pixels." if tile_size else ""
        images = f"{image_count} image{'s' * (image_count > 1)}"
        return f"The strokes on {images} are stored in {self.painting.out.name}.{tiles}"

    def _show_most_uncertain(self) -> Iterator[None]:
        excluded = {*self.painting.list_painted_stems(), self._stem}
        unseen = [stem for stem in self._stems if stem not in self._seen_stems]
        tile_count = 1
        with suppress(UserError):
            tile_count = len(self.predictions.list_tiles(self._stem))
        sampled = unseen[:: len(unseen) // max(MIN_NEW_CANDIDATES, MAX_NEW_TILES // tile_count) + 1]
        candidates = [
            stem for stem in (*list(self._seen_stems)[-MAX_SEEN_CANDIDATES:], *sampled) if stem not in excluded
        ]
        uncertainties = {}
        for number, stem in enumerate(candidates, 1):
            self.status = f"Scoring image {number} of {len(candidates)}…"
            with suppress(UserError):
                yield from self.predictions.prepare_scores(stem)
                uncertainties[stem] = self.predictions.compute_uncertainty(stem)
                self._seen_stems.setdefault(stem)
            yield
        if not uncertainties:
            raise UserError("There is no other image without strokes.")
        self._show_image(max(uncertainties, key=uncertainties.__getitem__))

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        """Show an exception in the widget: a notebook does not display one that a message handler raises."""
        try:
            yield
        except Exception as error:
            self.error = str(error) if isinstance(error, UserError) else repr(error)
            self.status = ""

    def _read_resized(self, stem: str, longer_side: int) -> Image.Image:
        image = self.painting.photo(stem)
        return image.resize(layers.scale_to_fit(image.size, longer_side), Image.Resampling.BICUBIC, reducing_gap=2)

    def _render_prediction(
        self, stem: str, size: layers.Size, box: Box | None = None, alpha: int = layers.PREDICTION_ALPHA
    ) -> Image.Image | None:
        _, _, height, width = box or self.painting.get_box(stem)
        score_size = layers.scale_to_fit((width, height), min(SCORE_SIZE, max(size), max(width, height)))
        result = self.predictions.compute_scores(stem, score_size, box)
        return result and layers.render_prediction(*result, self.painting.classes(), size, alpha)

    def _render_strokes(self, stem: str, size: layers.Size, box: Box | None = None) -> Image.Image:
        mask = crop_mask(self.painting.mask(stem), box or self.painting.get_box(stem))
        return layers.render_strokes(mask, self.painting.folder.classes(), self.painting.classes(), size)
