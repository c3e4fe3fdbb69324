"""A run's loss terms over its iterations."""

import pandas as pd
from matplotlib.ticker import NullFormatter

from csslib.viz.charts import Chart, assign_series_colors

MAX_STEPS = 6
MIN_LOSS = 1e-9  # distillation terms start at 0, up to rounding, which a logarithmic axis cannot show
INDEX_COLUMNS = ["step", "phase", "iteration", "seconds"]


def plot_losses(losses: pd.DataFrame, phase: str = "main", title: str = "") -> Chart:
    """Plot each unweighted loss term on a logarithmic axis, with one axes for each of the first `MAX_STEPS` steps.

    Args:
        losses: A run's `losses`.
        phase: The phase to plot, such as "main" or "warmup".
        title: The chart's title.

    Example:
        >>> plot_losses(run.losses)
    """
    losses = losses[losses.phase == phase].dropna(axis="columns", how="all")
    terms = [name for name in losses.columns if name not in INDEX_COLUMNS]
    steps = list(losses.groupby("step"))[:MAX_STEPS] if terms else []
    column_count = max(1, len(steps))
    chart = Chart(2.4 + 2 * column_count, 3, column_count, sharey=True, squeeze=False)
    lines = {}
    for axes, (step, rows) in zip(chart.axes[0], steps, strict=False):
        for name, color in zip(terms, assign_series_colors(terms), strict=True):
            values = rows[name].where(rows[name] > MIN_LOSS)
            (lines[name],) = axes.plot(rows.iteration, values, color=color, linewidth=1)
        axes.set(title=f"step {step}", xlabel="iteration", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")  # the default labels are TeX, which charts do not parse
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.locator_params(axis="x", integer=True, nbins=4)
    chart.axes[0, 0].set(ylabel=f"unweighted loss, {phase} phase")
    if lines:
        chart.figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
    chart.figure.suptitle(title, fontsize=11)
    return chart
