"""Figures of labels, pseudo-labels and the teacher's confidence, and the leaderboard's stored masks."""

from collections.abc import Mapping, Sequence

import numpy as np
import seaborn as sns
import torch
from PIL import Image
from torch import Tensor

from csslib.data.sources import UNDERWATER_CREDIT, open_dataset
from csslib.errors import UserError, describe_unknown_name
from csslib.losses.pseudo_labels import combine_labels, entropy, pseudo_labels
from csslib.results.published import find_figures_directory, measured
from csslib.tutorial.sample_batch import SampleBatch
from csslib.viz.charts import Chart
from csslib.viz.colors import BACKGROUND, IGNORED, Color, colorize_mask, get_class_color
from csslib.viz.image_grid import ImageGrid, Panel, heat
from csslib.viz.sheets import class_legend

WHITE = (255, 255, 255)
REJECTED = (185, 185, 185)
BORDER = (90, 90, 90)
OUTCOME_COLORS = {"kept, correct": WHITE, "kept, wrong": (230, 20, 20), "rejected": REJECTED}


def scene_sheet(scenes: SampleBatch, columns: Mapping[str, Tensor], shown: list[int], caption: str = "") -> ImageGrid:
    """Draw one row per image, with one panel for each of some per-pixel tensors.

    Args:
        scenes: A batch of B images.
        columns: By title: B×H×W int64 output indices; B×H×W booleans, drawn white; B×H×W floats, drawn as heat maps
            on one scale; or B×3×H×W uint8 images.
        shown: The indices of the images to draw.
        caption: Text above the images' attribution.
    """
    maxima = {title: float(values[shown].max()) for title, values in columns.items() if values.is_floating_point()}

    def render_panel(title: str, values: Tensor) -> np.ndarray:
        if title in maxima:
            return heat(values, maxima[title])
        if values.ndim == 3:
            return values.permute(1, 2, 0).numpy()
        if values.dtype == torch.bool:
            return _colorize_indices(values.long(), [BACKGROUND, WHITE])
        return _colorize_labels(scenes, values)

    columns = {"image": scenes.photos, **columns}
    rows = {f"#{index}": [render_panel(title, values[index]) for title, values in columns.items()] for index in shown}
    labels = [values[shown] for values in columns.values() if values.dtype == torch.int64]
    legend = _build_legend(scenes, labels)
    if any((values < 0).any() for values in labels):
        legend["rejected or ignored"] = REJECTED
    return ImageGrid(rows, list(columns), legend, "\n".join(filter(None, [caption, scenes.credit])), colorbars=maxima)


def pseudo_label_sheet(
    scenes: SampleBatch, logits: Tensor, thresholds: Tensor, shown: list[int], caption: str = ""
) -> ImageGrid:
    """Draw the teacher's prediction, the pixels that its thresholds keep, and the combined labels.

    Args:
        scenes: A batch of B images.
        logits: The teacher's B×K×H×W logits.
        thresholds: K entropy thresholds.
        shown: The indices of the images to draw.
        caption: Text above the images' attribution.
    """
    pseudo = pseudo_labels(logits, thresholds)
    columns = {
        "given labels": scenes.labels,
        "teacher": logits.max(1).indices,
        "kept": pseudo,
        "combined": combine_labels(scenes.labels, pseudo),
        "ground truth": scenes.truth,
    }
    return scene_sheet(scenes, columns, shown, caption)


def plot_pseudo_label_errors(
    scenes: SampleBatch, predicted: Tensor, is_kept: Tensor, is_wrong: Tensor, output: int, index: int
) -> ImageGrid:
    """Draw one image's pseudo-labels, and which of one class's are wrong.

    Args:
        scenes: A batch of B images.
        predicted: The teacher's B×H×W output indices.
        is_kept: B×H×W, true where the entropy is below the threshold.
        is_wrong: B×H×W, true where `predicted` is wrong.
        output: The class's output index.
        index: The image's index in the batch.
    """
    is_class = (predicted[index] == output) & (scenes.labels[index] == 0)
    outcomes = is_class * torch.where(is_kept[index], 1 + is_wrong[index].long(), 3)
    panels = {
        "image": scenes.photos[index].permute(1, 2, 0).numpy(),
        "teacher": _colorize_labels(scenes, predicted[index]),
        "kept": _colorize_labels(scenes, torch.where(is_kept[index], predicted[index], -1)),
        f"predicted {scenes.names[output]}": _colorize_indices(outcomes, [BACKGROUND, *OUTCOME_COLORS.values()]),
        "ground truth": _colorize_labels(scenes, scenes.truth[index]),
    }
    legend = _build_legend(scenes, [predicted[index], scenes.truth[index]]) | OUTCOME_COLORS
    return ImageGrid({"": list(panels.values())}, list(panels), legend, scenes.credit)


