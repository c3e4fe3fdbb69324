import pytest
import torch

import csslib
from csslib.errors import UserError

QUICK = {"epochs": 2, "later_warmup": 4, "realign": 5, "precision": "float32"}


def test_classes_are_matched_by_name_and_the_first_run_is_untouched(trained, write_dataset, tmp_path, snapshot):
    before = snapshot(trained.path)
    classes = {1: (0, " DISC "), 5: (2, "cross"), 8: (5, "dots"), 7: (40, "wedge")}
    run = csslib.extend(
        trained.path, data=write_dataset(classes, rest=(1, "background")), out=tmp_path / "more", **QUICK
    )
    assert csslib.load(run).classes == csslib.load(trained).classes | {5: "dots", 6: "cross", 40: "wedge"}
    assert run.settings["method"] == "sgd_kdd_plus" and run.steps[:3] == trained.steps
    assert run.steps[3]["old"] is None and run.steps[3]["all"] is None and run.steps[3]["iou"]["cross"] is not None
    assert "cannot be measured" in repr(run) and 0 <= run.steps[3]["extension"]["moved"] <= 100
    assert snapshot(trained.path) == before


def test_the_new_step_is_as_long_as_its_own_method_asks(trained, write_dataset, tmp_path):
    run = csslib.extend(trained, write_dataset({8: (1, "dots")}, 20), tmp_path / "more", **QUICK)
    updates = 2 * (run.steps[3]["train_images"] // 4)  # 2 epochs
    assert (
        updates > 4
        and len(trained.losses.query("step == 2 and phase == 'main'")) == 4
        and len(run.losses.query("step == 3 and phase == 'main'")) == updates
    )


@pytest.mark.parametrize("method", ["mib", "ridge"])
def test_it_repeats_and_measures_forgetting(tiny, tiny_for, write_dataset, tmp_path, method):
    run = parent = csslib.train(**tiny_for(method, task=None), out=tmp_path / "0")
    quick = QUICK if method == "mib" else {"precision": "float32"}
    for shape in (5, 8):
        data = write_dataset({shape: (255, f"shape {shape}")}, 8, seed="b")
        plain = csslib.extend(run, data, tmp_path / str(shape), **quick)
        run = csslib.extend(run, data, tmp_path / str(shape), old_data=tiny["data"], **quick)
        assert run.steps[-1]["seconds"] == plain.steps[-1]["seconds"]  # measured, not trained again
        if shape == 5:
            assert run.steps[-1]["extension"]["forgetting"]["before"] == pytest.approx(parent.steps[0]["all"])
    assert list(csslib.load(run).classes) == [0, 1, 2, 3, 4, 5, 6]
    assert run.steps[-1]["extension"]["forgetting"]["after"] == pytest.approx(
        csslib.evaluate(run, tiny["data"], precision="float32")["old"]
    )


def test_a_reserved_id_is_replaced_by_the_next_free_one(trained, write_dataset, tmp_path):
    data = write_dataset({5: (65535, "cross"), 8: (4, "dots")}, 4, seed="b")
    assert list(csslib.load(csslib.extend(trained, data, tmp_path)).classes) == list(range(7))


def test_the_caller_s_random_numbers_are_left_alone(trained, write_dataset, tmp_path):
    data, state = write_dataset({5: (1, "cross")}, 5), torch.get_rng_state()
    csslib.extend(trained, data, tmp_path / "more", **QUICK)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", [None, "unlabelled"])
def test_the_parent_s_ignored_id_is_kept_unless_the_directory_uses_it(tiny_for, write_dataset, tmp_path, name):
    first = write_dataset({1: (1, "disc"), 2: (11, name)})
    parent = csslib.train(**tiny_for(data=first, task=None), ignore=11, out=tmp_path / "parent")
    same = csslib.extend(parent, write_dataset({5: (1, "cross"), 2: (11, name)}), tmp_path / "same", **QUICK)
    assert same.settings["ignore"] == 11 and same.steps[-1]["classes"] == ["cross"]
    other = csslib.extend(parent, write_dataset({5: (11, "cross")}), tmp_path / "other", **QUICK)
    assert other.settings["ignore"] is None and csslib.load(other).classes[11] == "cross"


def test_errors_write_nothing(tiny, trained, write_dataset, tmp_path):
    data, out = write_dataset({5: (1, "cross")}, 5), tmp_path / "more"
    for arguments, message in (
        ({"data": tiny["data"], "out": out, "method": "mib"}, "no new class"),
        ({"data": data, "out": trained.path / "inside"}, "never changes"),
        ({"data": data, "out": out, "method": "ridge"}, "cannot extend a deeplab"),
        ({"data": data, "out": out, "backbone": "resnet18"}, "does not take 'backbone'"),
    ):
        with pytest.raises(UserError, match=message):
            csslib.extend(trained, **arguments)
    assert not out.exists()


def test_evaluate_matches_by_name_and_uses_all_of_a_new_directory(trained, write_dataset):
    plain, odd = (
        write_dataset({1: (1, "disc")}, seed="b"),
        write_dataset({1: (0, "Disc")}, rest=(9, "background"), seed="b"),
    )
    first, second = csslib.evaluate(trained, plain), csslib.evaluate(trained, odd)
    assert first["iou"] == second["iou"] and first["val_images"] == 20 and first["iou"]["square"] is None
    with pytest.raises(UserError, match="share no name"):
        csslib.evaluate(trained, write_dataset({1: (1, "ball")}, 2))


@pytest.fixture(scope="module")
def soil(tiny_for, write_dataset, tmp_path_factory):
    """A quick run whose background has a name of its own."""
    data = write_dataset({1: (1, "disc")}, 8, rest=(0, "soil"))
    return csslib.train(
        **tiny_for("ridge", data=data, task=None), background="soil", out=tmp_path_factory.mktemp("soil")
    )


@pytest.mark.parametrize("name", ["other", "unlabeled", "void", " Soil"])
def test_the_background_is_found_by_its_name_or_a_synonym(soil, write_dataset, tmp_path, caplog, name):
    data = write_dataset({5: (1, "cross")}, 6, rest=(0, name), seed="b")
    run = csslib.extend(soil, data, tmp_path)
    assert csslib.load(run).classes == {0: "soil", 1: "disc", 2: "cross"} and "Class names are from" in caplog.text
    assert csslib.evaluate(run, write_dataset({1: (1, "disc")}, 3, rest=(0, name), seed="c"))["iou"]["soil"] > 50


def test_a_second_class_named_as_the_background_joins_it(soil, write_dataset, tmp_path):
    run = csslib.extend(soil, write_dataset({5: (1, "cross"), 2: (2, "soil")}, 8, seed="b"), tmp_path)
    assert list(csslib.load(run).classes.values()) == ["soil", "disc", "cross"]


@pytest.mark.parametrize(
    ("names", "answer", "learned"),
    [
        (("grass", "cross", "square"), {"background": "grass"}, ["cross", "square"]),
        (("grass", "cross", "square"), {"background": "none"}, ["grass", "cross", "square"]),
        (("other", "cross", "void"), {"background": "other", "ignore": "void"}, ["cross"]),
        (("background", "cross", "void"), {"ignore": 2}, ["cross"]),
    ],
)
def test_an_unclear_background_is_asked_for(soil, write_dataset, tmp_path, names, answer, learned):
    data = write_dataset({5: (1, names[1]), 2: (2, names[2])}, 8, rest=(0, names[0]), seed="b")
    with pytest.raises(UserError, match="unclear"):
        csslib.extend(soil, data, tmp_path)
    assert csslib.extend(soil, data, tmp_path, **answer).steps[-1]["classes"] == learned


def test_a_class_with_no_training_pixel_is_named(soil, tiny_for, write_dataset, tmp_path, caplog):
    data = write_dataset({5: (1, "cross")}, 6, seed="b")
    (data / "classes.csv").write_text("0,background\n1,cross\n2,unicorn\n")
    runs = csslib.extend(soil, data, tmp_path / "a"), csslib.train(**tiny_for("ridge", data=data, task=None))
    assert caplog.text.count("shows them: unicorn") == 2 and all("shows them: unicorn" in repr(run) for run in runs)


@pytest.mark.parametrize(("length", "updates"), [({"later_iterations": 70}, 70), ({"epochs": 110}, 110)])
def test_the_length_that_is_asked_for_is_trained(trained, write_dataset, tmp_path, length, updates):
    data = write_dataset({8: (1, "dots")}, 5)  # one update an epoch; the parent's limits are 50 epochs and 60 updates
    run = csslib.extend(trained, data, tmp_path, method="finetune", later_warmup=0, precision="float32", **length)
    assert len(run.losses.query("step == 3 and phase == 'main'")) == updates
    assert csslib.extend(trained, data, tmp_path, method="finetune", later_warmup=0, **length).steps == run.steps


def test_rcil_needs_a_model_with_its_module(trained, write_dataset, tmp_path):
    with pytest.raises(UserError, match="needs the RC module"):
        csslib.extend(trained, write_dataset({8: (1, "dots")}, 5), tmp_path, method="rcil")


def test_the_report_has_the_background(soil, write_dataset, tmp_path):
    run = csslib.extend(soil, write_dataset({5: (1, "cross")}, 6, seed="b"), tmp_path, old_data=soil.settings["data"])
    before, after = run.scores.background
    assert f"the background's IoU went from {before:.1f} to {after:.1f}" in run.extension_report()
