"""STAR's terms and statistics against loops that follow their definitions."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import csslib
from csslib.errors import UserError
from csslib.losses.replay import as_rows
from csslib.methods import star
from csslib.runs.files import read_tensors


@pytest.fixture(scope="module")
def run(tiny_for):
    """With positive_weight=1, the tiny teacher predicts the background at some pixels."""
    return csslib.train(**tiny_for("star", warmup=60, realign=4, positive_weight=1))


@given(st.integers(0, 999))
def test_terms_and_statistics_equal_their_definitions(seed):
    torch.manual_seed(seed)
    features, teacher_features, old = (
        torch.rand(30, 6).double(),
        torch.rand(30, 6).double(),
        F.normalize(torch.rand(3, 6).double()),
    )
    labels = torch.randperm(30) % 3 - 1
    regions, groups = (labels == torch.arange(3)[:, None]).double(), [features[labels == label] for label in (0, 1)]
    actual, inverse_distances = star.compute_statistics(star.compute_statistic_sums(features, regions)), []
    for label, group in enumerate(groups):
        units, lengths = F.normalize(group), group.norm(dim=1, keepdim=True)
        center = units.mean(0) / units.mean(0).norm()
        expected = center, (units - center).square().mean(0).sqrt(), lengths.mean(0), lengths.std(0, correction=0)
        torch.testing.assert_close([values[label] for values in actual], expected)
        inverse_distances.append(1 / min((center - direction).norm() for direction in old))
    torch.testing.assert_close(star.separation_loss(features, regions, old), torch.stack(inverse_distances).mean())
    torch.testing.assert_close(
        star.preservation_loss(features, teacher_features, labels > 0),
        F.mse_loss(features[labels > 0], teacher_features[labels > 0]),
    )

    logits, labels = torch.randn(2, 5, 3, 3), torch.randint(-1, 5, (2, 3, 3))
    each = [-4 * F.logsigmoid(logits[:, c][labels == c]).sum() for c in (3, 4)]
    each += [-F.logsigmoid(-logits[:, c][(labels != c) & (labels >= 0)]).sum() for c in (3, 4)]
    torch.testing.assert_close(star.new_class_loss(logits, labels, 3, 4), sum(each) / 18)


def test_terms_are_zero_where_no_pixel_qualifies():
    features, logits, empty_regions = torch.rand(9, 4, requires_grad=True), torch.rand(1, 3, 2, 2), torch.zeros(2, 9)
    terms = [
        star.preservation_loss(features, features + 1, empty_regions.any(0)),
        star.separation_loss(features, empty_regions, torch.rand(3, 4)),
    ]
    terms += [
        star.separation_loss(features, empty_regions + 1, torch.zeros(3, 4)),
        star.new_class_loss(logits, torch.full((1, 2, 2), -1), 1, 4),
    ]
    assert terms == [0] * 4 and not torch.autograd.grad(sum(terms), features)[0].any()


def test_synthetic_features_have_their_class_s_mean_and_frequency():
    torch.manual_seed(0)
    features = torch.tensor([[5.0, 0], [0, 2], [-9, -9]]).repeat_interleave(50, 0) + 0.1 * torch.randn(150, 2)
    sums = star.compute_statistic_sums(features, torch.eye(3).repeat_interleave(50, 1))
    drawn = star.synthesize_features(sums, torch.tensor([3.0, 1, 0]), 20_000)
    torch.testing.assert_close(drawn.mean(0), torch.tensor([3.75, 0.5]), atol=0.15, rtol=0)


def test_the_three_kinds_of_pixel_are_weighted_by_what_the_images_lack(run, build_test_step, monkeypatch):
    method, step = build_test_step(run.path, "star")
    images, labels = (torch.cat(column) for column in zip(*step.one_pass(2), strict=True))
    best, predicted = step.teacher(images).coarse[:, 1:].max(1)
    unlabeled, counts = labels[:, 1::2, 1::2] == 0, step.memory["statistic_sums"][:, -1]
    agreed = unlabeled & (best <= 0.5)
    u = sum(max(0, counts[c + 1] - (unlabeled & ~agreed & (predicted == c)).sum()) for c in (0, 1)) / best.numel()
    v = max(0, counts[0] * 0.99 / agreed.sum() - 0.5) * agreed.sum() / best.numel()
    synthetic_features = step.negatives[:5]
    monkeypatch.setattr(star, "synthesize_features", lambda *_: synthetic_features)
    student = step.network(images, (16, 16))
    synthetic = -F.logsigmoid(-F.linear(synthetic_features, *step.network.classifier_rows())[:, 3]).mean()
    background = -F.logsigmoid(-as_rows(student.coarse)[agreed.flatten(), 3]).mean()
    expected = (star.new_class_loss(student.logits, labels, 3, 4) + u * synthetic + v * background) / (1 + u + v)
    actual = method.extra_loss(step, csslib.methods.Batch(images, labels, None), student, step.teacher(images))
    assert u > 0 and v > 0
    torch.testing.assert_close(actual["segmentation"], expected, rtol=1e-2, atol=0)


def test_statistics_are_stored_from_the_step_that_learned_each_class(run):
    first, last = (read_tensors(run.path / f"step_{i}/memory.safetensors")[0]["statistic_sums"] for i in (0, 2))
    assert len(last) == 5 and last[1:3].equal(first[1:]) and last[:, -1].all()


def test_sigmoid_and_softmax_models_do_not_mix(run, trained, build_test_step):
    for start, name, rule in ((run, "mib", "sigmoid"), (trained, "star", "softmax")):
        with pytest.raises(UserError, match=f"has {rule} outputs"):
            build_test_step(start.path, name)


def test_the_positive_weight_outlasts_realignment(tiny_for):
    runs = (
        csslib.train(**tiny_for("star", warmup=4, lr=1e-9, positive_weight=weight), last_step=0) for weight in (1, 5)
    )
    plain, weighted = (read_tensors(run.path / "step_0/model.safetensors")[0]["classifier.bias"] for run in runs)
    torch.testing.assert_close((weighted - plain).exp(), torch.tensor([1.0, 5, 5]), atol=0.05, rtol=0)
