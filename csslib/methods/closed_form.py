"""Linear heads that are fitted in one pass over a step's patches. `ridge`, `imprint` and the preview share them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from csslib.data.scenario import filter_by_classes
from csslib.data.tiles import split_into_tiles
from csslib.methods.labeled_patches import Patches, batch_patches, plan_scales, select_patches
from csslib.methods.least_change import (
    Constraints,
    as_detectors,
    compute_sums,
    factorize_gram,
    least_change,
    solve_correction,
)
from csslib.methods.step import Step
from csslib.model.network import Network

MAX_CONSTRAINT_VALUES = 2**25  # feature values in memory; past that, a random sample of each image's patches is kept
MAX_ERROR_RATE = 0.05  # for each image, the weight of wrong patches above which a lower penalty is tried
MAX_STROKE_COVERAGE = 0.5  # masks that label a smaller fraction of their pixels are strokes
# A correction's margin in logits, and its penalties. Strokes must end up right. A whole mask has unclear edges, which a
# head would overfit, so it pulls on all its patches and is resisted more.
STROKE_CORRECTION = (0.8, [40, 12, 4, 1])
MASK_CORRECTION = (3.0, [150])
# An image with less labeled area, in patches, counts in proportion. A few pixels lie mostly on a class's edge, and
# correcting them at any cost would grow the class by a patch everywhere.
FULL_WEIGHT_AREA = 4


class LinearHead[AnyNetwork: Network]:
    """Base class of the two kinds of head. A head is D×K, and its features end in a 1.

    Args:
        network: The network, which may already have outputs for new classes.
        state: The state that its last step stored.
        num_old_classes: The number of trained outputs, the background included.
        has_background: Whether output 0 is a real background class.
    """

    score_unit = 1.0  # the difference of scores that counts as one logit

    def __init__(
        self, network: AnyNetwork, state: dict[str, Tensor], num_old_classes: int, has_background: bool = True
    ) -> None:
        self.network = network
        self.state = state
        self.num_old_classes = num_old_classes
        self.has_background = has_background
        self.old_weight = self.get_weight()[:, :num_old_classes]

    def get_weight(self) -> Tensor:
        """Return the network's D×K head."""
        raise NotImplementedError

    def set_weight(self, weight: Tensor) -> None:
        """Replace the network's head by the D×K `weight`, for any K."""
        raise NotImplementedError

    def flatten_features(self, feature_maps: Tensor) -> Tensor:
        """Return the head's B×hw×D input for the B×C×h×w result of `Network.encode`."""
        raise NotImplementedError

    @cached_property
    def old_gram(self) -> Tensor:
        """D×D, XᵀΛX of the earlier steps' features. Only the upper triangle is valid."""
        raise NotImplementedError

    def append_detectors(self, old_weight: Tensor, detectors: Tensor, cross: Tensor, is_own_scale: bool) -> Tensor:
        """Return the whole head, given a column of `detectors` and one of XᵀY (`cross`) for each new class."""
        raise NotImplementedError

    def score_features(self, features: Tensor, grid: Sequence[int], images: Tensor) -> Tensor:
        """Return `Network.score` for B×hw×D `features` from `flatten_features`, whose map had the size `grid`."""
        raise NotImplementedError

    def fit_step(self, step: Step) -> Tensor:
        """Fit the head to the images of `step`, and return their XᵀΛX."""
        network = self.network.for_inference()
        data = split_into_tiles(step.data, None)
        num_classes = step.old + step.new
        image_counts = []
        for output in range(step.old, num_classes):
            class_ids = [class_id for class_id in data.outputs if data.outputs[class_id] == output]
            image_counts.append(len(filter_by_classes(data.samples, class_ids)))
        labeled_outputs = set(data.outputs.values())
        scales = plan_scales(network.architecture.tile, step.output_tiles, labeled_outputs, step.old, num_classes)
        scale_steps = [replace(step, data=split_into_tiles(data, scale.tile_size)) for scale in scales]

        def generate_patches() -> Iterator[Patches]:
            for scale, scale_step in zip(scales, scale_steps, strict=True):
                for images, labels in scale_step.one_pass():
                    feature_maps = step.encode(network, images)
                    for features, mask in zip(self.flatten_features(feature_maps), labels, strict=True):
                        yield select_patches(features, feature_maps.shape[2:], mask, scale)

        sample_count = sum(len(scale_step.data) for scale_step in scale_steps)
        is_own_scale = step.old in step.output_tiles
        return self.fit(generate_patches(), sample_count, labeled_outputs, image_counts, is_own_scale, step.all_reduce)

    @torch.no_grad()
    def fit(
        self,
        samples: Iterable[Patches],
        sample_count: int,
        labeled_outputs: Collection[int],
        image_counts: Sequence[int],
        is_own_scale: bool = False,
        all_reduce: Callable[[Tensor], Tensor] = lambda values: values,
    ) -> Tensor:
        """Correct the known classes that are labeled, add the new ones, and put the result in the network.

        Args:
            samples: The labeled patches of each image or tile.
            sample_count: The number of `samples`, over all processes.
            labeled_outputs: The outputs that the masks label. The label 0 rules these out.
            image_counts: For each new class, the number of images that show it.
            is_own_scale: Whether the new classes have a tile size of their own, so that no old score may change.
            all_reduce: Sums a tensor over the processes.

        Returns:
            D×D, XᵀΛX of the labeled patches.
        """
        width, old = self.old_weight.shape
        corrected = sorted(output for output in labeled_outputs if 0 < output < old)
        is_correction = bool(corrected) or not image_counts
        gram = self.old_weight.new_zeros(width, width)
        cross = self.old_weight.new_zeros(width, old + len(image_counts))
        coverage = self.old_weight.new_zeros(())
        patches = [(self.old_weight.new_zeros(0, width), self.old_weight.new_zeros(0, old))]
        limit = max(1, MAX_CONSTRAINT_VALUES // (width * max(1, sample_count)))
        for batch in batch_patches(samples):
            batch_gram, batch_cross = compute_sums(
                torch.cat([sample.features for sample in batch]), torch.cat([sample.soft_labels for sample in batch])
            )
            gram += batch_gram
            cross += batch_cross
            for sample in batch:
                coverage += sample.area / sample.patch_count / sample_count
                if sample.is_correction:
                    weight = (sample.area / FULL_WEIGHT_AREA).clamp(max=1)
                    patches.append(_sample_patches(sample.features, sample.soft_labels[:, :old], weight, limit))
        gram = all_reduce(gram)
        cross = all_reduce(cross)

        weight = self.old_weight
        if is_correction:
            is_strokes = bool(all_reduce(coverage) < MAX_STROKE_COVERAGE)
            margin, penalties = STROKE_CORRECTION if is_strokes else MASK_CORRECTION
            features, soft_labels = map(torch.cat, zip(*patches, strict=True))
            # Beside a new class, and in whole masks, known classes may be left as background. In other strokes not.
            ruled_out = range(1, old) if is_strokes and self.has_background and not image_counts else corrected
            constraints = self.build_constraints(features, soft_labels, ruled_out)
            max_error = MAX_ERROR_RATE * sum(len(image_features) > 0 for image_features, _ in patches)
            weight = weight + solve_correction(
                weight, constraints, self._old_factor, margin * self.score_unit, penalties, max_error, all_reduce
            )
        self.set_weight(self.solve(weight, gram, cross, image_counts, is_own_scale) if image_counts else weight)
        return gram

    def solve(
        self, old_weight: Tensor, gram: Tensor, cross: Tensor, image_counts: Sequence[int], is_own_scale: bool = False
    ) -> Tensor:
        """Return `old_weight` with an output for each new class, from the step's XᵀΛX and XᵀY."""
        new_cross = cross[:, self.num_old_classes :]
        change = least_change(self.old_gram, gram, new_cross, fmean(image_counts))
        detectors = as_detectors(change, new_cross, cross.new_tensor(image_counts))
        return self.append_detectors(old_weight, detectors, new_cross, is_own_scale)

    def build_constraints(self, features: Tensor, soft_labels: Tensor, ruled_out: Sequence[int]) -> Constraints:
        """Make one constraint for each nonzero entry of the N×K `soft_labels` of the N×D `features`.

        A class must outscore all others. The label 0 only says that a patch is none of the `ruled_out` outputs, so
        there the best of the remaining outputs must outscore those.
        """
        indices, labels = soft_labels.nonzero(as_tuple=True)
        outputs = torch.arange(self.num_old_classes, device=labels.device)
        is_ruled_out = torch.isin(outputs, outputs.new_tensor(list(ruled_out)))
        scores = features[indices] @ self.old_weight
        if not self.has_background:
            scores[:, 0] = torch.finfo(scores.dtype).min
        targets = torch.where(labels > 0, labels, scores.masked_fill(is_ruled_out, -torch.inf).argmax(1))
        competitors = torch.where(labels[:, None] > 0, outputs != labels[:, None], is_ruled_out)
        return Constraints(features[indices], targets, competitors, soft_labels[indices, labels])

    @cached_property
    def _old_factor(self) -> Tensor:
        return factorize_gram(self.old_gram)


def _sample_patches(features: Tensor, soft_labels: Tensor, weight: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Select at most `limit` of an image's labeled patches, and scale their soft labels to sum to `weight`."""
    indices = soft_labels.any(1).nonzero()[:, 0]
    if len(indices) > limit:
        indices = indices[torch.randperm(len(indices))[:limit]]
    return features[indices], weight * soft_labels[indices] / soft_labels[indices].sum()
