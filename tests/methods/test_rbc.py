"""RBC's copies and terms against loops that follow their definitions."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from csslib.losses.pseudo_labels import pseudo_labels
from csslib.methods import Batch, rbc
from csslib.model.encoder_decoder import Output


def test_copies_are_black_and_ignored_where_a_label_is_new_or_ignored():
    images, labels = torch.randint(1, 256, (1, 3, 4, 4), dtype=torch.uint8), torch.tensor([[[0, 3], [-1, 0]]])
    doubled, kept = (
        rbc.append_erased_copies(Batch(images, labels, torch.tensor([7]))),
        torch.block_diag(*torch.ones(2, 2, 2)),
    )
    assert doubled.photos[0].equal(images[0]) and doubled.photos[1].equal(images[0] * kept.byte())
    assert doubled.labels.tolist() == [[[0, 3], [-1, 0]], [[0, -1], [-1, 0]]]


@pytest.mark.parametrize("weigh_old", [False, True])
def test_terms_equal_their_definitions(trained, build_test_step, weigh_old):
    torch.manual_seed(0)
    method, _ = build_test_step(trained.path, "rbc", weigh_old=weigh_old)
    method.thresholds, maps = torch.full((3,), 0.8), torch.rand(4, 2, 4, 4)
    student, teacher = (
        Output([maps] * 4, maps, z, z, torch.relu) for z in (torch.randn(4, 4, 4, 4), 2 * torch.randn(4, 3, 4, 4))
    )
    labels = torch.tensor([0, 0, 0, 3, -1])[torch.randint(5, (2, 4, 4))]
    pseudo, segmentation, errors = pseudo_labels(teacher.logits, method.thresholds), 0, []
    for image, is_copy, y, x in product(range(2), (0, 1), range(4), range(4)):
        own, predicted, batch_index = labels[image], pseudo[image], image + 2 * is_copy
        label = predicted[y, x] if own[y, x] == 0 else -1 if is_copy else own[y, x]
        weight, z = (predicted[own == 0] >= 0).float().mean(), student.logits[batch_index, :, y, x]
        if 0 < label < 3:
            errors.append((z[:3] - teacher.logits[batch_index, :, y, x]).square().sum())
            if weigh_old and not is_copy:
                weight *= 0.5 + torch.sigmoid((predicted[own == 0] > 0).sum() / max(1, (own == 3).sum()))
        segmentation += weight * F.cross_entropy(z, label) / 64 if label >= 0 else 0
    terms = method.loss(student, teacher, torch.cat([labels, -(labels != 0).long()]))
    torch.testing.assert_close(
        (terms["segmentation"], terms["consistency"]), (segmentation, torch.stack(errors).mean())
    )


def test_consistency_is_zero_with_no_old_pixel():
    assert (
        rbc.consistency_loss(torch.randn(2, 4, 3, 3), torch.randn(2, 3, 3, 3), torch.zeros(2, 3, 3, dtype=torch.bool))
        == 0
    )


def test_a_later_step_draws_half_batches(trained, build_test_step):
    method, step = build_test_step(trained.path, "rbc")
    phase = method.main_phase(step)
    assert len(next(phase.batches(range(1))).photos) == 2 and phase.epoch == len(step.data) // 2
