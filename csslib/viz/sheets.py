"""Class legends, and one predicted mask above its legend."""

from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image

from csslib.data.dataset import IGNORE
from csslib.viz.colors import BACKGROUND, IGNORED, Color, get_class_color, overlay_mask
from csslib.viz.image_grid import ImageGrid


def class_legend(
    classes: Mapping[int, str], background: int | None, masks: Iterable[np.ndarray] | None = None
) -> dict[str, Color]:
    """Return {class name: color}.

    Args:
        classes: {id: name}.
        background: The id that is drawn in near black, if any.
        masks: If given, only the ids in these masks are listed, with "ignored" for IGNORE.
    """
    ids = set(classes) if masks is None else {int(class_id) for mask in masks for class_id in np.unique(mask)}
    legend = {name: BACKGROUND if i == background else get_class_color(i) for i, name in classes.items() if i in ids}
    return legend | {"ignored": IGNORED} if IGNORE in ids else legend


def render_overlay(
    image: Image.Image, mask: np.ndarray, classes: Mapping[int, str], background: int | None
) -> Image.Image:
    """Return `image` tinted by its H×W `mask`, above a legend of the `classes` in it other than `background`."""
    foreground = {class_id: name for class_id, name in classes.items() if class_id != background}
    overlay = overlay_mask(image, mask, foreground, background)
    return ImageGrid({"": [overlay]}, legend=class_legend(foreground, None, [mask]), cell_size=image.size).render()
