"""The training loop and classifier fitting, on plain PyTorch objects."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from csslib.training import classifier_fitting as fitting
from csslib.training.loop import run_training_loop


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def compute_terms(model, batch):
    return {"fit": (model(batch) - 1).square().mean(), "size": model.weight.abs().sum()}


def test_the_loop_equals_a_literal_one_and_resumes():
    model, batches, completed = nn.Linear(3, 1), torch.randn(6, 4, 3), []
    expected, resumed = copy.deepcopy(model), copy.deepcopy(model)
    for iteration, batch in enumerate(batches):
        terms = compute_terms(expected, batch)
        expected.zero_grad()
        (terms["fit"] + 0.5 * terms["size"]).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 1)
        torch.optim.SGD(expected.parameters(), 0.1 * (1 - iteration / 6) ** 0.9).step()

    def train(model, batches, **options):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options |= {"weights": {"size": 0.5}, "max_grad_norm": 1}
        return run_training_loop(model, compute_terms, optimizer, batches, 6, **options)

    torch.testing.assert_close(train(model, batches, on_iteration=lambda count, _: completed.append(count)), terms)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert completed == [1, 2, 3, 4, 5, 6] and not model.training
    with pytest.raises(ValueError, match="after iteration 2, but num_iterations=6"):
        train(resumed, batches[:2])
    train(resumed, batches[2:], start_iteration=2)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())


@pytest.mark.parametrize("build_classifier", [lambda: nn.Linear(4, 3), lambda: nn.Conv2d(1, 3, 2)])
def test_fit_classifier_learns_a_new_class_and_keeps_an_absent_old_one(build_classifier):
    classifier = build_classifier()
    with torch.no_grad():
        classifier.weight.copy_(2 * torch.eye(3, 4).view_as(classifier.weight))
        classifier.bias.zero_()
    centers = torch.tensor([[3.0, 0, 0, 0], [0, 3, 0, 0], [0, 1, 3, 0]])  # the teacher confuses class 2 with class 1
    labels = 2 * torch.randint(2, (400,))
    features = centers[labels] + 0.3 * torch.randn(400, 4)
    is_unlabeled = (labels == 0).float()
    teacher_logits = fitting.compute_logits(classifier, features, 2)
    targets = fitting.build_targets(F.one_hot(labels) * (labels > 0)[:, None], is_unlabeled, teacher_logits)
    torch.testing.assert_close(targets.sum(1), torch.ones(400))

    fitting.initialize_new_classes(classifier, 2)
    negatives = fitting.generate_negatives(classifier, 2, features, is_unlabeled)
    fitting.fit_classifier(classifier, features, targets, negatives, num_old_classes=2, num_iterations=400)
    assert fitting.compute_logits(classifier, centers).argmax(1).tolist() == [0, 1, 2]
    assert torch.equal(classifier.weight.flatten(1)[:2], 2 * torch.eye(2, 4)) and not classifier.bias[:2].any()


def test_an_affine_drift_is_recovered():
    before, matrix, shift = torch.randn(5000, 4), torch.eye(4) + 0.2 * torch.randn(4, 4), torch.randn(4)
    actual = fitting.estimate_drift(before, before @ matrix.T + shift)
    torch.testing.assert_close(actual, (matrix, shift), atol=0.01, rtol=0)


def test_prior_correction_lowers_only_the_new_biases():
    classifier = nn.Linear(2, 4)
    before = classifier.bias.detach().clone()
    fitting.correct_prior(classifier, 3, image_fraction=0.25, power=0.5)
    assert (classifier.bias - before).tolist() == pytest.approx([0, 0, 0, math.log(0.5)])
