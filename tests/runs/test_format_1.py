"""Runs that commit cca75fe wrote open, predict, extend and resume."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import csslib
from csslib.errors import UserError

FIXTURES = (
    Path(__file__).parents[1] / "fixtures" / "format_1"
)  # never regenerate these: add a directory for a new format


@pytest.mark.parametrize("name", ["deeplab", "ridge", "extended"])
def test_run_opens_predicts_the_recorded_masks_and_extends(write_dataset, tmp_path, name):
    run = csslib.open_run(FIXTURES / name)
    assert run.scores["all"].iloc[0] > 0 and "shapes" in run._repr_html_()
    assert len(run.losses) == {"deeplab": 110, "ridge": 0, "extended": 108}[name]
    for step in range(len(run.steps)):
        expected = np.asarray(Image.open(FIXTURES / f"{name}_step_{step}.png"))
        assert len(np.unique(expected)) > 1
        assert (csslib.load(run, step, precision="float32").predict(FIXTURES / "photo.png") == expected).mean() > 0.999
    more = csslib.extend(
        run, write_dataset({8: (1, "more")}, 5), tmp_path / "more", **{} if name == "ridge" else {"epochs": 1}
    )
    assert more.steps[:-1] == run.steps


def test_unfinished_run_resumes_from_its_checkpoint(tmp_path):
    out = shutil.copytree(FIXTURES / "unfinished", tmp_path / "run")
    before = csslib.open_run(out)
    scale = {"preset": "demo", "size": 32, "crop": 32, "batch_size": 4, "iterations": 6, "realign": 5}
    run = csslib.train(data=FIXTURES / "pair", task="1-1", method="sgd_kdd_plus", **scale, out=out)
    assert len(before.steps) == 1 and run.steps[:1] == before.steps and run.steps[1]["classes"] == ["square"]
    kept = csslib.open_run(FIXTURES / "unfinished").losses
    assert run.losses[kept.columns][: len(kept)].equals(kept) and len(run.losses) > len(kept)


SHAPES = {"data": "shapes", "task": "7-1", "holdout": 0.02, "max_photos": 16, "size": 32, "crop": 32}
DEEPLAB = SHAPES | {"method": "sgd_kdd_plus", "iterations": 100, "later_iterations": 10, "realign": 10}


@pytest.mark.parametrize(
    ("name", "command"), [("deeplab", DEEPLAB), ("ridge", SHAPES | {"method": "ridge", "last_step": 0})]
)
def test_original_command_loads_the_run(tmp_path, snapshot, caplog, name, command):
    out = shutil.copytree(FIXTURES / name, tmp_path / name)
    assert csslib.train(**command, out=out).steps == csslib.open_run(FIXTURES / name).steps and "Loaded" in caplog.text
    with pytest.raises(UserError, match="holds another run"):
        csslib.train(**command | {"size": 64, "crop": None}, out=out)
    assert snapshot(out) == snapshot(FIXTURES / name)


def test_original_extend_command_loads_the_run(tmp_path, snapshot):
    out = shutil.copytree(FIXTURES / "extended", tmp_path / "run")
    run = csslib.extend(FIXTURES / "deeplab", FIXTURES / "cross", out, step=0, epochs=8, realign=50)
    assert run.finished and snapshot(out) == snapshot(FIXTURES / "extended")


def test_run_is_a_base(tmp_path):
    command = DEEPLAB | {"method": "mib", "later_iterations": 2, "later_warmup": 2, "realign": None}
    run = csslib.train(**command, base=FIXTURES / "deeplab", out=tmp_path)
    assert run.steps[0] == csslib.open_run(FIXTURES / "deeplab").steps[0] and csslib.open_run(tmp_path).finished
    assert csslib.train(**command, base=FIXTURES / "deeplab", out=tmp_path).steps == run.steps


def test_training_images_are_unknown_and_finished_is_inferred(caplog):
    assert csslib.evaluate(FIXTURES / "extended", FIXTURES / "cross")["may_include_training_photos"]
    assert "cannot be ruled out" in caplog.text
    finished = [csslib.open_run(FIXTURES / name).finished for name in ("deeplab", "extended", "ridge", "unfinished")]
    assert finished == [True, True, False, False]
    assert len(csslib.load(FIXTURES / "unfinished").classes) == 2 and "unfinished, so this is its step 0" in caplog.text
