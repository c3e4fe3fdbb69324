"""The course's block diagrams."""

from collections.abc import Collection
from itertools import pairwise, product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Polygon
from matplotlib.text import Text

from csslib.viz.charts import Chart

BLUE = "#0072B2"  # trained
GRAY = "#777777"  # frozen
ORANGE = "#E69F00"  # a loss
GREEN = "#009E73"  # pseudo-labels
PURPLE = "#AA4499"  # state from earlier steps
ARROW_STYLE = {"arrowstyle": "->", "color": "0.3"}
MODULES = {"encoder": (2.0, "backbone"), "decoder": (4.1, "decoder"), "classifier": (6.2, "classifier")}  # x, label
LOSS_X = 8.4
TEACHER_Y = 2  # the student is at 0


def cubes(side: int = 8, kernel: int = 4) -> Chart:
    """Draw a feature volume of size `side`, divided into cubes of size `kernel`, and the volume of their means."""
    chart = _create_canvas(8, 3.3, (-0.4 * side, 3 * side), (-0.25 * side, 1.65 * side))
    chart.axes.set(aspect="equal")
    pooled_size = side // kernel
    _draw_volume(chart.axes, (0, 0), side, kernel)
    _draw_volume(chart.axes, (2.3 * side, side / 2.5), pooled_size, 1)
    chart.axes.annotate("", (2.2 * side, 0.55 * side), (1.6 * side, 0.55 * side), arrowprops=dict(ARROW_STYLE))
    for x, y, text in (
        (0.5, -0.12, "width"),
        (-0.17, 0.5, "height"),
        (1.45, 0.08, "channels"),
        (1.9, 0.7, "mean of\neach cube"),
        (0.7, 1.52, f"{side}×{side}×{side} squared features, k = {kernel}"),
        (2.5, 0.2, f"{pooled_size**3} values"),
    ):
        chart.axes.text(x * side, y * side, text, ha="center", va="center")
    return chart


def method_diagram() -> Chart:
    """Draw the teacher, the student and the paper's four losses."""
    chart = _create_canvas(9, 3.8, (-0.6, 9.6), (-0.9, 3.9))
    axes = chart.axes
    image = _draw_box(axes, 0, 1.5, "image", "black")
    teacher = [_draw_box(axes, x, 3, label, GRAY) for x, label in MODULES.values()]
    student = [_draw_box(axes, x, 0, label, BLUE) for x, label in MODULES.values()]
    texts = (
        "SGD: match\npooled C2 to C5",
        "KDD: match old\nclasses' mean features",
        "unbiased KD:\nmatch probabilities",
    )
    losses = [_draw_box(axes, x, 1.5, text, ORANGE) for (x, _), text in zip(MODULES.values(), texts, strict=True)]
    pseudo_labels = _draw_box(axes, LOSS_X, 3, "pseudo-labels", GREEN)
    combined = _draw_box(axes, LOSS_X, 1.5, "combined with the\nnew class's labels", GREEN)
    cross_entropy = _draw_box(axes, LOSS_X, 0, "unbiased\ncross-entropy", ORANGE)
    _connect_boxes(axes, image, *teacher, pseudo_labels, combined, cross_entropy)
    _connect_boxes(axes, image, *student, cross_entropy)
    for module, loss in zip([*teacher, *student], 2 * losses, strict=True):
        _connect_boxes(axes, module, loss)
    axes.annotate("", (4.8, 1.95), (7.7, 2.8), arrowprops=ARROW_STYLE | {"color": GREEN, "linestyle": "--"})
    axes.text(5.3, 2.25, "region masks", color=GREEN, fontsize=9, ha="center", rotation=13)
    axes.text(4.1, 3.55, "teacher: the old model, frozen", ha="center", va="center", color=GRAY, weight="bold")
    axes.text(4.1, -0.55, "student: the new model, trained", ha="center", va="center", color=BLUE, weight="bold")
    return chart


