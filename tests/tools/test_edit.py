from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import csslib
from csslib.cli import main
from csslib.data.shapes import SyntheticSample
from csslib.errors import UserError
from csslib.losses.replay import gaussians, moment
from csslib.methods import METHODS
from csslib.methods.plugins import STATISTICS
from csslib.model.network import ClassMap
from csslib.tools.edit.classes import ClassEdit
from csslib.tools.edit.editing import merge_memory

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
IMAGES = [SyntheticSample(f"edit{i}").photo() for i in range(12)]


def predict_masks(run):
    return np.stack(csslib.load(run, precision="float32").predict(IMAGES))


def test_renaming_changes_only_names_and_the_parent_is_unchanged(trained, tmp_path, snapshot):
    before, state = snapshot(trained.path), torch.get_rng_state()
    run = csslib.edit(trained.path, rename={"DISC ": "square", "square": "<b>ring"}, out=tmp_path / "run")
    assert csslib.load(run).classes == csslib.load(trained).classes | {1: "square", 2: "<b>ring"}
    assert np.array_equal(predict_masks(run), predict_masks(trained))
    assert run.steps[-1]["iou"]["square"] == trained.steps[-1]["iou"]["disc"] and run.steps[:-1] == trained.steps
    assert csslib.open_run(run.path).finished and "&lt;b&gt;ring" in run._repr_html_() and "(edited)" in repr(run)
    assert snapshot(trained.path) == before and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["deeplab", "ridge"])
def test_a_merged_class_predicts_what_its_parts_did_and_a_removed_one_is_background(name, write_dataset, tmp_path):
    before, names = predict_masks(FIXTURES / name), csslib.load(FIXTURES / name).classes
    first, second = np.argsort(-np.bincount(before.ravel())[1:])[:2] + 1
    removed = csslib.edit(FIXTURES / name, remove=names[first], out=tmp_path / "removed")
    assert (
        np.bincount(predict_masks(removed)[before == first]).argmax() == 0 and first not in csslib.load(removed).classes
    )
    run = csslib.edit(FIXTURES / name, merge={"both": [names[second], names[first]]}, out=tmp_path / "merged")
    after, merged = predict_masks(run), min(first, second)
    assert csslib.load(run).classes[merged] == "both" and len(csslib.load(run).classes) == len(names) - 1
    assert all((after[before == part] == merged).mean() > 0.9 for part in (first, second))
    assert (after == before)[~np.isin(before, [first, second])].mean() > 0.8
    assert run.steps[-1]["all"] is None and "no scores yet" in repr(run)
    directory = write_dataset({int(first): (1, "both"), int(second): (1, None)}, 5)
    assert csslib.evaluate(run, directory)["iou"]["both"] > 0


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if not method.trains_jointly])
def test_every_method_s_memory_is_merged_and_can_be_extended(method, tiny_for, write_dataset, tmp_path, caplog):
    method_settings = {"outside": write_dataset({1: (1, "disc")}, 3, seed="b") / "images"} if method == "recall" else {}
    parent = csslib.train(**tiny_for(method, task="3-1", **method_settings), out=tmp_path / "parent")
    run = csslib.edit(parent, merge={"both": ["disc", "stripes"]}, remove=["square"], out=tmp_path / "edited")
    assert "memory leaves out" not in caplog.text, "implement merge_state for the entry"
    short = {"epochs": 1, "later_warmup": 2} if "later_warmup" in METHODS[method].get_used_settings() else {}
    more = csslib.extend(
        run, write_dataset({2: (2, "square")}, 5), tmp_path / "more", method=method, **short | method_settings
    )
    assert csslib.load(more).classes == {0: "background", 1: "both", 2: "square", 3: "triangle"}


