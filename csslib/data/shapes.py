"""`shapes`: synthetic samples that need no download. A class is an outline with a texture; color is random."""

import hashlib
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from PIL import Image, ImageDraw

from csslib.data.dataset import Dataset

IMAGE_SIZE = 96
TRAIN_COUNT = 800
VAL_COUNT = 200
# Each of the last three classes shares its outline with one early class and its texture with another.
CLASSES = {
    1: ("disc", "disc", "plain"),
    2: ("square", "square", "plain"),
    3: ("striped triangle", "triangle", "striped"),
    4: ("dotted square", "square", "dotted"),
    5: ("cross", "cross", "plain"),
    6: ("striped disc", "disc", "striped"),
    7: ("triangle", "triangle", "plain"),
    8: ("dotted cross", "cross", "dotted"),
}
_Y, _X = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE].astype(np.float32) + 0.5


@dataclass(frozen=True)
class SyntheticSample:
    """One synthetic 96×96 image with its mask, rendered from `name`."""

    name: str  # also its seed

    @property
    def photo_digest(self) -> bytes:
        return hashlib.sha256(self.name.encode()).digest()

    @cached_property
    def pixels(self) -> Mapping[int, int]:
        return {class_id: int(count) for class_id, count in enumerate(np.bincount(self.mask().ravel())) if count}

    def photo(self) -> Image.Image:
        return self._rendered[0].copy()

    def mask(self) -> np.ndarray:
        return self._rendered[1].astype(np.int32)

    @cached_property
    def _rendered(self) -> tuple[Image.Image, np.ndarray]:
        rng = random.Random(self.name)
        image = _draw_background(rng)
        mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        centers: list[tuple[float, float]] = []
        for _ in range(rng.randint(2, 3)):  # later objects cover earlier ones
            class_id = rng.choice(list(CLASSES))
            radius = rng.uniform(15, 21)
            candidates = [(rng.uniform(16, IMAGE_SIZE - 16), rng.uniform(16, IMAGE_SIZE - 16)) for _ in range(6)]
            center = max(candidates, key=lambda point: min((math.dist(point, other) for other in centers), default=0))
            centers.append(center)
            angle = rng.uniform(-0.3, 0.3)
            x = _X - center[0]
            y = _Y - center[1]
            u = x * math.cos(angle) + y * math.sin(angle)
            v = y * math.cos(angle) - x * math.sin(angle)
            inside = _compute_outline_mask(CLASSES[class_id][1], u / radius, v / radius)
            shade = 1 - 0.65 * _compute_texture_mask(CLASSES[class_id][2], u[inside], v[inside])
            image[inside] = shade[:, None] * _sample_color(rng, 120, 255)
            mask[inside] = class_id
        noise = np.random.default_rng(rng.getrandbits(32)).integers(-8, 9, image.shape, dtype=np.int8)
        return Image.fromarray((image + noise).clip(0, 255).astype(np.uint8)), mask


@cache
def build_shapes_dataset() -> Dataset:
    """Return the data set: 800 training and 200 validation samples, with eight classes."""
    names = {0: "background"} | {class_id: name for class_id, (name, _, _) in CLASSES.items()}
    train = [SyntheticSample(f"train_{index:03}") for index in range(TRAIN_COUNT)]
    val = [SyntheticSample(f"val_{index:03}") for index in range(VAL_COUNT)]
    return Dataset("shapes", names, 0, train, val, fingerprint="shapes-1")


def _compute_outline_mask(name: str, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    if name == "disc":
        return u**2 + v**2 < 0.95
    if name == "square":
        return np.maximum(abs(u), abs(v)) < 0.85
    if name == "triangle":
        return (v < 0.75) & (abs(u) < 0.58 * (v + 1.3))
    return (np.minimum(abs(u), abs(v)) < 0.42) & (np.maximum(abs(u), abs(v)) < 1.1)


def _compute_texture_mask(name: str, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return where the texture `name` is dark, at the object coordinates `u` and `v`."""
    if name == "striped":
        return v % 7 < 3
    if name == "dotted":
        return (u % 8 - 4) ** 2 + (v % 8 - 4) ** 2 < 6
    return np.zeros_like(u)


def _draw_background(rng: random.Random) -> np.ndarray:
    """Return smooth color patches with unlabeled lines and dots that are as bright as the objects."""
    patches = np.array([_sample_color(rng, 10, 120) for _ in range(9)], np.uint8).reshape(3, 3, 3)
    background = Image.fromarray(patches).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(background)
    for _ in range(3):
        x = rng.uniform(0, IMAGE_SIZE)
        y = rng.uniform(0, IMAGE_SIZE)
        draw.line((x, y, x + rng.uniform(-30, 30), y + rng.uniform(-30, 30)), _sample_color(rng, 80, 255), width=2)
        draw.circle(
            (rng.uniform(0, IMAGE_SIZE), rng.uniform(0, IMAGE_SIZE)), rng.uniform(1.5, 4), _sample_color(rng, 80, 255)
        )
    return np.array(background, np.float32)


def _sample_color(rng: random.Random, low: int, high: int) -> tuple[int, int, int]:
    return rng.randint(low, high), rng.randint(low, high), rng.randint(low, high)