def sketch(
    loss: str = "cross-entropy",
    photos: str = "the step's\nimages",
    pseudo_labels: str = "",
    kept: tuple[str, str] | None = None,
    frozen: Collection[str] = (),
    **links: str,
) -> Chart:
    """Draw a continual method: the student between its input and its loss, below the teacher if it uses one.

    Args:
        loss: The text of the loss on the labels.
        photos: The text of the input.
        pseudo_labels: The text of what the teacher adds to the labels.
        kept: The text of the state from earlier steps, and what it feeds: "photos" or a module.
        frozen: The student's modules that are not trained.
        links: For the module `encoder`, `decoder` or `classifier`, the text of its distillation loss.

    Example:
        >>> sketch(classifier="match probabilities", frozen=["encoder"])
    """
    has_teacher = bool(links or pseudo_labels)
    top = (TEACHER_Y if has_teacher else 0) + 0.45
    bottom = (-1 if kept else 0) - 0.45
    chart = _create_canvas(8.6, 0.1 + 0.78 * (top - bottom), (-0.9, 9.6), (bottom, top))
    axes = chart.axes
    student = {
        name: _draw_box(axes, x, 0, f"frozen {label}" if name in frozen else label, GRAY if name in frozen else BLUE)
        for name, (x, label) in MODULES.items()
    }
    input_box = _draw_box(axes, 0, 0, photos, "black")
    loss_box = _draw_box(axes, LOSS_X, 0, loss, ORANGE)
    _connect_boxes(axes, input_box, *student.values(), loss_box)
    if has_teacher:
        teacher = {name: _draw_box(axes, x, TEACHER_Y, f"old {label}", GRAY) for name, (x, label) in MODULES.items()}
        _connect_boxes(axes, input_box, teacher["encoder"], path="angle,angleA=90,angleB=180")
        _connect_boxes(axes, *teacher.values())
        for name, text in links.items():
            _connect_boxes(axes, teacher[name], _draw_box(axes, MODULES[name][0], 1, text, ORANGE), student[name])
        if pseudo_labels:
            pseudo_label_box = _draw_box(axes, LOSS_X, TEACHER_Y, pseudo_labels, GREEN)
            _connect_boxes(axes, teacher["classifier"], pseudo_label_box, loss_box)
    if kept:
        target = input_box if kept[1] == "photos" else student[kept[1]]
        _connect_boxes(axes, _draw_box(axes, max(0.3, target.get_position()[0]), -1, kept[0], PURPLE), target)
    return chart


def _create_canvas(width: float, height: float, xlim: tuple[float, float], ylim: tuple[float, float]) -> Chart:
    chart = Chart(width, height)
    chart.axes.set(xlim=xlim, ylim=ylim)
    chart.axes.set_axis_off()
    return chart


def _draw_box(axes: Axes, x: float, y: float, text: str, color: str) -> Text:
    frame = {"boxstyle": "round,pad=0.4", "fc": "white", "ec": color, "lw": 1.8}
    return axes.text(x, y, text, ha="center", va="center", fontsize=9, bbox=frame, zorder=2)


def _connect_boxes(axes: Axes, *boxes: Text, path: str = "arc3") -> None:
    """Draw an arrow from the edge of each box to the edge of the next, with the connection style `path`."""
    for start, end in pairwise(boxes):
        style = {"connectionstyle": path, "patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()}
        axes.annotate("", end.get_position(), start.get_position(), arrowprops=ARROW_STYLE | style, zorder=3)


def _draw_volume(axes: Axes, origin: tuple[float, float], size: int, kernel: int) -> None:
    """Draw the front, top and right faces cell by cell. Adjacent cubes differ in shade, and one is highlighted."""
    right, up, back = np.array([[1, 0], [0, 1], [0.4, 0.4]])
    faces = ((0 * up, right, up), (size * up, right, back), (size * right, back, up))
    for (face, (offset, u, v)), i, j in product(enumerate(faces), range(size), range(size)):
        x, y, z = (index // kernel for index in ((i, j, 0), (i, size - 1, j), (size - 1, j, i))[face])
        is_highlighted = x == y == (size - 1) // kernel and z == 0
        corner = np.array(origin) + offset + i * u + j * v
        color = ORANGE if is_highlighted else ("#CFE5F3", "#7DB7DC")[(x + y + z) % 2]
        axes.add_patch(Polygon([corner, corner + u, corner + u + v, corner + v], fc=color, ec="white", lw=0.6))
