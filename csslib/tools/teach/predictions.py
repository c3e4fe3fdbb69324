"""The model's predictions for the images being painted, given the strokes so far."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from threading import RLock

import numpy as np
import torch
from torch import Tensor

from csslib.data.dataset import IGNORE, normalize_name
from csslib.data.tile_size import measure_regions
from csslib.data.transforms import Box
from csslib.tools.teach.preview import Preview, Strokes
from csslib.tools.teach.session import PaintingSession
from csslib.tools.teach.strokes import UNPAINTED

UNCERTAINTY_SIZE = 256  # the longer side of the probability maps


class Predictions:
    """Keeps a `Preview` consistent with the strokes of `painting`. A tile is encoded when it is first needed."""

    def __init__(self, painting: PaintingSession) -> None:
        self.painting = painting
        self._strokes: dict[str, Strokes] = {}
        self._fitted_version: object = None  # of the masks and the class names at the last fit
        self._painted_names: list[str] = []
        self._lock = RLock()

    @cached_property
    def preview(self) -> Preview:
        return Preview(self.painting.run, self.painting.photo, self.painting.get_size, self.painting.tile)

    def prepare_scores(self, stem: str, box: Box | None = None) -> Iterator[None]:
        """Do the slow work for `compute_scores` in `box`, by default the whole image, and yield between its parts."""
        yield from self._fit_strokes()
        yield from self.preview.encode_tiles(stem, self.list_tiles(stem, box))

    def list_tiles(self, stem: str, box: Box | None = None) -> list[Box]:
        """Return the tiles under `box`, by default the whole image, for the model as last fitted."""
        top, left, height, width = box or self.painting.get_box(stem)
        return self.preview.list_boxes(
            stem, torch.tensor([top, top + height - 1]), torch.tensor([left, left + width - 1])
        )

    def compute_scores(
        self, stem: str, size: tuple[int, int], box: Box | None = None
    ) -> tuple[Tensor, list[str]] | None:
        """Return K×h×w scores of `box` in `stem` and their class names; None while a new model has too few strokes.

        `size` is the width w and the height h, at most those of `box`, which is the whole image by default.
        """
        with self._lock:
            deque(self._fit_strokes(), maxlen=0)
            if not self._painted_names and not self.painting.run:
                return None
            top, left, height, width = box or self.painting.get_box(stem)
            rows = top + (2 * torch.arange(size[1]) + 1) * height // (2 * size[1])
            columns = left + (2 * torch.arange(size[0]) + 1) * width // (2 * size[0])
            return self.preview.compute_scores(stem, rows, columns), list(self.preview.model.outputs.names)

    def compute_uncertainty(self, stem: str) -> float:
        """Return the mean Gini uncertainty in `stem` of the painted classes, or of all classes if none is painted."""
        width, height = (min(length, UNCERTAINTY_SIZE) for length in self.painting.get_size(stem))
        if not (result := self.compute_scores(stem, (width, height))):
            return 0
        scores, names = result
        probabilities = self.preview.model.compute_probabilities(scores)
        painted_keys = set(map(normalize_name, self._painted_names))
        if outputs := [output for output, name in enumerate(names) if normalize_name(name) in painted_keys]:
            probabilities = probabilities[outputs]
        return float((probabilities * (1 - probabilities)).sum(0).mean())

    def _fit_strokes(self) -> Iterator[None]:
        with self.painting.lock:
            self._strokes = strokes = {stem: self._read_strokes(stem) for stem in self.painting.list_painted_stems()}
            names = self.painting.folder.classes()
        version = ({stem: image.version for stem, image in strokes.items()}, names)
        if version == self._fitted_version:
            return
        painted_ids = {class_id for image in strokes.values() for class_id in image.regions.sums} & names.keys()
        is_ready = bool(self.painting.run) or len(painted_ids) > 1
        yield from self.preview.fit(strokes if is_ready else {}, names)
        self._painted_names = [names[class_id] for class_id in painted_ids - {0} if is_ready]
        self._fitted_version = version

    def _read_strokes(self, stem: str) -> Strokes:
        version = self.painting.folder.get_mask_path(stem).read_bytes()
        if stem in self._strokes and self._strokes[stem].version == version:
            return self._strokes[stem]
        mask = self.painting.mask(stem)
        return Strokes(version, mask, measure_regions(np.where(mask == UNPAINTED, np.int16(IGNORE), mask)))
