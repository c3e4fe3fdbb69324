"""The course's interactive figures. Each is a set of controls over a function that returns a figure and a text."""

from collections.abc import Callable, Sequence
from html import escape

import ipywidgets as ui
import torch
from torch import Tensor

from csslib.data.scenario import build_scenario
from csslib.losses.pseudo_labels import entropy, entropy_histogram, quantile_thresholds
from csslib.losses.sgd import sgd_loss
from csslib.runs.planning import Plan
from csslib.tutorial import pooling_plots
from csslib.tutorial.label_plots import plot_pseudo_label_errors
from csslib.tutorial.sample_batch import SampleBatch
from csslib.viz.image_grid import ImageGrid, Renderable
from csslib.viz.predictions import clearest, labels_by_step

View = tuple[Renderable, str]
CONTROL_STYLE = {"layout": {"width": "235px"}, "style": {"description_width": "64px"}}  # three fit in a row


class Explorer(ui.VBox):
    """Controls above a text and a figure. Unlike with `interact`, an exception reaches the code that set a value.

    Args:
        draw: Takes each control's value as a keyword argument, and returns the figure and the text.
        controls: The input widgets, by argument name.

    Example:
        >>> Explorer(lambda index: (gallery(dataset, [dataset.val[index]]), ""), index=IntSlider(max=9))
    """

    def __init__(self, draw: Callable[..., View], **controls: ui.ValueWidget) -> None:
        self.draw = draw
        self.controls = controls
        self.text = ui.HTML()
        self.figure = ui.Image(format="png", layout={"align_self": "flex-start"})
        super().__init__([ui.HBox(list(controls.values()), layout={"flex_flow": "row wrap"}), self.text, self.figure])
        for control in controls.values():
            control.observe(self.redraw, "value")
        self.redraw()

    def redraw(self, _change: object = None) -> None:
        """Update the text and the figure from the controls' current values."""
        figure, text = self.draw(**{name: control.value for name, control in self.controls.items()})
        text = escape(text).replace("$", "<span>$</span>")  # otherwise MathJax typesets what is between two
        self.text.value = text and f'<div style="line-height: 1.4; white-space: pre-line">{text}</div>'
        self.figure.value = figure._repr_png_()

    def __repr__(self) -> str:
        return "A widget appears here when you run the notebook in JupyterLab."


def step_explorer(plan: Plan) -> Explorer:
    """Show how each step of `plan` labels an image, in the overlapped and the disjoint setting."""
    dataset = plan.dataset
    splits = {
        name: build_scenario(dataset, plan.config.task, name, plan.config.order) for name in ("overlapped", "disjoint")
    }
    samples = clearest(dataset.train, 20, plan.lessons)
    initial_step = min(1, len(plan.lessons) - 1)
    samples.sort(key=lambda sample: sample not in plan.lessons[initial_step].train.samples)

    def draw(step: int, index: int) -> View:
        grids = {setting: labels_by_step(dataset, steps, samples[index], [step]) for setting, steps in splits.items()}
        first = grids["overlapped"]
        panels = [*first.rows[""][:2], *(grid.rows[""][2] for grid in grids.values())]
        titles = [*list(first.titles)[:2], *(f"{setting}: {list(grid.titles)[2]}" for setting, grid in grids.items())]
        classes = plan.lessons[step].classes
        names = ", ".join(dataset.classes[class_id] for class_id in classes[:5]) + "…" * (len(classes) > 5)
        counts = " and ".join(f"{len(steps[step].train)} when {setting}" for setting, steps in splits.items())
        text = f"Step {step} labels {names}. Its images: {counts}."
        return ImageGrid({"": panels}, titles, first.legend, first.caption), text

    step_slider = _create_slider("step", initial_step, len(plan.lessons) - 1)
    return Explorer(draw, step=step_slider, index=_create_slider("image", 0, len(samples) - 1))


