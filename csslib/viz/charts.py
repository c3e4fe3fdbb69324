"""Plots of numbers and of runs' scores. They use no global matplotlib state, and never parse a name as TeX."""

import io
from collections.abc import Mapping, Sequence
from itertools import chain, count
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text

from csslib.errors import UserError
from csslib.methods import METHODS, Method
from csslib.results.records import Source, build_named_frame
from csslib.viz.colors import get_class_color
from csslib.viz.image_grid import Renderable

# Okabe and Ito's colorblind-safe palette, without its yellow, which is faint on white.
SERIES_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999")


class Chart(Renderable):
    """A matplotlib figure that is independent of pyplot.

    Args:
        width: In inches.
        height: In inches.
        columns: The number of axes.
        subplot_options: Passed to `Figure.subplots`.

    Attributes:
        axes: An `Axes`, or an array of them.
    """

    def __init__(self, width: float = 6.5, height: float = 3.4, columns: int = 1, **subplot_options: Any) -> None:
        self.figure = Figure((width, height), dpi=100, layout="constrained")
        self.axes: Any = self.figure.subplots(1, columns, **subplot_options)
        sns.despine(self.figure)

    @rc_context({"text.parse_math": False})  # for tick labels, which are created while drawing
    def _repr_png_(self) -> bytes:
        for text in self.figure.findobj(Text):
            text.set_parse_math(False)
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png")
        return buffer.getvalue()


def assign_series_colors(names: Sequence[object]) -> list[str]:
    """Return a distinct color for each of `names`. The first occurrence of a method's name gets the method's color."""
    reserved = [METHODS.get(str(name), Method).color for name in names]
    extra = (f"#{bytes(get_class_color(index)).hex().upper()}" for index in count(1))
    colors: list[str] = []
    candidates = (color for color in chain(SERIES_COLORS, extra) if color not in reserved and color not in colors)
    for color in reserved:
        colors.append(color if color and color not in colors else next(candidates))
    return colors


@rc_context({"text.parse_math": False})  # seaborn draws immediately, to measure the labels
def heat_table(table: pd.DataFrame, title: str, top: float | None = 100, decimals: int = 0) -> Chart:
    """Plot a table as a heat map. Missing values are blank.

    Args:
        table: Non-negative numbers.
        title: The chart's title.
        top: The value of the darkest color; None for the maximum.
        decimals: The decimal places in each cell. A table with over 30 rows or columns gets a color bar instead.
    """
    chart = Chart(min(10, 2.8 + 0.62 * table.shape[1]), min(12, 1.5 + 0.34 * len(table)))
    is_small = max(table.shape) <= 30
    style = {"cmap": "Blues", "annot": is_small, "fmt": f".{decimals}f", "cbar": not is_small, "linewidths": is_small}
    sns.heatmap(table, vmin=0, vmax=top, ax=chart.axes, **style)
    chart.axes.set_title(title, fontsize=11)
    chart.axes.tick_params(axis="y", rotation=0)
    if max(len(str(name)) for name in table.columns) > 6:
        chart.axes.set_xticks(chart.axes.get_xticks(), chart.axes.get_xticklabels(), rotation=35, ha="right")
    return chart


def bars(table: pd.DataFrame | pd.Series, label: str, title: str = "") -> Chart:
    """Plot one group of horizontal bars per row of `table`, with the axis label `label` and the title `title`."""
    frame = pd.DataFrame(table).astype(float)
    chart = Chart(6.5, 1.2 + 0.17 * len(frame) * (frame.shape[1] + 1))
    frame.plot.barh(ax=chart.axes, color=assign_series_colors(list(frame.columns)), width=0.8, legend=False)
    largest = frame.abs().max(axis=None)
    number_format = ".1f" if largest >= 3 else ".2f" if largest >= 0.1 else ".2g"
    for container, (_, values) in zip(chart.axes.containers, frame.items(), strict=True):
        texts = ["" if pd.isna(value) else format(value, number_format) for value in values]
        chart.axes.bar_label(container, texts, padding=3, fontsize=9)
    chart.axes.margins(x=0.12)
    chart.axes.invert_yaxis()
    chart.axes.set(xlabel=label, ylabel="", title=title)
    if frame.shape[1] > 1:
        chart.figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return chart


