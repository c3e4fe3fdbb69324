"""`teach`: add a class by painting a few strokes, in JupyterLab. docs/teaching.md describes it."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from csslib.errors import UserError
from csslib.runs.run import Run
from csslib.tools.teach.session import PaintingSession

if TYPE_CHECKING:
    from csslib.tools.teach.widget import Painter


def teach(
    photos: str | Path,
    run: str | Path | Run | None = None,
    out: str | Path | None = None,
    tile: int | bool | str = "auto",
) -> "Painter":
    """Create a widget for painting strokes on images, with a live preview of the model's prediction.

    Args:
        photos: A directory of unlabeled images. It is never modified.
        run: The run whose classes are kept. With None, a new model is started.
        out: The output directory, which gets `strokes`, a labeled data set, and `run`. By default it is
            <photos>-taught, beside `photos`. Strokes that it already contains are loaded.
        tile: The new classes' tile size in pixels; False for the run's own, or for whole images if there is no run;
            or "auto" to choose it from the strokes' sizes.

    Returns:
        The widget. Its `paint`, `undo` and `save` also work from code.

    Example:
        >>> painter = csslib.teach("photos", run="runs/a")
        >>> painter  # paint, then press Save, or:
        >>> run = painter.save()
    """
    if not find_spec("anywidget"):
        raise UserError("csslib.teach needs anywidget: pip install anywidget")
    from csslib.tools.teach.widget import Painter

    return Painter(PaintingSession(photos, run, out, tile))
