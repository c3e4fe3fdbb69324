import math

import pytest
import torch

from csslib.losses import pseudo_labels as pl


def teacher_logits(classes=4, scale=4):
    return scale * torch.randn(6, classes, 40, 40)


def compute_reference_entropy(logits):
    q = logits.double().softmax(1)
    return -(q * q.log()).sum(1)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_thresholds_are_the_quantiles_of_the_unlabeled_pixels(quantile):
    logits, labels = teacher_logits(), torch.randint(-1, 2, (6, 40, 40))
    logits[:, 3] = -50  # never predicted
    histogram = sum(map(pl.entropy_histogram, logits.split(2), labels.split(2)))
    thresholds = pl.quantile_thresholds(histogram, quantile)
    for c in range(3):
        values = compute_reference_entropy(logits)[(labels == 0) & (logits.argmax(1) == c)].sort().values
        assert thresholds[c].item() == pytest.approx(values[math.ceil(quantile * len(values)) - 1].item(), rel=0.004)
    assert thresholds[3] == 0


def test_equations_8_and_11():
    logits, labels, thresholds = (
        teacher_logits()[:1, :, :8],
        torch.tensor([-1, 0, 0, 4])[torch.randint(4, (1, 8, 40))],
        torch.rand(4),
    )
    pseudo = pl.pseudo_labels(logits, thresholds)
    columns = [
        labels,
        logits.argmax(1),
        compute_reference_entropy(logits),
        pl.combine_labels(labels, pseudo),
        pl.combine_labels(labels, pseudo, -1),
    ]
    for label, best, entropy, combined, ignoring in zip(*(column.flatten() for column in columns), strict=True):
        is_confident = entropy < thresholds[best]
        assert combined == (label if label != 0 else best if is_confident else 0)
        assert ignoring == (label if label != 0 else best if is_confident else -1)


@pytest.mark.parametrize("scale", [1, 8])
def test_the_shipped_rule_equals_a_walk_over_a_hundred_bins(scale):
    logits = teacher_logits(16, scale)
    unit = 16 * math.log(16) * math.log(17)
    thresholds = pl.shipped_thresholds(pl.entropy_histogram(logits, torch.zeros(6, 40, 40)), 17) / unit
    for c in range(16):
        counts = torch.histc(compute_reference_entropy(logits)[logits.argmax(1) == c] / unit, 100, 0, 1).tolist()
        half = sum(counts) / 2
        expected = next(((b + half / n) / 100 for b, n in enumerate(counts) if n >= half), math.inf)
        assert thresholds[c] == pytest.approx(expected, rel=0.02)
