import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import csslib
from csslib.ablations import ABLATIONS
from csslib.config import validate
from csslib.errors import UserError
from csslib.methods.sgd_kdd import SgdKdd
from csslib.model.build import DINOV2_S
from csslib.presets import apply_presets


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("rc", "false", False),
        ("pretrained", "false", False),
        ("compile", "True", True),
        ("kernels", "(8,4,2)", (8, 4, 2)),
        ("kernels", "[2, 4, 8]", (2, 4, 8)),
        ("lr", "1e-3", 0.001),
        ("output_stride", "8", 8),
        ("order", "3,cat,1", [3, "cat", 1]),
        ("weights", "kd=30,sgd=0", {"kd": 30, "sgd": 0}),
        ("class_names", "sky, road sign", ["sky", "road sign"]),
        ("class_names", '{"0": "a,b"}', {0: "a,b"}),
        ("class_names", "names.txt", "names.txt"),
        ("class_names", "background,tree (tall)", ["background", "tree (tall)"]),
        ("class_names", "(sky) day,tree (tall, old)", ["(sky) day", "tree (tall, old)"]),
        ("class_names", '[sky],pipe 12",x=y,[road]', ["[sky]", 'pipe 12"', "x=y", "[road]"]),
        ("class_names", "('sky', 'tree (tall)')", ["sky", "tree (tall)"]),
        ("order", "cat,tree (tall)", ["cat", "tree (tall)"]),
        ("ignore", "11", 11),
        ("tile", "false", False),
        ("tile", "448", 448),
        ("photo_std", "0.5,0.5,0.5", [0.5, 0.5, 0.5]),
    ],
)
def test_text_from_shells_and_papermill_is_parsed(name, text, value):
    assert getattr(validate({name: text}, SgdKdd.get_settings_model()), name) == value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metod": "mib"}, "Did you mean 'method'"),
        ({"method": "sgd-kdd"}, "Did you mean 'sgd_kdd'"),
        ({"task": 151}, "such as 15-1"),
        ({"task": "8-1"}, "at least 9 classes"),
        ({"task": "8-1", "method": "joint"}, "at least 9 classes"),
        ({"setting": "overlap"}, "'overlapped' or 'disjoint'"),
        ({"kernels": "(8,4)"}, "kernels"),
        ({"weights": {"pod": 1}}, "Its weights: kd, sgd, kdd"),
        ({"lr": "nan"}, "finite"),
        ({"method": "ridge", "replay": 1}, "ridge does not use replay"),
        ({"method": "ridge", "balance": 0.2}, "ridge does not use balance"),
        ({"method": "ilt", "kernels": "2,2,2"}, "It is for sgd_kdd, sgd_kdd_plus"),
        ({"later_iterations": 5000}, "ends sooner by epochs=50 and iterations=700"),
        ({"method": "ridge", "lr": 0.3}, "ridge does not train by gradient descent"),
        ({"method": "joint", "later_lr": 0.3}, "no step after step 0"),
        ({"pooling": "strip", "kernels": "2,2,2"}, "strip pooling has no kernel size"),
        ({"preset": "vit", "rc": True}, "cannot go with a vit model"),
        ({"preset": "vit", "crop": 112}, "A transformer sees one size"),
        ({"backbone": "resnet19"}, "Unknown backbone"),
        ({"backbone": "resnet18.nothing"}, "timm has these weights for it: resnet18."),
        ({"tile": True}, "auto, false, or a side"),
        ({"tile": 8}, "auto, false, or a side"),
        ({"photo_mean": "0.5"}, "three numbers"),
    ],
    ids=str,
)
def test_invalid_settings_name_the_allowed_values(settings, message):
    with pytest.raises(UserError, match=message):
        csslib.plan(**settings)


@given(st.text("0123456789-_ \n", max_size=6))
def test_a_task_is_two_positive_counts_or_an_error(text):
    parts = text.split("-")
    if len(parts) == 2 and all(part.isdigit() and part[0] != "0" for part in parts):
        assert validate({"task": text}).task == text
    else:
        with pytest.raises(UserError):
            validate({"task": text})


