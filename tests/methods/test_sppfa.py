"""SPPFA's terms against loops that follow their definitions."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from csslib.losses.pseudo_labels import entropy, entropy_histogram
from csslib.methods import sppfa
from csslib.training.loop import run_training_loop


def compute_cosine(first, second):
    return F.cosine_similarity(first.mean(0), second.mean(0), 0)


@given(st.integers(0, 999))
def test_terms_and_their_gradients_equal_the_definitions(seed):
    torch.manual_seed(seed)
    student_features, teacher_features, labels = (
        torch.randn(20, 6).double().requires_grad_(),
        torch.randn(20, 6).double(),
        torch.randint(-1, 3, (20,)),
    )
    regions, image = (labels == torch.arange(4)[:, None]).double(), torch.arange(20) // 10
    classes = [mask for mask in regions.bool() if mask.any()]
    parts = [part for mask, index in product(classes, (0, 1)) if (part := mask & (image == index)).any()]
    expected = [
        [(s / s.norm() - t / t.norm()).abs().mean() for s, t in zip(student_features, teacher_features, strict=True)],
        [
            (
                compute_cosine(student_features[a], student_features[b])
                - compute_cosine(teacher_features[a], teacher_features[b])
            )
            ** 2
            for a, b in product(parts, parts)
        ],
        [
            (
                student_features[m]
                - student_features[m].mean(0).detach()
                - teacher_features[m]
                + teacher_features[m].mean(0)
            )
            .square()
            .sum(1)
            .mean()
            for m in classes
        ],
        [
            F.relu(1.2 - (1 - compute_cosine(student_features[a], student_features[b]))) * (a is not b)
            for a, b in product(classes, classes)
        ],
    ]
    terms = [
        sppfa.alignment_loss(student_features, teacher_features),
        sppfa.inter_class_loss(student_features, teacher_features, regions, 2),
    ]
    terms += [
        sppfa.intra_class_loss(student_features, teacher_features, regions),
        sppfa.separation_loss(student_features, regions, 1.2),
    ]
    for term, values in zip(terms, expected, strict=True):
        torch.testing.assert_close(
            *((each, torch.autograd.grad(each, student_features)) for each in (term, torch.stack(values).mean()))
        )


def test_terms_are_zero_where_no_pixel_qualifies():
    student_features, teacher_features, regions = (
        torch.rand(8, 4, requires_grad=True),
        torch.rand(8, 4),
        torch.zeros(3, 8),
    )
    terms = [
        sppfa.inter_class_loss(student_features, teacher_features, regions, 2),
        sppfa.intra_class_loss(student_features, teacher_features, regions),
        sppfa.separation_loss(student_features, regions, 2),
    ]
    assert terms == [0] * 3 and not torch.autograd.grad(sum(terms), student_features)[0].any()


@pytest.mark.parametrize("sharpness", [0.1, 12, 1000])
def test_thresholds_are_the_clamped_80th_percentile(sharpness):
    torch.manual_seed(0)
    logits = sharpness * torch.randn(1, 3, 200, 200)
    fractions = (entropy(logits)[logits.argmax(1) == output].quantile(0.8) / math.log(3) for output in range(3))
    actual = sppfa.compute_clamped_thresholds(entropy_histogram(logits, torch.zeros(1, 200, 200))) / math.log(3)
    torch.testing.assert_close(actual, torch.stack(list(fractions)).clamp(0.1, 0.5), rtol=0.02, atol=0)


def test_the_projector_is_fitted_first_and_then_only_the_student_s_is_trained(trained, build_test_step):
    method, step = build_test_step(trained.path, "sppfa", projector=30, later_warmup=0)
    errors = []

    def run_phase(phase, on_iteration=None):
        batches = phase.batches(range(phase.updates))
        arguments = lambda _, batch: phase.loss(batch), phase.optimiser, batches, phase.updates
        run_training_loop(step.network, *arguments, weights=phase.weights, on_iteration=on_iteration)

    build_projector_phase, copy_projector, build_main_phase = method.stages(step)
    run_phase(build_projector_phase(step), lambda _, terms: errors.append(terms["reconstruction"]))
    copy_projector(step)
    fitted = step.modules.student[0].weight.clone()
    run_phase(build_main_phase(step))
    assert sum(errors[-5:]) < sum(errors[:5])
    assert step.modules.teacher[0].weight.equal(fitted) and not step.modules.student[0].weight.equal(fitted)
