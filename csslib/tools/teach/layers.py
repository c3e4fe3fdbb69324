"""The layers that the widget composites: the image, the prediction and the strokes."""

import base64
import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageFilter
from torch import Tensor

from csslib.data.dataset import normalize_name
from csslib.inference.sliding_window import predict_outputs
from csslib.viz.colors import BACKGROUND, get_class_color

Size = tuple[int, int]  # width and height
PREDICTION_ALPHA = 128


def scale_to_fit(size: Size, longer_side: int) -> Size:
    """Return `size` scaled so that its longer side is `longer_side`."""
    scale = longer_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def render_prediction(
    scores: Tensor, names: list[str], class_ids: Mapping[str, int], size: Size, alpha: int = PREDICTION_ALPHA
) -> Image.Image:
    """Render each pixel's most probable class as a translucent region with an opaque outline.

    Args:
        scores: K×h×w, with the background first.
        names: The K class names.
        class_ids: The id, and so the color, of each class name.
        size: The size of the RGBA image that is returned.
        alpha: The regions' opacity, from 0 to 255.
    """
    ids = {normalize_name(name): class_id for name, class_id in class_ids.items()}
    colors = [
        (0, 0, 0, 0),
        *((*get_class_color(ids.get(normalize_name(name), 0)), alpha) for name in names[1:]),
    ]
    predicted = predict_outputs(scores, size[::-1]).cpu().numpy()
    layer = np.array(colors, np.uint8).take(predicted, 0)
    padded = np.pad(predicted, 1, "edge")
    is_edge = (padded[:-2, 1:-1] != padded[2:, 1:-1]) | (padded[1:-1, :-2] != padded[1:-1, 2:])
    layer[is_edge & (predicted > 0), 3] = 255
    return Image.fromarray(layer)


def render_strokes(mask: np.ndarray, names: Mapping[int, str], class_ids: Mapping[str, int], size: Size) -> Image.Image:
    """Render a stroke mask, with unpainted pixels transparent.

    Args:
        mask: H×W uint8.
        names: The class name of each value in `mask`; 0 is the background.
        class_ids: The id, and so the color, of each class name.
        size: The size of the RGBA image that is returned.
    """
    ids = {normalize_name(name): class_id for name, class_id in class_ids.items()}
    colors = np.zeros((256, 4), np.uint8)
    for value, name in names.items():
        colors[value] = *(get_class_color(ids[normalize_name(name)]) if value else BACKGROUND), 255
    return Image.fromarray(colors[np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))])


def composite_layers(
    image: Image.Image, prediction: Image.Image | None, strokes: Image.Image | None = None
) -> Image.Image:
    """Return a copy of `image` under the RGBA layers `prediction` and `strokes`. Strokes get a white outline."""
    composite = image.copy()
    if prediction:
        composite.paste(prediction, mask=prediction)
    if strokes:
        composite.paste("white", mask=strokes.getchannel("A").filter(ImageFilter.MaxFilter(3)))
        composite.paste(strokes, mask=strokes)
    return composite


def to_data_url(image: Image.Image) -> str:
    """Encode `image` as a data URL: PNG if it has an alpha channel, and otherwise JPEG."""
    image_format = "png" if image.mode == "RGBA" else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, compress_level=1, quality=90)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