def lines(curves: Mapping[str, pd.Series], x: str, y: str, title: str = "") -> Chart:
    """Plot each of `curves` against its index, with the axis labels `x` and `y` and the title `title`."""
    chart = Chart()
    for (name, curve), color in zip(curves.items(), assign_series_colors(list(curves)), strict=True):
        chart.axes.plot(curve, marker="o" if len(curve) < 25 else None, markersize=4, label=name, color=color)
    chart.axes.set(xlabel=x, ylabel=y, title=title)
    chart.axes.legend(frameon=False)
    return chart


def miou_curves(runs: Source, columns: tuple[str, ...] = ("all", "old", "new", "background"), title: str = "") -> Chart:
    """Plot the mIoU after each step: the mean over seeds, in a band from the worst seed to the best.

    Args:
        runs: Anything that `results.load_records` takes. A finished one-step run is drawn as a horizontal line.
        columns: The scores to plot, one per axes.
        title: The chart's title.
    """
    frame = build_named_frame(runs)
    columns = tuple(column for column in columns if column != "background" or column in frame)
    chart = Chart(2.2 + 2.4 * len(columns), 3.2, len(columns), sharey=True, sharex=True, squeeze=False)
    curves = frame.groupby("name", sort=False)
    for (name, group), color in zip(curves, assign_series_colors(list(curves.method.first())), strict=True):
        for axes, column in zip(chart.axes[0], columns, strict=True):
            by_step = group.dropna(subset=column).groupby("step")[column]
            if group.step.any() or not frame.step.any() or not group.final.any():
                axes.plot(by_step.mean(), marker="o", markersize=4, color=color, label=name)
                axes.fill_between(by_step.mean().index, by_step.min(), by_step.max(), color=color, alpha=0.18, lw=0)
            else:
                axes.axhline(group[column].mean(), linestyle=":", color=color, label=name)
            axes_title = column if column == "background" else f"{column} classes"
            axes.set(title=axes_title, xlabel="step", xticks=sorted(set(frame.step)))
    chart.axes[0, 0].set(ylabel="mIoU (%)", ylim=(0, None))
    chart.figure.legend(*chart.axes[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    chart.figure.suptitle(title, fontsize=11)
    return chart


def forgetting_map(runs: Source, title: str = "IoU (%) of each class after each step") -> Chart:
    """Plot each class's IoU after each step under `title`, averaged over `runs`, which may differ only in seed."""
    frame = build_named_frame(runs)
    if frame.name.nunique() > 1:
        raise UserError(f"`runs` differ in more than their seed. Plot one of: {'; '.join(frame.name.unique())}.")
    return heat_table(pd.DataFrame(list(frame.iou), index=frame.step, dtype=float).groupby("step").mean(), title)


def accuracy_against_time(runs: Source) -> Chart:
    """Plot the final mIoU of each finished run in `runs` against its training time, averaged over seeds."""
    frame = build_named_frame(runs).query("final")
    points = frame.groupby(["name", "method"], sort=False, as_index=False)[["minutes", "all"]].mean().dropna()
    chart = Chart(7, max(3.4, 1 + 0.24 * len(points)))
    label_heights = (points["all"].rank(method="first") - 0.5) / len(points)  # a column, so labels never overlap
    colors = assign_series_colors(list(points.method))
    for (name, _, *point), height, color in zip(points.itertuples(index=False), label_heights, colors, strict=True):
        chart.axes.scatter(*point, color=color, s=50, zorder=3)
        leader_line = {"arrowstyle": "-", "color": color, "lw": 0.7, "alpha": 0.6, "relpos": (0, 0.5)}
        chart.axes.annotate(name, point, (1.04, height), "data", "axes fraction", leader_line, va="center")
    unit = "CPU minutes on one thread" if "cpu_seconds" in frame and frame.cpu_seconds.notna().all() else "minutes"
    chart.axes.set(xlabel=f"{unit} to train all steps", ylabel="final mIoU (%)", xlim=(0, None))
    return chart