def test_presets_and_recipes(tiny):
    shapes, images, paper = (
        csslib.plan(**s).config for s in ({}, {"data": tiny["data"], "task": "2-1"}, {"preset": "paper"})
    )
    assert (shapes.preset, shapes.recipe, shapes.task, shapes.distance) == ("demo", "stable", "5-1", "smooth")
    assert (images.preset, images.backbone, images.task) == ("vit", DINOV2_S, "2-1")
    assert (paper.recipe, paper.backbone, paper.batch_size, paper.lr, paper.later_lr) == (
        "published",
        "resnet101",
        24,
        0.02,
        0.001,
    )
    assert not paper.freeze_statistics and paper.clip == 0 and paper.later_classifier_lr is None


@pytest.mark.parametrize("settings", [{"backbone": "resnet50"}, {"recipe": "published"}, {"crop": 96}, {"rc": True}])
def test_settings_for_a_resnet_get_the_laptop_preset(tiny, settings):
    assert csslib.plan(data=tiny["data"], **settings).config.preset == "laptop"


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "ridge"),
        ({"seed": 1, "holdout": 0.2, "size": 224, "tile": False, "task": None, "device": "cpu"}, "ridge"),
        *(({name: value}, "sgd_kdd") for name, value in [("task", "2-1"), ("preset", "vit"), ("backbone", "resnet18")]),
        *(({name: value}, "sgd_kdd") for name, value in [("iterations", 5), ("lr", 0.1), ("warmup", 9), ("rc", True)]),
        ({"pretrained": False}, "sgd_kdd"),
        ({"data": "shapes"}, "sgd_kdd"),
    ],
    ids=str,
)
def test_plain_training_on_a_directory_uses_ridge(tiny, settings, method):
    assert csslib.plan(**{"data": tiny["data"]} | settings).config.method == method


def test_classifier_learning_rate_follows_later_lr():
    assert csslib.plan(later_lr=1e-6).config.later_classifier_lr == pytest.approx(1e-5)


@pytest.mark.parametrize("table", ABLATIONS)
def test_ablation_rows_are_distinct_settings(table):
    assert len({str(csslib.plan(recipe="published", **row).config) for row in ABLATIONS[table].values()}) == len(
        ABLATIONS[table]
    )


@pytest.mark.parametrize("name", ["underwater", "shapes"])
def test_a_path_is_a_directory_even_with_a_built_in_name(tiny, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny["data"], name)
    plan = csslib.plan(data=Path(f"./{name}"))
    assert (plan.dataset.kind, plan.config.method, Path(plan.config.data)) == ("folder", "ridge", Path(name).resolve())
    assert validate({"data": Path("voc")}).data != "voc"


def test_replace_validates_and_keeps_track_of_given_settings():
    config = validate({"iterations": 5, "seed": 1}).replace(iterations=None, lr="0.5")
    assert config.model_dump(exclude_unset=True) == {"iterations": None, "seed": 1, "lr": 0.5}
    assert config.unset("lr", "iterations") == validate({"seed": 1})
    for changes in ({"batch_size": 0}, {"batch_sise": 1}):
        with pytest.raises(UserError, match="batch_si"):
            config.replace(**changes)


def test_the_published_later_learning_rate_scales_with_the_batch_size():
    def resolve_later_lr(**settings):
        return apply_presets(validate({"preset": "paper", "task": "15-1", **settings}), "voc", csslib.Method).later_lr

    assert resolve_later_lr() == resolve_later_lr(batch_size=24) == pytest.approx(3 * resolve_later_lr(batch_size=8))
    assert resolve_later_lr(batch_size=8, later_lr=0.002) == 0.002
    assert resolve_later_lr(batch_size=8, recipe="stable") == resolve_later_lr(recipe="stable")