def pooling_explorer(stages: Sequence[Tensor]) -> Explorer:
    """Show the effect of kernel sizes and poolings on `stages`, one image's four 1×C×h×w feature maps."""
    kernel_sliders = {
        "early": _create_slider("k: C2, C3", 8, 16, minimum=1),
        "middle": _create_slider("k: C4", 4, 16, minimum=1),
        "late": _create_slider("k: C5", 2, 16, minimum=1),
    }

    def draw(early: int, middle: int, late: int, pooling: str, change: str) -> View:
        for slider in kernel_sliders.values():
            slider.disabled = pooling not in pooling_plots.KERNEL_POOLINGS
        kernels = early, middle, late
        perturbed = pooling_plots.perturb_stages(stages, change)
        plain = sgd_loss(perturbed, stages, kernels, "plain", pooling)
        smooth = sgd_loss(perturbed, stages, kernels, "smooth", pooling)
        text = f"Loss: {plain:.2f} with the plain distance, {smooth:.4f} with the smooth one."
        text += f"\nPooled: {pooling_plots.POOLING_DESCRIPTIONS[pooling]}."
        return pooling_plots.pooled_maps(stages, kernels, pooling, change), text

    pooling_menu = _create_dropdown("pooling", list(pooling_plots.POOLING_DESCRIPTIONS))
    change_menu = _create_dropdown("change", list(pooling_plots.PERTURBATIONS))
    return Explorer(draw, **kernel_sliders, pooling=pooling_menu, change=change_menu)


def threshold_explorer(scenes: SampleBatch, logits: Tensor) -> Explorer:
    """Show which pixels of one class become pseudo-labels at each entropy quantile, and which of them are wrong.

    It opens on the class, and lists first the images, with the most wrong pseudo-labels at the median.

    Args:
        scenes: A batch of B images.
        logits: The teacher's B×K×H×W logits for them.
    """
    histogram = entropy_histogram(logits, scenes.labels)
    entropies = entropy(logits)
    predicted = logits.max(1).indices
    expected = torch.where(scenes.truth < scenes.old, scenes.truth, 0)  # a future class is background to the teacher
    is_wrong = (predicted != expected) & (expected >= 0)
    is_wrong_at_median = is_wrong & (entropies < quantile_thresholds(histogram)[predicted])
    masks = {output: (predicted == output) & (scenes.labels == 0) for output in range(scenes.old)}
    error_counts = {output: (mask & is_wrong_at_median).sum((1, 2)) for output, mask in masks.items() if mask.any()}
    rank_slider = _create_slider("image", 0, 0)

    def draw(quantile: float, output: int, rank: int) -> View:
        order = error_counts[output].argsort(descending=True, stable=True)
        order = order[masks[output].flatten(1).any(1)[order]]
        rank_slider.max = len(order) - 1
        rank_slider.disabled = len(order) == 1
        thresholds = quantile_thresholds(histogram, quantile)
        is_kept = entropies < thresholds[predicted]
        errors = is_wrong[is_kept & masks[output] & (expected >= 0)]
        text = f"{scenes.names[output]}, over all images: τ = {thresholds[output]:.2g} keeps {len(errors):,} pixels"
        text += f", and {1 - errors.float().mean():.1%} of them are correct." if len(errors) else "."
        index = int(order[rank_slider.value])
        return plot_pseudo_label_errors(scenes, predicted, is_kept, is_wrong, output, index), text

    class_menu = _create_dropdown("class", [(scenes.names[output], output) for output in error_counts])
    class_menu.value = max(error_counts, key=lambda output: (output > 0, int(error_counts[output].max())))
    quantile_slider = ui.FloatSlider(0.5, min=0, max=1, step=0.05, description="quantile", **CONTROL_STYLE)
    return Explorer(draw, quantile=quantile_slider, output=class_menu, rank=rank_slider)


def _create_slider(label: str, value: int, maximum: int, minimum: int = 0) -> ui.IntSlider:
    return ui.IntSlider(
        value, min=minimum, max=maximum, description=label, disabled=minimum == maximum, **CONTROL_STYLE
    )


def _create_dropdown(label: str, options: Sequence[object]) -> ui.Dropdown:
    return ui.Dropdown(options=options, description=label, **CONTROL_STYLE)
