"""The input of a closed-form fit: each image's labeled patches, at each tile size that the labeled classes have."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from csslib.data.dataset import IGNORE
from csslib.losses.ridge import MIN_AREA_FRACTION, area_weights, compute_soft_labels

MIN_BATCH_PATCHES = 4096  # each batch writes a whole Gram matrix


class Scale(NamedTuple):
    """One pass over a step's images."""

    tile_size: int | None
    labels: tuple[int, ...]  # the label that each output's pixels get in this pass
    is_correction: bool  # whether this pass corrects the known classes


class Patches(NamedTuple):
    """The labeled patches of one image or tile."""

    features: Tensor  # N×D
    soft_labels: Tensor  # N×K, weighted in favor of small objects
    area: Tensor  # of the labeled pixels, in patches
    patch_count: int  # labeled or not
    is_correction: bool


def plan_scales(
    network_tile: int | None,
    output_tiles: Mapping[int, int],
    labeled_outputs: Collection[int],
    num_old_classes: int,
    num_classes: int,
) -> list[Scale]:
    """Return a pass for each tile size at which one of the `labeled_outputs` is predicted.

    Args:
        network_tile: The tile size of the outputs that are not in `output_tiles`.
        output_tiles: As `ClassMap.get_output_tiles` returns.
        labeled_outputs: The outputs that the masks label.
        num_old_classes: The number of outputs before the step.
        num_classes: The number of outputs after it.

    Returns:
        The passes. In each, a class of another pass is a negative if new classes are fitted, and otherwise ignored.
    """
    tiles = [output_tiles.get(output, network_tile) for output in range(num_classes)]
    scales = []
    labeled_tiles = [tiles[output] for output in sorted(labeled_outputs) if output]
    for tile_size in dict.fromkeys(labeled_tiles or tiles):  # background strokes alone correct every scale
        outputs = {output for output in labeled_outputs if output and tiles[output] == tile_size}
        other_label = 0 if tile_size in tiles[num_old_classes:] else IGNORE
        labels = [output if tile == tile_size else other_label for output, tile in enumerate(tiles)]
        is_correction = num_classes == num_old_classes or min(outputs, default=num_classes) < num_old_classes
        scales.append(Scale(tile_size, (0, *labels[1:]), is_correction))
    return scales


def select_patches(features: Tensor, grid: Sequence[int], labels: Tensor, scale: Scale) -> Patches:
    """Return the labeled ones of an image's hw×D `features`, given its map's size `grid` and H×W output `labels`."""
    labels = labels.new_tensor([*scale.labels, IGNORE])[labels]
    fractions = compute_soft_labels(labels[None], tuple(grid), len(scale.labels))
    soft_labels = area_weights(fractions, MIN_AREA_FRACTION)[0]
    is_labeled = soft_labels.any(1)
    return Patches(features[is_labeled], soft_labels[is_labeled], fractions.sum(), len(features), scale.is_correction)


def batch_patches(samples: Iterable[Patches]) -> Iterator[list[Patches]]:
    """Group consecutive `samples` until they have `MIN_BATCH_PATCHES` labeled patches."""
    batch: list[Patches] = []
    for sample in samples:
        batch.append(sample)
        if sum(len(member.features) for member in batch) >= MIN_BATCH_PATCHES:
            yield batch
            batch = []
    if batch:
        yield batch
