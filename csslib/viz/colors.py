"""One color per class id, and masks drawn in those colors."""

import colorsys
from collections.abc import Collection

import numpy as np
from PIL import Image, ImageColor

from csslib.data.dataset import IGNORE

Color = tuple[int, int, int]
BACKGROUND = (24, 24, 28)
IGNORED = (255, 255, 255)
OVERLAY_ALPHA = 165
# Ids 1 to 8 are Okabe and Ito's colorblind-safe palette, with a purple in place of its second blue.
_CLASS_COLORS = (
    "#FFD7B0", "#E69F00", "#56B4E9", "#009E73", "#F0E442", "#8A1FB0", "#D55E00", "#CC79A7", "#999999",
    "#332288", "#882255", "#117733", "#0072B2", "#7F5A28", "#B4D96B",
    "#FF9E9E", "#00E5E5", "#FFFFC8", "#C01616", "#6E7FF3", "#FF00A0",
)  # fmt: skip


def get_class_color(class_id: int) -> Color:
    """Return the RGB color of `class_id`, 0 to 255. Id 0 has one too, for data sets without a background."""
    if class_id < len(_CLASS_COLORS):
        return ImageColor.getrgb(_CLASS_COLORS[class_id])[:3]
    hue = class_id * 0.618034 % 1  # the golden ratio spreads consecutive ids apart
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.45 + 0.2 * (class_id % 3), 0.95 - 0.3 * (class_id % 2))
    return round(255 * red), round(255 * green), round(255 * blue)


def build_palette(size: int, background: int | None) -> np.ndarray:
    """Return the `size`×3 uint8 colors of the first class ids, with the id `background` in near black."""
    return np.array([BACKGROUND if i == background else get_class_color(i) for i in range(size)], dtype=np.uint8)


def colorize_mask(mask: np.ndarray, background: int | None = 0) -> np.ndarray:
    """Map an H×W `mask` of class ids to H×W×3 colors: the id `background` is near black, and IGNORE is white."""
    colors = build_palette(int(mask.max()) + 1, background).reshape(-1, 3)
    return np.vstack([colors, np.array(IGNORED, np.uint8)])[mask]


def overlay_mask(image: Image.Image, mask: np.ndarray, classes: Collection[int], background: int | None) -> Image.Image:
    """Return `image` tinted wherever its H×W `mask` has one of `classes` other than `background`."""
    is_foreground = np.isin(mask, [class_id for class_id in classes if class_id not in (background, IGNORE)])
    tint = Image.fromarray(colorize_mask(mask, background))
    return Image.composite(tint, image, Image.fromarray(is_foreground.astype(np.uint8) * OVERLAY_ALPHA))
