from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from csslib.losses.pooling import POOLINGS, group_pool, max_pool
from csslib.losses.sgd import pooled_distance, sgd_loss
from csslib.methods.plop import merge_new_logits


def pool_windows(x, k, reduce=torch.mean):
    corners = product(*(range(0, side, k) for side in x.shape))
    return [torch.stack([reduce(x[c : c + k, i : i + k, j : j + k]) for c, i, j in corners])]


def pool_strips(x, _):
    parts = []
    for grid in (1, 2, 4):
        height, width = x.shape[1] // grid, x.shape[2] // grid
        for i, j in product(range(grid if height and width else 0), repeat=2):
            cell = x[:, i * height : (i + 1) * height, j * width : (j + 1) * width]
            parts += [cell.mean(1).flatten(), cell.mean(2).flatten()]
    return [torch.cat(parts)]


def pool_spatially(x, _):
    return [F.avg_pool2d(x, k, 1, k // 2) for k in (4, 8, 12, 16, 20, 24)]


def pool_channels(x, _):
    return [F.avg_pool1d(x.flatten(1).T, 3, 1, 1)]


LITERAL = {
    "group": [pool_windows],
    "max": [lambda x, k: pool_windows(x, k, torch.max)],
    "strip": [pool_strips],
    "spatial": [pool_spatially],
    "channel": [pool_channels],
    "spatial_channel": [pool_spatially, pool_channels],
}
SHAPES = [(2, 8, 16, 16), (2, 9, 9, 18), (2, 6, 11, 5), (2, 4, 3, 3)]


@pytest.mark.parametrize("distance", ["plain", "smooth"])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_equals_equations_3_to_7(assert_equivalent, pooling, distance):
    teacher = [torch.randn(shape).double() for shape in SHAPES]

    def compute_reference(*student):
        total = 0
        for (student_features, teacher_features, k), image, pool in product(
            zip(student, teacher, (8, 8, 4, 2), strict=True), (0, 1), LITERAL[pooling]
        ):
            pairs = list(zip(pool(student_features[image] ** 2, k), pool(teacher_features[image] ** 2, k), strict=True))
            for s, t in pairs:
                squares = ((s - t) ** 2).sum()
                total += (squares.sqrt() if distance == "plain" else squares / (t**2).sum()) / len(pairs)
        return total / 4 / 2

    assert_equivalent(
        lambda *student: sgd_loss(student, teacher, (8, 4, 2), distance, pooling),
        compute_reference,
        *map(torch.randn, SHAPES),
    )


@pytest.mark.parametrize("distance", ["plain", "smooth"])
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("fill", [torch.randn, torch.zeros])
def test_a_student_equal_to_its_teacher_has_no_loss_and_no_gradient(pooling, distance, fill):
    student = [fill(shape, requires_grad=True) for shape in SHAPES]
    loss = sgd_loss(student, [stage.detach() for stage in student], distance=distance, pooling=pooling)
    assert loss == 0
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(loss, student))


@given(st.tuples(*[st.integers(1, 7)] * 3), st.integers(1, 9), st.booleans())
def test_windows_of_any_size_on_any_map(shape, kernel, channels_last):
    x = torch.randn(1, *shape).to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    torch.testing.assert_close(group_pool(x, kernel)[0].flatten(), pool_windows(x[0], kernel)[0])
    torch.testing.assert_close(max_pool(x, kernel)[0].flatten(), pool_windows(x[0], kernel, torch.max)[0])


def test_new_logits_are_added_to_the_background():
    assert merge_new_logits(torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1, 1), 2).flatten().tolist() == [8, 2]


@pytest.mark.parametrize("distance", ["plain", "smooth"])
def test_a_wrapped_nonlinear_pooling_gives_the_same_distance(distance):
    student, teacher = torch.randn(2, 2, 4, 6, 6)
    expected = pooled_distance(student, teacher, max_pool, 2, distance)
    assert pooled_distance(student, teacher, partial(max_pool), 2, distance) == expected
