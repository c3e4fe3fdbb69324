"""Labels and predictions beside their images, step by step."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from csslib.data.dataset import IGNORE, Dataset, Sample
from csslib.data.scenario import StepSplit
from csslib.data.sources import UNDERWATER_CREDIT
from csslib.inference.segmenter import Segmenter
from csslib.runs.run import Run
from csslib.viz.colors import BACKGROUND, IGNORED, colorize_mask, overlay_mask
from csslib.viz.image_grid import ImageGrid, Panel
from csslib.viz.selection import select_samples
from csslib.viz.sheets import class_legend

UNUSED_GRAY = 225


def clearest(samples: Sequence[Sample], count: int, lessons: Sequence[StepSplit]) -> list[Sample]:
    """Select up to `count` of `samples` that show step 0's classes, and together those of every later step.

    Args:
        samples: The candidates. Only their labels are used.
        count: The most samples to return.
        lessons: A plan's steps.
    """
    return select_samples(samples, count, [step.classes for step in lessons[1:]], context=lessons[0].classes)


varied = clearest
each_step = clearest


def gallery(dataset: Dataset, samples: Sequence[Sample]) -> ImageGrid:
    """Draw the image of each of `samples`, from `dataset`, above its labels."""
    masks = [sample.mask() for sample in samples]
    rows: dict[str, Sequence[Panel]] = {
        "image": [sample.photo() for sample in samples],
        "labels": [colorize_mask(mask, dataset.background) for mask in masks],
    }
    return ImageGrid(rows, (), class_legend(dataset.classes, dataset.background, masks), get_attribution(dataset))


def labels_by_step(
    dataset: Dataset, lessons: Sequence[StepSplit], sample: Sample, steps: Iterable[int] | None = None
) -> ImageGrid:
    """Draw one sample's labels as each step sees them. The panel of a step that does not train on it is gray.

    Args:
        dataset: The data set of `sample`.
        lessons: A plan's steps.
        sample: The sample to show.
        steps: The indices of the steps to show. By default, all.
    """
    mask = sample.mask()
    panels: list[Panel] = [sample.photo(), colorize_mask(mask, dataset.background)]
    titles = ["image", "all labels"]
    background_id = max(dataset.classes) + 1  # a step has a background even if the data set has none
    for step in range(len(lessons)) if steps is None else steps:
        if sample in lessons[step].train.samples:
            class_ids = np.array([background_id, *lessons[step].seen, IGNORE])
            panels.append(colorize_mask(class_ids[lessons[step].train.relabel(mask)], background_id))
            titles.append(f"step {step}")
        else:
            panels.append(np.full((*mask.shape, 3), UNUSED_GRAY, np.uint8))
            titles.append(f"step {step}\n(not used)")
    return ImageGrid(
        {"": panels}, titles, class_legend(dataset.classes, dataset.background, [mask]), get_attribution(dataset)
    )


def predictions_by_step(
    runs: Mapping[str, Run], dataset: Dataset, samples: Sequence[Sample], on_photos: bool = False
) -> ImageGrid:
    """Draw one row per run and sample, and one column per step.

    Args:
        runs: Runs of one task, by row label.
        dataset: The data set of `samples`.
        samples: The samples to predict.
        on_photos: Overlay the masks on grayscale images, and group the rows by sample instead of by run.
    """
    images = [sample.photo() for sample in samples]
    labels = [sample.mask() for sample in samples]

    def render_panel(index: int, mask: np.ndarray, source: Dataset | Segmenter) -> Panel:
        if not on_photos:
            return colorize_mask(mask, source.background)
        dimmed = images[index].convert("L").point(lambda value: value * 2 // 3).convert("RGB")
        return overlay_mask(dimmed, mask, source.classes, source.background)

    rows = []
    all_masks = list(labels)
    for name, run in runs.items():
        models = [run.model(step) for step in range(len(run.steps))]
        predictions = [model.predict(images) for model in models]
        all_masks += [mask for masks in predictions for mask in masks]
        for index, image in enumerate(images):
            panels = [
                render_panel(index, masks[index], model) for masks, model in zip(predictions, models, strict=True)
            ]
            rows.append((index, name, [image, render_panel(index, labels[index], dataset), *panels]))
    titles = ["image", "ground truth"]
    for step, names in enumerate(step["classes"] for step in run.steps):
        titles.append(f"step {step}\n+ {names[0] if len(names) == 1 else f'{len(names)} classes'}")
    legend = class_legend(dataset.classes, dataset.background, all_masks)
    if on_photos:  # background and ignored pixels are not tinted
        rows.sort(key=lambda row: row[0])
        legend = {name: color for name, color in legend.items() if color not in (BACKGROUND, IGNORED)}
    labeled_rows = {" " * index + name: panels for index, name, panels in rows}  # the padding makes the keys unique
    return ImageGrid(labeled_rows, titles, legend, get_attribution(dataset))


def get_attribution(dataset: Dataset) -> str:
    """Return the attribution that must accompany images of `dataset`; empty unless it is a packaged one."""
    return UNDERWATER_CREDIT if dataset.kind == "underwater" else ""
