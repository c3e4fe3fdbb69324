import pytest
import torch


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def assert_equivalent():
    """Asserts that two functions give one value and one gradient."""

    def check(fast, compute_reference, *inputs):
        results = []
        for function in (fast, compute_reference):
            leaves = [values.double().requires_grad_() for values in inputs]
            value = function(*leaves)
            results.append((value, torch.autograd.grad(value, leaves)))
        assert results[1][0] != 0
        torch.testing.assert_close(*results, rtol=1e-6, atol=1e-8)

    return check
