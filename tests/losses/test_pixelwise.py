from itertools import product

import pytest
import torch

from csslib.losses import pixelwise

OLD, PIXELS = 3, list(product(range(2), range(3), range(4)))
LABELS = (torch.arange(24) % 6 - 1).view(2, 3, 4)


def average_over_pixels(cost):
    """The mean of cost(probabilities, position), with every pixel in the denominator."""
    return lambda z: sum(cost(z[b, :, i, j].exp() / z[b, :, i, j].exp().sum(), (b, i, j)) for b, i, j in PIXELS) / 24


def test_cross_entropy(assert_equivalent):
    compute_reference = average_over_pixels(lambda p, at: -p[LABELS[at]].log() if LABELS[at] >= 0 else 0)
    assert_equivalent(lambda z: pixelwise.cross_entropy(z, LABELS).mean(), compute_reference, torch.randn(2, 5, 3, 4))


def test_unbiased_cross_entropy(assert_equivalent):
    def cost(p, at):
        return 0 if LABELS[at] < 0 else -(p[:OLD].sum() if LABELS[at] == 0 else p[LABELS[at]]).log()

    assert_equivalent(
        lambda z: pixelwise.unbiased_cross_entropy(z, LABELS, OLD), average_over_pixels(cost), torch.randn(2, 5, 3, 4)
    )


def test_distillation(assert_equivalent):
    teacher = torch.randn(2, OLD, 3, 4).double()
    q = teacher.softmax(1).permute(0, 2, 3, 1)
    compute_reference = average_over_pixels(lambda p, at: -(q[at] * (p[:OLD] / p[:OLD].sum()).log()).sum() / OLD)
    assert_equivalent(lambda z: pixelwise.distillation(z, teacher), compute_reference, torch.randn(2, 5, 3, 4))


@pytest.mark.parametrize("where", [None, LABELS <= 0])
def test_unbiased_distillation(assert_equivalent, where):
    teacher = torch.randn(2, OLD, 3, 4).double()
    q = teacher.softmax(1).permute(0, 2, 3, 1)

    def cost(p, at):
        counts = where is None or where[at]
        return -(q[at][0] * (p[0] + p[OLD:].sum()).log() + (q[at][1:] * p[1:OLD].log()).sum()) / OLD * counts

    assert_equivalent(
        lambda z: pixelwise.unbiased_distillation(z, teacher, where), average_over_pixels(cost), torch.randn(2, 5, 3, 4)
    )


def test_huge_logits_stay_finite():
    student, teacher = (1e4 * torch.randn(2, 5, 3, 4)).requires_grad_(), 1e4 * torch.randn(2, OLD, 3, 4)
    loss = pixelwise.unbiased_cross_entropy(student, LABELS, OLD) + pixelwise.unbiased_distillation(student, teacher)
    assert loss.isfinite() and torch.autograd.grad(loss, student)[0].isfinite().all()


def test_a_confident_background_pixel_is_trained_as_the_background():
    logits, labels = torch.randn(1, 3, 1, 2), torch.zeros(1, 1, 2, dtype=torch.int64)
    p = logits.softmax(1)[0, :, 0]
    loss = pixelwise.unbiased_cross_entropy(logits, labels, 2, is_background=torch.tensor([[[True, False]]]))
    torch.testing.assert_close(loss, -(p[0, 0].log() + p[:2, 1].sum().log()) / 2)
