"""Runs that commit 6098eff wrote open, predict, extend and resume."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import csslib

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_2"
IMAGE = FIXTURES.parent / "format_1" / "photo.png"
COMMANDS = json.loads((FIXTURES / "commands.json").read_text("utf-8"))
EXPECTED = json.loads((FIXTURES / "expected" / "runs.json").read_text("utf-8"))


def get_command(name):
    return COMMANDS[name] | {"data": FIXTURES / COMMANDS[name]["data"]}


@pytest.fixture
def copy_run(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize("name", EXPECTED)
def test_run_opens_and_predicts_the_recorded_masks(name):
    run = csslib.open_run(FIXTURES / name)
    assert (run.finished, len(run.losses)) == (EXPECTED[name]["finished"], EXPECTED[name]["loss_rows"])
    assert run.scores["all"].iloc[0] > 20 and "disc" in repr(run) and "disc" in run._repr_html_()
    for step in range(len(run.steps)):
        expected = np.asarray(Image.open(FIXTURES / "expected" / f"{name}_step_{step}.png"))
        assert len(np.unique(expected)) > 1
        assert (csslib.load(run, step, precision="float32").predict(IMAGE) == expected).mean() > 0.999


@pytest.mark.parametrize("name", ["gradient", "ridge", "star", "extended", "edited"])
def test_run_extends(write_dataset, tmp_path, name):
    parent = csslib.open_run(FIXTURES / name)
    settings = {"epochs": 1} if name == "star" else {}
    child = csslib.extend(parent, write_dataset({8: (1, "more")}, 3), tmp_path / "child", **settings)
    assert child.steps[:-1] == parent.steps and child.steps[-1]["classes"] == ["more"]
    last_step = len(parent.steps) - 1
    masks = [csslib.load(run, last_step).predict(IMAGE) for run in (parent, csslib.open_run(child.path))]
    assert np.array_equal(*masks)


@pytest.mark.parametrize("name", ["gradient", "ridge", "star"])
def test_original_command_loads_the_run_with_its_recorded_split(copy_run, snapshot, name):
    command = get_command(name) | {"out": copy_run(name)}
    assert sorted(sample.name for sample in csslib.plan(**command).dataset.val) == EXPECTED[name]["val_names"]
    assert csslib.train(**command).steps == csslib.open_run(FIXTURES / name).steps
    assert snapshot(command["out"]) == snapshot(FIXTURES / name)


def test_original_extend_and_edit_commands_load_the_run(copy_run, snapshot):
    extended = csslib.extend(FIXTURES / "gradient", out=copy_run("extended"), **get_command("extended"))
    edited = csslib.edit(FIXTURES / "gradient", out=copy_run("edited"), **COMMANDS["edited"])
    for run in (extended, edited):
        assert run.finished and snapshot(run.path) == snapshot(FIXTURES / run.path.name)


def test_evaluate_reproduces_the_recorded_scores():
    run = csslib.open_run(FIXTURES / "gradient")
    scores = csslib.evaluate(run, FIXTURES / "three", precision="float32")
    assert scores["iou"] == pytest.approx(run.steps[-1]["iou"], abs=0.1)


def test_unfinished_run_resumes_from_its_checkpoint(copy_run):
    before = csslib.open_run(FIXTURES / "unfinished")
    run = csslib.train(**get_command("unfinished"), precision="float32", out=copy_run("unfinished"))
    uninterrupted = csslib.open_run(FIXTURES / "gradient")
    assert csslib.open_run(run.path).finished and run.steps[:1] == before.steps
    assert run.losses[before.losses.columns][: len(before.losses)].equals(before.losses)
    assert run.steps[1]["val_images"] == uninterrupted.steps[1]["val_images"]
    actual, expected = (each.losses.query("phase == 'main'").segmentation for each in (run, uninterrupted))
    assert list(actual) == pytest.approx(list(expected), rel=0.02)


def test_run_is_a_base(tmp_path):
    command = get_command("gradient") | {"method": "mib", "realign": None, "later_iterations": 2}
    run = csslib.train(**command, base=FIXTURES / "gradient", out=tmp_path)
    assert run.steps[0] == csslib.open_run(FIXTURES / "gradient").steps[0] and csslib.open_run(tmp_path).finished


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="the run recorded a digest of Python 3.14 bytecode")
def test_custom_method_run_loads_and_resumes_unless_the_method_is_edited(copy_run, snapshot):
    method = runpy.run_path(str(FIXTURES / "custom_method.py"))["LwF"]
    command = get_command("custom") | {"method": method, "out": copy_run("custom")}
    assert len(csslib.train(**command).steps) == 1 and snapshot(command["out"]) == snapshot(FIXTURES / "custom")
    run = csslib.train(**command | {"last_step": None})
    assert run.finished and run.losses.query("step == 1 and phase == 'main'")[["kd", "penalty"]].gt(0).all(axis=None)
    method.needs_teacher = False
    with pytest.raises(csslib.UserError, match="the method's code"):
        csslib.train(**command)
