"""Choosing the samples that a figure shows, from their labels alone."""

from collections.abc import Collection, Sequence

import numpy as np

from csslib.data.dataset import Sample

CONTEXT_AREA = 0.3  # the preferred fractions of an image: neither a few pixels nor a close-up
OBJECT_AREA = 0.08


def select_samples(
    samples: Sequence[Sample], count: int, groups: Sequence[Collection[int]], context: Collection[int] = ()
) -> list[Sample]:
    """Greedily select samples that together show every group of classes at a legible size.

    Args:
        samples: The candidates.
        count: The most samples to return.
        groups: Disjoint sets of class ids. A group counts for less each time that it is shown.
        context: Class ids that are preferred in every sample.
    """
    columns = {class_id: column for column, ids in enumerate([context, *groups]) for class_id in ids}
    areas = np.zeros((len(samples), 1 + len(groups)))
    for row, sample in zip(areas, samples, strict=True):
        for class_id in sample.pixels.keys() & columns.keys():
            row[columns[class_id]] += sample.pixels[class_id]
        row /= sum(sample.pixels.values()) or 1
    preferred = np.array([CONTEXT_AREA] + [OBJECT_AREA] * len(groups))
    visibility = 2 * np.sqrt(areas * preferred) / (areas + preferred)  # 1 at the preferred area, less on either side
    weights = np.ones(1 + len(groups))
    selected: list[int] = []
    for _ in range(min(count, len(samples))):
        scores = visibility @ weights
        scores[selected] = -1
        selected.append(int(scores.argmax()))
        weights[1:] *= 1 - 0.8 * visibility[selected[-1], 1:]
    return [samples[index] for index in selected]
