"""RECALL's labels, and the images that it may use."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import csslib
from csslib import notebook
from csslib.errors import UserError
from csslib.methods import recall


def logits(labels, outputs):
    return F.one_hot(torch.tensor([[labels]]), outputs).permute(0, 3, 1, 2).float()


def test_inpainting_keeps_the_labeled_pixels():
    assert recall.inpaint_labels(torch.tensor([[[0, -1, 3, 0]]]), logits([1, 2, 1, 0], 3)).tolist() == [[[1, 2, 3, 0]]]


def test_a_helper_decides_only_for_its_own_classes():
    helpers = [logits([1, 1, 2, 0, 0], 3), logits([0, 3, 1, 3, 2], 4), logits([3, 0, 0, 4, 3], 5)]
    assert recall.combine_helper_labels(helpers).tolist() == [[[1, 3, 2, 4, 0]]]


def test_helpers_are_the_earlier_steps_models_and_their_images_fill_half_a_batch(tiny_for, build_test_step):
    run = csslib.train(**tiny_for("recall", realign=4), last_step=1)
    method, step = build_test_step(run.path, "recall", 2)
    images = step.rehearsed[0]
    expected = [notebook.network(run, index)(images).coarse for index in (0, 1)]
    torch.testing.assert_close(
        list(recall.run_helpers(step, step.teacher(images).stages[-1])), expected, atol=1e-4, rtol=1e-3
    )

    phase = method.main_phase(step)
    batch = next(phase.batches(range(1)))
    student, teacher = (network(batch.photos, (16, 16)).logits for network in (step.network, step.teacher))
    own = torch.where(batch.labels[:2] > 0, batch.labels[:2], teacher[:2].argmax(1))
    halves = {
        "segmentation": F.cross_entropy(student[:2], own),
        "recalled": F.cross_entropy(student[2:], batch.labels[2:]),
    }
    assert (batch.ids < 0).tolist() == [False, False, True, True]
    torch.testing.assert_close({name: 2 * term for name, term in phase.loss(batch).items()}, halves)


def test_the_data_set_s_own_images_are_never_recalled(tiny, get_required_settings, trained, build_test_step, tmp_path):
    shutil.copytree(Path(tiny["data"]) / "images", tmp_path / "outside")
    with pytest.raises(UserError, match="belongs to the data set"):
        build_test_step(trained.path, "recall", outside=tmp_path / "outside")
    shutil.copytree(get_required_settings("recall")["outside"], tmp_path / "outside", dirs_exist_ok=True)
    assert len(build_test_step(trained.path, "recall", outside=tmp_path / "outside")[1].rehearsed[0]) == 4


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize(("outside", "message"), [(None, "`outside`"), ("empty", "holds no"), ("own", "the data set")])
def test_unusable_external_images_are_rejected_before_step_0(tiny, tmp_path, monkeypatch, outside, message, has_out):
    monkeypatch.setenv("CSSLIB_RUNS", str(tmp_path / "runs"))
    (tmp_path / "empty").mkdir()
    directory = {"empty": tmp_path / "empty", "own": Path(tiny["data"]) / "images"}.get(outside)
    with pytest.raises(UserError, match=message):
        csslib.train(**tiny, method="recall", outside=directory, out=tmp_path / "run" if has_out else None)
    assert not list(tmp_path.rglob("step_*"))
