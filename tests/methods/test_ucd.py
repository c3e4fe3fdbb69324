"""UCD's contrast against loops that follow its definition."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from csslib.methods.ucd import contrastive_loss


def compute_reference(student, teacher, probabilities, labels):
    """Each anchor's loss."""
    own = [(row, i, "student") for i, row in enumerate(student) if labels[i] > 0]
    members = own + [(row, i, "teacher") for i, row in enumerate(teacher) if 0 < labels[i] < 3]
    for anchor, i, _ in own:
        e = [(j, side, (F.cosine_similarity(anchor, row.detach(), 0) / 0.07).exp()) for row, j, side in members]
        n = sum(value for j, _, value in e if labels[j] != labels[i])
        positives = [(j, value) for j, side, value in e if labels[j] == labels[i] and (j, side) != (i, "student")]
        losses = [
            -(1 if labels[i] >= 3 else probabilities[i] @ probabilities[j]) * (v / (v + n)).log() for j, v in positives
        ]
        if losses:
            yield torch.stack(losses).mean()


@given(st.integers(0, 999))
def test_contrast_and_its_gradient_equal_the_definition(seed):
    torch.manual_seed(seed)
    student, teacher = torch.randn(12, 5).double().requires_grad_(), torch.randn(12, 5).double()
    labels = torch.cat([torch.tensor([1, 3]), torch.randint(-1, 5, (10,))])
    inputs = student, teacher, torch.randn(12, 3).double().softmax(1), labels
    each = torch.stack(list(compute_reference(*inputs)))
    results = [(value, torch.autograd.grad(value, student)) for value in (contrastive_loss(*inputs, 12), each.mean())]
    torch.testing.assert_close(*results)
    one = contrastive_loss(*inputs, 1)
    assert one == 0 or torch.isclose(one, each).any()


@pytest.mark.parametrize("labels", [[0, 0, -1], [0, 3, 4], [1, 1, 1]], ids=["no class", "no positive", "no negative"])
def test_contrast_is_zero_where_no_pair_qualifies(labels):
    student = torch.randn(3, 5, requires_grad=True)
    value = contrastive_loss(student, torch.randn(3, 5), torch.full((3, 3), 1 / 3), torch.tensor(labels), 512)
    assert value == 0 and not torch.autograd.grad(value, student)[0].any()


def test_no_tensor_grows_with_the_square_of_the_pixels():
    sizes = []

    class Measure(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    inputs = torch.randn(3000, 4), torch.randn(3000, 4), torch.rand(3000, 3), torch.randint(1, 3, (3000,))
    with Measure():
        contrastive_loss(*inputs, 8)
    assert max(sizes) == 8 * 6000
