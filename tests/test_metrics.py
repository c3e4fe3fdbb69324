import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix, jaccard_score

from csslib import metrics


@given(st.integers(0, 999), st.sampled_from([2, 5, 21, 151, 1000]))
def test_metrics_agree_with_scikit_learn(seed, classes):
    rng = np.random.default_rng(seed)
    labels = rng.integers(-1, classes, 400)
    predictions = np.where(rng.random(400) < 0.6, labels.clip(0), rng.integers(0, classes, 400))
    counts = metrics.confusion_matrix(torch.tensor(predictions).short(), torch.tensor(labels).short(), classes).numpy()
    labels, predictions = labels[labels >= 0], predictions[labels >= 0]
    assert np.array_equal(counts, confusion_matrix(labels, predictions, labels=range(classes)))
    expected = 100 * jaccard_score(labels, predictions, labels=np.unique(labels), average="macro")
    assert metrics.mean_iou(metrics.class_iou(counts)) == pytest.approx(expected)


def test_an_absent_class_is_not_zero_and_is_in_no_mean():
    iou = metrics.class_iou(np.array([[1, 0, 1], [0, 2, 0], [0, 0, 0]]))
    expected = {"iou": {"a": 50, "b": 100, "c": None}, "old": 75, "new": None, "all": 75}
    assert metrics.summarize_iou(iou, "abc", num_base_classes=2, has_background=True) == expected
