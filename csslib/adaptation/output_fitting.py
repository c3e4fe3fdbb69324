"""Warm-up and realignment of a `SegmenterAdapter`: `fit_classifier` on features sampled from a user's loaders."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from csslib.adaptation.adapter import SegmenterAdapter, get_weight_rows
from csslib.adaptation.batches import BatchReader
from csslib.losses.replay import as_rows
from csslib.losses.ridge import MIN_AREA_FRACTION, area_weights, compute_soft_labels
from csslib.training import classifier_fitting

MAX_FEATURE_VALUES = 2**23  # stored from each loader: 32 MB
PRIOR_POWER = 0.2
MIN_CLASS_WEIGHT = 1e-3  # as a fraction of all targets; it bounds the factor that balances a class


@torch.no_grad()
def sample_features(
    student: SegmenterAdapter, teacher: SegmenterAdapter, reader: BatchReader, image_count: int
) -> list[Tensor]:
    """Return N×D classifier features at random positions of `reader`'s images, and their N×K weighted soft labels."""
    samples = []
    for images, labels in reader.take_images(image_count):
        inputs = student(images).classifier_inputs
        teacher_logits = teacher(images).logits
        for index in range(len(images)):  # unfolded features are large
            features = student.extract_classifier_features([maps[index, None] for maps in inputs])
            grid = features.shape[2:]
            row_count = max(1, MAX_FEATURE_VALUES // (image_count * (features.shape[1] + reader.num_classes)))
            kept = torch.randperm(grid.numel(), device=reader.device)[:row_count]
            logits = as_rows(F.interpolate(teacher_logits[index, None], grid, mode="bilinear"))[kept]
            if reader.has_labels:
                known = labels[index, None]
                known = known.masked_fill(known == reader.unlabeled_index, reader.num_classes)
                fractions = compute_soft_labels(known, grid, reader.num_classes + 1)
                soft_labels = area_weights(fractions, MIN_AREA_FRACTION)[0, kept]
                targets = classifier_fitting.build_targets(soft_labels[:, :-1], soft_labels[:, -1], logits)
            else:  # the teacher's background may hide a new class, so it is no negative
                targets = F.pad(logits.softmax(1), (0, reader.num_classes - teacher.num_classes))
                targets[:, reader.unlabeled_index : reader.unlabeled_index + 1] = 0
            samples.append((features[0].flatten(1).T[kept], targets))
    return [torch.cat(column) for column in zip(*samples, strict=True)]


def balance_targets(targets: Sequence[Tensor], num_old_classes: int) -> Tensor:
    """Concatenate the N×K `targets` of the labeled images, which come first, and of each unlabeled source.

    The sources get equal weights, and old classes below the mean weight are raised to it.
    """
    labeled, *unlabeled = targets
    joined = torch.cat([labeled / labeled.sum(), *(rows / len(rows) for rows in unlabeled)])
    totals = joined[:, :num_old_classes].sum(0)
    joined[:, :num_old_classes] *= (totals.mean() / totals.clamp(min=MIN_CLASS_WEIGHT * joined.sum())).clamp(min=1)
    return joined


def fit_new_outputs(
    student: SegmenterAdapter,
    teacher: SegmenterAdapter,
    sources: Sequence[tuple[BatchReader, int]],
    num_iterations: int,
    background_index: int | None,
    image_fraction: float = 1,
) -> None:
    """Fit the new outputs alone, as one linear layer, to the features of `sources`: readers with their image counts.

    Synthetic negatives and prior correction stand in for the old images. If a source has those, both are left out:
    all three together can suppress a new class entirely.
    """
    has_old_images = any(not reader.has_labels for reader, _ in sources)
    layers = [student.model.get_submodule(name) for name in student.classifiers]
    weights = [get_weight_rows(layer).detach() for layer in layers]
    biases = [layer.bias.detach() for layer in layers if isinstance(layer.bias, Tensor)]
    weight = torch.cat([rows.flatten(1) for rows in weights], 1)
    bias = sum(biases, torch.zeros_like(weight[:, 0]))
    linear = nn.Linear(weight.shape[1], len(weight), device=weight.device)
    linear.load_state_dict({"weight": weight, "bias": bias})
    linear.bias.requires_grad_(bool(biases))
    num_old_classes = teacher.num_classes

    if num_iterations:
        samples = [sample_features(student, teacher, *source) for source in sources]
        source_features, source_targets = zip(*samples, strict=True)
        features = torch.cat(source_features)
        targets = balance_targets(source_targets, num_old_classes) if has_old_images else torch.cat(source_targets)
        targets /= targets.sum(1).mean()
        negatives = None
        if not has_old_images:
            old_class_weights = targets[:, :num_old_classes].sum(1)
            lowest = features.amin(0)  # stands in for the activation before the classifier
            negatives = classifier_fitting.generate_negatives(
                linear,
                num_old_classes,
                features,
                old_class_weights,
                lambda rows: rows.maximum(lowest),
                background_index,
            )
        classifier_fitting.fit_classifier(
            linear, features, targets, negatives, num_old_classes=num_old_classes, num_iterations=num_iterations
        )
    if not has_old_images:
        classifier_fitting.correct_prior(linear, num_old_classes, image_fraction, PRIOR_POWER)

    fitted_weights = linear.weight.detach().split([rows[0].numel() for rows in weights], 1)
    for rows, fitted in zip(weights, fitted_weights, strict=True):
        rows.copy_(fitted.view(rows.shape))
    if biases:
        biases[0] += linear.bias.detach() - bias
