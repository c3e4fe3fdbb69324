"""AWT's shortcut against integrated gradients, and its start against warm-up's."""

import pytest
import torch
import torch.nn.functional as F

from csslib.methods import awt


def test_attributions_are_the_integrated_gradients():
    torch.manual_seed(0)
    features, baseline, weight, masks = (
        torch.rand(3, 8, 4, 4),
        torch.rand(1, 8, 4, 4),
        torch.randn(8),
        torch.rand(3, 2, 4, 4) < 0.4,
    )
    gradients = []
    for fraction in torch.linspace(0, 1, 10):
        between = baseline.lerp(features, fraction).requires_grad_()
        gradients += torch.autograd.grad(F.conv2d(between, weight.view(1, 8, 1, 1)).sum(), between)
    integrated = (features - baseline) * torch.stack(gradients).mean(0)
    expected = torch.stack([(integrated * masks[:, [new]]).sum(0) for new in range(2)])
    torch.testing.assert_close(awt.compute_attributions(features, baseline, weight, masks), expected)


def test_the_channels_with_the_highest_peaks_are_chosen_and_none_without_a_pixel():
    maps = torch.zeros(2, 4, 1, 2)
    maps[0, :, 0] = torch.tensor([[3.0, 3], [-9, 4], [0, -5], [1, 2]])
    assert awt.select_channels(maps, 0.25).tolist() == [[0, 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("later_warmup", [0, 4])
def test_a_quarter_of_the_background_s_weights_is_added_to_the_default_start(trained, build_test_step, later_warmup):
    transferred, baseline = (
        build_test_step(trained.path, name, later_warmup=later_warmup)[1].network.classifier for name in ("awt", "ilt")
    )
    offsets, background = (transferred.weight - baseline.weight)[3].flatten(), baseline.weight[0].flatten()
    assert offsets.count_nonzero() == len(offsets) / 4 and transferred.bias.equal(baseline.bias)
    torch.testing.assert_close(offsets, background * (offsets != 0))


def test_warm_up_decays_towards_the_transferred_weights(trained, build_test_step):
    method, step = build_test_step(trained.path, "awt")
    phase = method.stages(step)[0](step)
    assert step.head_start.any() and phase.loss(next(phase.batches(range(1))))["decay"] == 0


def test_each_class_may_get_its_own_channels(trained, build_test_step):
    starts = (
        build_test_step(trained.path, "awt", task="2-2", transfer_for=what)[1].head_start for what in ("step", "class")
    )
    assert [len(start) for start in starts] == [1, 2]