def test_memory_is_as_if_the_classes_had_been_labeled_as_one(caplog):
    features = torch.randn(4, 30, 3, generator=torch.Generator().manual_seed(0)) + torch.arange(4)[:, None, None]
    groups = [[0, 2], [1, 3]]

    def build_memory(parts):
        statistics = dict(zip(STATISTICS, gaussians(torch.stack([moment(part) for part in parts])), strict=True))
        sums = torch.stack([part.sum(0) for part in parts])
        return statistics | {"prototype_sums": sums}

    others = {"exemplar_labels": torch.tensor([-1, 0, 1, 2, 3]).short(), "unknown_entry": torch.ones(4)}
    others["exemplar_photos"] = torch.zeros(1)
    memory = merge_memory(build_memory(features) | others, groups)
    assert memory.pop("exemplar_photos") is others["exemplar_photos"]
    assert memory.pop("exemplar_labels").tolist() == [-1, 0, 1, 0, 1] and "unknown_entry" in caplog.text
    torch.testing.assert_close(
        memory, build_memory([features[group].flatten(0, 1) for group in groups]), atol=1e-3, rtol=0
    )


@given(st.lists(st.sampled_from(["keep", "rename", "remove", "x", "y"]), min_size=1, max_size=8), st.integers(1, 8))
def test_every_output_goes_to_one_group(actions, first):
    names = {f"class {index}": action for index, action in enumerate(actions)} | {"kept": "keep"}
    before = ClassMap(tuple(range(0, 2 * len(names) + 1, 2)), ("background", *names), first)
    names_by_action = {
        action: [name for name in names if names[name] == action] for action in ("rename", "remove", "x", "y")
    }
    merge = {action: names_by_action[action] for action in "xy" if len(names_by_action[action]) > 1}
    after, groups = ClassEdit(
        {name: name + "!" for name in names_by_action["rename"]}, names_by_action["remove"], merge
    ).apply(before)
    assert sorted(sum(groups, [])) == list(range(len(before.ids))) and set(after.ids) <= set(before.ids)
    parts = {name: [before.names[i] for i in group] for name, group in zip(after.names, groups, strict=True)}
    assert parts["background"][1:] == names_by_action["remove"] and parts.items() >= merge.items()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Nothing to edit"),
        ({"remove": ["disk"]}, "Did you mean 'disc'"),
        ({"remove": [1]}, "line of text"),
        ({"remove": "background"}, "cannot be removed"),
        ({"remove": ["disc", "square", "triangle", "stripes"]}, "no class"),
        ({"rename": {"disc": "Square"}}, "Two classes would be called"),
        ({"rename": {"disc": " "}}, "line of text"),
        ({"rename": "disc=ring"}, "are mappings"),
        ({"rename": {"disc": "ring"}, "remove": ["disc"]}, "named twice"),
        ({"merge": {"square": ["disc"]}}, "list it too"),
        ({"merge": {"square": ["disc", "triangle"]}}, "Two classes would be called"),
        ({"remove": ["stripes"], "step": 0}, "Unknown class name"),
    ],
)
def test_an_invalid_edit_is_named_and_nothing_is_written(trained, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        csslib.edit(trained, out=tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_the_command_is_idempotent_and_never_replaces_another_run(trained, tmp_path, capsys, snapshot):
    command = ["edit", str(trained.path), "--out", str(tmp_path), "--rename", "disc=ring"]
    for _ in range(2):
        assert main([*command, "--merge", "angular=square+triangle", "--remove", "stripes"]) == 0
    assert "Merged square, triangle into angular." in capsys.readouterr().out
    before = snapshot(tmp_path)
    assert csslib.load(tmp_path).classes == {0: "background", 1: "ring", 2: "angular"}
    assert main(command) == main([*command, "--overwrite", "--rename", "square"]) == 2 and snapshot(tmp_path) == before
    assert main([*command, "--out", str(trained.path), "--overwrite"]) == 2
    assert main([*command, "--overwrite"]) == 0 and len(csslib.load(tmp_path).classes) == 5


@pytest.mark.slow
def test_an_edited_run_is_exported(tmp_path):
    names = list(csslib.load(FIXTURES / "deeplab").classes.values())
    run = csslib.edit(FIXTURES / "deeplab", merge={"both": names[1:3]}, out=tmp_path / "run")
    session = onnxruntime.InferenceSession(csslib.export(run, tmp_path / "model.onnx"))
    (mask,) = session.run(["mask"], {"photo": np.asarray(IMAGES[0])[None]})
    assert (mask[0] == predict_masks(run)[0]).mean() > 0.98 and "both" in session.get_modelmeta().custom_metadata_map[
        "classes"
    ]
