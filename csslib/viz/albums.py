"""A user's images under their labels and under several models' predictions."""

import base64
import io
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
from PIL import Image

from csslib.data.dataset import IGNORE, Dataset, Sample, normalize_name
from csslib.inference.segmenter import Segmenter
from csslib.viz.colors import IGNORED, get_class_color, overlay_mask
from csslib.viz.image_grid import ImageGrid

IGNORED_ALPHA = 110


class Album(ImageGrid):
    """An `ImageGrid` with larger cells, which a notebook stores as a JPEG, since that is far smaller."""

    target_width = 900
    max_cell_height = 300

    def _ipython_display_(self) -> None:
        from IPython.display import display

        buffer = io.BytesIO()
        self.render().save(buffer, "JPEG", quality=88, subsampling=0)
        display({"image/jpeg": base64.b64encode(buffer.getvalue()).decode(), "text/plain": repr(self)}, raw=True)


def album(
    dataset: Dataset, samples: Sequence[Sample], first: Segmenter, models: Mapping[str, Segmenter], caption: str = ""
) -> Album:
    """Draw one column per sample: its image, its labels and each model's prediction.

    Args:
        dataset: The data set of `samples`.
        samples: The samples to show.
        first: The model whose class ids determine the colors. Classes are matched by name, and any other class
            gets the color of the next free id.
        models: The models to show, by row label.
        caption: Text below the legend.
    """
    color_ids = {normalize_name(name): class_id for class_id, name in first.classes.items()}
    other_classes = [(class_id, dataset.classes[class_id]) for class_id in dataset.foreground]
    other_classes += [item for model in models.values() for item in model.classes.items()]
    for class_id, name in other_classes:
        color_ids.setdefault(
            normalize_name(name), next(free for free in count(class_id) if free not in color_ids.values())
        )
    shown_names: dict[int, str] = {}

    def render_panel(image: Image.Image, mask: np.ndarray, source: Dataset | Segmenter) -> Image.Image:
        color_mask = np.full(mask.shape, IGNORE)
        for class_id in set(np.unique(mask).tolist()) - {source.background, IGNORE}:
            color_id = color_ids[normalize_name(source.classes[class_id])]
            color_mask[mask == class_id] = color_id
            shown_names[color_id] = source.classes[class_id]
        panel = overlay_mask(image, color_mask, shown_names, None)
        if (is_ignored := mask == IGNORE).any():
            shown_names[IGNORE] = "unknown"
            panel.paste(IGNORED, mask=Image.fromarray(is_ignored * np.uint8(IGNORED_ALPHA)))
        return panel

    images = [sample.photo() for sample in samples]
    rows = {"image": images}
    rows["labels"] = [
        render_panel(image, sample.mask(), dataset) for image, sample in zip(images, samples, strict=True)
    ]
    for label, model in models.items():
        rows[label] = [render_panel(*pair, model) for pair in zip(images, model.predict_masks(images), strict=True)]
    legend = {name: IGNORED if i == IGNORE else get_class_color(i) for i, name in sorted(shown_names.items())}
    return Album(rows, [sample.name for sample in samples], legend, caption)