def entropy_histograms(scenes: SampleBatch, logits: Tensor, thresholds: Tensor) -> Chart:
    """Plot the entropy of the unlabeled pixels, for each of the first eight predicted classes.

    Args:
        scenes: A batch of B images.
        logits: The teacher's B×K×H×W logits.
        thresholds: K entropy thresholds, drawn as dashed lines.
    """
    is_unlabeled = scenes.labels == 0
    log_entropies = entropy(logits)[is_unlabeled].clamp(min=1e-7).log10()
    predicted = logits.max(1).indices[is_unlabeled]
    outputs = predicted.unique().tolist()[:8]
    bins = np.linspace(float(log_entropies.min()), float(log_entropies.max()), 40)
    chart = Chart(10, 2.4, len(outputs), sharex=True, squeeze=False)
    for axes, output in zip(chart.axes[0], outputs, strict=True):
        color = np.array(get_class_color(scenes.outputs.ids[output])) / 255 if output else "0.35"
        axes.hist(log_entropies[predicted == output], bins, color=color)
        axes.axvline(float(torch.log10(thresholds[output])), color="black", linestyle="--")
        axes.set(yticks=[])
        axes.set_title(f"{scenes.names[output][:18]}\nτ = {thresholds[output]:.2g}", fontsize=10)
        sns.despine(ax=axes, left=True)
    chart.figure.supxlabel("log₁₀ of the entropy (nats); pixels left of the dashed line are kept", fontsize=10)
    return chart


def stored_masks(methods: Sequence[str], photos: Sequence[int] = (0, 1, 3, 4, 6, 7)) -> ImageGrid:
    """Draw the masks that the leaderboard's runs with seed 0 predicted after their last step.

    Args:
        methods: One row for each.
        photos: Indices into the nine stored underwater images, three for each new class.
    """
    stems = {record["label"]: record["masks"] for record in measured("leaderboard_underwater") if "masks" in record}
    if missing := [method for method in methods if method not in stems]:
        raise UserError(describe_unknown_name("method", missing[0], stems))
    dataset = open_dataset("underwater")
    samples_by_name = {sample.name: sample for sample in dataset.val}
    stored_stems = next(iter(stems.values()))
    samples = [samples_by_name[stored_stems[index]] for index in photos]
    images = [sample.photo() for sample in samples]
    rows: dict[str, Sequence[Panel]] = {"image": images, "labels": [colorize_mask(sample.mask()) for sample in samples]}
    for method in methods:
        strip = np.array(Image.open(find_figures_directory() / "measured" / "masks" / f"{method}.png"))
        masks = np.hsplit(colorize_mask(strip), len(stored_stems))
        rows[method] = [
            Image.fromarray(masks[index]).resize(image.size, Image.Resampling.NEAREST)
            for index, image in zip(photos, images, strict=True)
        ]
    legend = class_legend(dataset.classes, dataset.background) | {"ignored": IGNORED}
    return ImageGrid(rows, (), legend, UNDERWATER_CREDIT)


def _build_legend(scenes: SampleBatch, labels: Sequence[Tensor]) -> dict[str, Color]:
    outputs = sorted({output for values in labels for output in values.unique().tolist()} - {-1})
    return class_legend({scenes.outputs.ids[output]: scenes.names[output] for output in outputs}, scenes.outputs.ids[0])


def _colorize_labels(scenes: SampleBatch, labels: Tensor) -> np.ndarray:
    """Map H×W output indices to their classes' colors, and −1 to gray."""
    return _colorize_indices(labels, [*colorize_mask(np.array(scenes.outputs.ids), scenes.outputs.ids[0]), REJECTED])


def _colorize_indices(indices: Tensor, colors: Sequence[Color]) -> np.ndarray:
    """Map H×W `indices` to `colors`, with a border that separates a pale panel from the page."""
    scale = -(-128 // len(indices))  # a small map is upsampled first, so that the border hides none of its cells
    panel = np.array(colors, np.uint8)[indices.numpy()].repeat(scale, 0).repeat(scale, 1)
    width = -(-len(panel) // 128)
    panel[:width] = panel[-width:] = panel[:, :width] = panel[:, -width:] = BORDER
    return panel
