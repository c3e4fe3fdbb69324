"""Class names follow a run's edits, and unmatched ones are reported."""

import pytest

import csslib
from csslib.errors import UserError


@pytest.fixture(scope="module")
def data(write_dataset):
    return write_dataset({1: (1, "disc"), 2: (2, "square"), 3: (3, "triangle")}, 30)


@pytest.fixture(scope="module")
def run(data, tiny_for, tmp_path_factory):
    return csslib.train(**tiny_for("ridge", data=data, task=None), out=tmp_path_factory.mktemp("names") / "run")


def compute_iou(run, data, **options):
    return csslib.evaluate(run, data, precision="float32", **options)["iou"]


@pytest.mark.parametrize("name", ["disc", "both"])
def test_the_parts_of_a_merged_class_are_scored_as_it(run, write_dataset, tmp_path, name):
    edited = csslib.edit(run, merge={name: ["disc", "square"]}, out=tmp_path / "edited")
    old_names = write_dataset({1: (1, "disc"), 2: (2, "square"), 3: (3, "triangle")}, 6, seed="b")
    new_names = write_dataset({1: (1, name), 2: (1, None), 3: (3, "triangle")}, 6, seed="b")
    assert compute_iou(edited, old_names) == compute_iou(edited, new_names)
    assert compute_iou(edited, old_names, step=0) == compute_iou(run, old_names)


@pytest.mark.parametrize(
    "renames",
    [
        [{"disc": "ring"}, {"ring": "hoop", "background": "ground"}],
        [{"disc": "square", "square": "disc"}],
        [{"disc": "square", "square": "box"}],
    ],
    ids=["chain", "swap", "shift"],
)
def test_renamed_classes_keep_their_scores_on_the_run_s_own_data(run, data, tmp_path, renames):
    edited = run
    for index, rename in enumerate(renames):
        edited = csslib.edit(edited, rename=rename, out=tmp_path / str(index))
    assert list(compute_iou(edited, data).values()) == list(run.steps[0]["iou"].values())


def test_current_names_win_on_other_data_and_a_removed_class_matches_nothing(run, data, write_dataset, tmp_path):
    edited = csslib.edit(run, rename={"disc": "square"}, remove="square", out=tmp_path / "edited")
    assert csslib.evaluate(edited, data)["unmatched"] == {"data": ["square (removed)"], "model": []}
    other = write_dataset({1: (1, "square"), 3: (3, "triangle")}, 4, seed="b")
    assert csslib.evaluate(edited, other)["unmatched"] == {"data": [], "model": []}


def test_old_data_follows_the_edit(run, data, write_dataset, tmp_path):
    edited = csslib.edit(run, rename={"disc": "ring"}, out=tmp_path / "edited")
    extended = csslib.extend(edited, write_dataset({8: (1, "cross")}, 3, seed="b"), tmp_path / "more", old_data=data)
    assert extended.steps[-1]["iou"]["ring"] is not None


def test_extend_knows_a_renamed_class_and_its_images(run, data, write_dataset, tmp_path):
    edited = csslib.edit(run, rename={"disc": "ring"}, out=tmp_path / "edited")
    assert csslib.extend(edited, data, tmp_path / "same").steps == edited.steps
    extended = csslib.extend(edited, write_dataset({1: (1, "disc")}, 3, seed="b"), tmp_path / "more")
    assert csslib.load(extended).classes == csslib.load(edited).classes and len(extended.steps) == 3


def test_unmatched_names_of_both_sides_are_stated(run, write_dataset, caplog):
    result = csslib.evaluate(run, write_dataset({1: (1, "disc"), 2: (2, "box"), 3: (3, "triangle")}, 4, seed="b"))
    assert result["unmatched"] == {"data": ["box"], "model": ["square"]}
    assert "box" in caplog.text and "square" in caplog.text


@pytest.mark.parametrize("name", ["triangles", "Tri-angle", "triangel"])
def test_a_near_match_is_an_error(run, write_dataset, name):
    with pytest.raises(UserError, match=f"{name}.*triangle"):
        csslib.evaluate(run, write_dataset({1: (1, "disc"), 3: (3, name)}, 2, seed="b"))
