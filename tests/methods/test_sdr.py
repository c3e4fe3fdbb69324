"""SDR's terms against loops that follow their definitions."""

from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import csslib
from csslib.methods import sdr
from csslib.runs.files import read_tensors


@given(st.integers(0, 999))
def test_terms_equal_their_definitions(seed):
    torch.manual_seed(seed)
    features, prototypes, labels = torch.rand(40, 6), torch.rand(5, 6), torch.randint(-1, 4, (40,))
    regions = (labels == torch.arange(5)[:, None]).float()
    groups = {label: features[labels == label] for label in range(5) if (labels == label).any()}
    scaled = torch.cat([group / group.max() for group in groups.values()])
    expected = [
        [F.mse_loss(group.mean(0), prototypes[label]) for label, group in groups.items()],
        [(group - prototypes[label]).square().mean() for label, group in groups.items()],
        [1 / (first.mean(0) - second.mean(0)).norm() for first, second in combinations(groups.values(), 2)],
        [row.exp().sum() / row.sum() for row in scaled],
    ]
    with_prototypes = [term(features, regions, prototypes) for term in (sdr.matching_loss, sdr.attraction_loss)]
    terms = [*with_prototypes, sdr.repulsion_loss(features, regions), sdr.sparsity_loss(features, regions)]
    torch.testing.assert_close(terms, [torch.stack(values).mean() for values in expected])


def test_terms_are_zero_where_no_pixel_qualifies():
    features, regions, prototypes = torch.rand(9, 4, requires_grad=True), torch.zeros(3, 9), torch.rand(3, 4)
    terms = [sdr.matching_loss(features, regions, prototypes), sdr.attraction_loss(features, regions, prototypes)]
    terms += [sdr.repulsion_loss(features, regions), sdr.sparsity_loss(features, regions)]
    assert terms == [0] * 4 and not torch.autograd.grad(sum(terms), features)[0].any()


@pytest.mark.parametrize(("setting", "has_background"), [("overlapped", False), ("disjoint", True)])
def test_prototypes_are_accumulated_from_step_0_on(tiny, setting, has_background):
    run = csslib.train(**tiny, method="sdr", setting=setting, last_step=1)
    first, second = (read_tensors(run.path / f"step_{i}/memory.safetensors")[0]["prototype_sums"] for i in (0, 1))
    assert (first[:, -1] > 0).tolist() == [has_background, True, True]
    assert torch.equal(second[:3], first) and second[3, -1] > 0
