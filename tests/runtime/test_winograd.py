import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from csslib.runtime.winograd import TILE_SIZES, WinogradConv, choose_tile_size, convolve, set_winograd


def outputs_and_gradients(function, *inputs):
    outputs = function(*inputs)
    return [outputs, *torch.autograd.grad(outputs.sin().sum(), inputs)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.tuples(*[st.integers(1, 3)] * 3),
    st.tuples(*[st.integers(1, 15)] * 2),
    st.integers(1, 9),
    st.sampled_from(TILE_SIZES),
)
def test_outputs_and_gradients_equal_direct_convolution(counts, size, dilation, tile):
    torch.manual_seed(0)
    batch, channels, outputs = counts
    inputs = [
        torch.randn(shape).double().requires_grad_() for shape in ((batch, channels, *size), (outputs, channels, 3, 3))
    ]
    winograd = outputs_and_gradients(lambda x, w: convolve(x, w, dilation, tile), *inputs)
    direct = outputs_and_gradients(lambda x, w: F.conv2d(x, w, padding=dilation, dilation=dilation), *inputs)
    torch.testing.assert_close(winograd, direct)


@pytest.mark.parametrize(("channels", "side", "dilation"), [(64, 48, 1), (128, 24, 1), (256, 12, 2)])
def test_float32_keeps_five_digits(channels, side, dilation):
    torch.manual_seed(0)
    direct, features = nn.Conv2d(channels, channels, 3, 1, dilation, dilation), torch.randn(4, channels, side, side)
    winograd = copy.deepcopy(direct)
    set_winograd(winograd, True)
    assert choose_tile_size(features.shape, channels, dilation, True)
    results = [
        outputs_and_gradients(lambda x, *_, c=c: c(x), features.requires_grad_(), *c.parameters())
        for c in (winograd, direct)
    ]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 2e-5 * expected.norm()


def test_only_plain_wide_convolutions_are_switched_and_can_be_switched_back():
    others = [{"stride": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}, {"dilation": (1, 2)}]
    network = nn.Sequential(*(nn.Conv2d(64, 64, 3, **{"padding": 1} | other) for other in [{}, *others]))
    names = list(network.state_dict())
    set_winograd(network, True)
    assert [type(conv) for conv in network] == [WinogradConv] + [nn.Conv2d] * len(others)
    assert list(network.state_dict()) == names
    set_winograd(network, False)
    assert {type(conv) for conv in network} == {nn.Conv2d}


def test_large_maps_use_direct_convolution():
    assert choose_tile_size((12, 64, 128, 128), 64, 1, True) is None
