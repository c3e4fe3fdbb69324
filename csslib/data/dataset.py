"""The interface that every source of labeled images has towards the rest of the library."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from PIL import Image

IGNORE = -1  # in masks and labels: a pixel that is neither trained on nor scored
MAX_CLASSES = 1000
MAX_PIXELS = 64_000_000


class Sample(Protocol):
    """One labeled image. Samples are hashable, and picklable for loader processes."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str:
        """Slashes separate the groups that the sample belongs to, as in town/image or stack/page."""

    @property
    def photo_digest(self) -> bytes:
        """A SHA-256 that exact copies of the image share, whatever their names and labels."""

    @property
    def pixels(self) -> Mapping[int, int]:
        """The pixel count of each class id present. Ignored pixels are left out."""

    def photo(self) -> Image.Image:
        """Return the RGB image, with its EXIF orientation applied."""

    def mask(self) -> np.ndarray:
        """Return the H×W int32 mask of the dataset's own class ids, and IGNORE."""


@dataclass(frozen=True)
class Dataset:
    """Labeled images with their classes, split into training and validation."""

    kind: str  # "shapes", "underwater", "voc", "ade", "folder" or "torch"
    classes: Mapping[int, str]  # id: name, by ascending id, with the background and without the ignored id
    background: int | None  # None where every class is a real one, as in road scenes
    train: Sequence[Sample]
    val: Sequence[Sample]
    fingerprint: str  # of the contents and the split, independent of paths
    ignore: int | None = None  # the id that the files use for ignored pixels
    held_out: bool = False  # whether csslib split `val` off `train`
    photo_options: Mapping[str, Sequence[float]] = field(default_factory=dict)  # `bands` and `photo_range`, as read
    notes: Sequence[str] = field(default_factory=tuple)  # what was skipped or assumed, for reports
    unsplit: Sequence[Sample] = ()  # if `held_out`: all samples, in the order in which they were read
    is_restored: bool = False  # whether the split is a stored run's, made by an earlier algorithm
    source_classes: Mapping[int, str] | None = None  # the files' own names, if `classes` follow a run's edits

    @property
    def foreground(self) -> list[int]:
        """The ids of all classes but the background."""
        return [class_id for class_id in self.classes if class_id != self.background]


def normalize_name(name: str) -> str:
    """Return `name` normalized in case, Unicode form and outer spaces. Classes with equal keys are one class."""
    return unicodedata.normalize("NFC", name).strip().casefold()
