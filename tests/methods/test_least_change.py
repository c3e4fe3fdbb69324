import pytest
import torch

from csslib.methods.least_change import (
    PENALTY,
    Constraints,
    append_one,
    as_detectors,
    compute_sums,
    factorize_gram,
    least_change,
    solve_correction,
)


@pytest.mark.parametrize(("count", "boost"), [(10, 10), (200, 1)])
def test_the_least_change_is_a_regression_with_target_0_on_the_old_features(count, boost):
    torch.manual_seed(0)
    old = append_one(torch.randn(400, 299))
    new = append_one(torch.randn(count, 299))
    targets = torch.rand(count, 2)
    old_gram = compute_sums(old, torch.ones(400, 1))[0]
    gram = compute_sums(new, torch.ones(count, 1))[0]
    features = torch.cat([old, boost**0.5 * new])
    penalty = PENALTY * features.square().sum() / 3
    all_targets = torch.cat([torch.zeros(400, 2), boost**0.5 * targets, torch.zeros(300, 2)])
    expected = torch.linalg.lstsq(torch.cat([features, penalty**0.5 * torch.eye(300)]), all_targets).solution
    torch.testing.assert_close(
        least_change(old_gram, gram, new.T @ targets, image_count=3), expected, atol=1e-4, rtol=0
    )


def test_fewer_images_scale_a_detector_more():
    features = append_one(torch.rand(20, 3))
    detectors = as_detectors(torch.ones(4, 2), features.T @ torch.ones(20, 2), torch.tensor([1.0, 1000.0]))
    assert (features @ detectors).mean(0).tolist() == pytest.approx([1.62, 0.82], abs=0.01)


@pytest.mark.parametrize("gap", [-3.0, 0.2, 2.0])
def test_one_constraint_has_the_analytic_solution(gap):
    """The target's lead rises by the violation times 2q / (2q + penalty), where q is the patch's whitened norm²."""
    torch.manual_seed(0)
    old = append_one(torch.randn(500, 20) * torch.linspace(0.1, 2, 20))
    patch = append_one(torch.randn(1, 20))
    weight = torch.zeros(21, 3)
    weight[-1, 1] = gap
    factor = factorize_gram(compute_sums(old, torch.ones(500, 1))[0])
    constraints = Constraints(patch, torch.tensor([1]), torch.tensor([[True, False, False]]), torch.ones(1))
    change = solve_correction(weight, constraints, factor, margin=0.5, penalties=[30], max_error=0)
    direction = torch.cholesky_solve(patch.T, factor, upper=True)
    step = max(0, 0.5 - gap) / (2 * (patch @ direction).item() + 30)
    torch.testing.assert_close(change, step * direction * torch.tensor([-1, 1, 0]), atol=1e-3, rtol=0)
