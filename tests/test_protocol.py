import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import csslib
from csslib.errors import UserError
from csslib.methods.mib import MiB
from csslib.methods.step import count_iterations
from csslib.protocol import run_plan
from csslib.runs.files import read_json, read_tensors


def test_results_have_the_documented_schema(trained):
    results = json.loads((trained.path / "results.json").read_text())
    first, last = results["steps"][0], results["steps"][-1]
    assert results["format"] == 3 and first["new"] is None and last["classes"] == ["stripes"]
    assert list(last) == [
        "step",
        "classes",
        "train_images",
        "val_images",
        "left_out",
        "iou",
        "old",
        "new",
        "all",
        "seconds",
    ]
    values = list(last["iou"].values())
    assert (last["old"], last["new"], last["all"]) == pytest.approx(
        (np.mean(values[:3]), np.mean(values[3:]), np.mean(values))
    )
    assert {"segmentation", "kd", "sgd", "kdd"} <= set(trained.losses.columns)
    assert "one seed" in repr(trained)
    assert {path.suffix for path in trained.path.rglob("*.*")} <= {".json", ".csv", ".safetensors", ""}


def test_finished_run_is_only_loaded(tiny, trained, snapshot):
    before = snapshot(trained.path)
    assert (
        csslib.train(**tiny | {"iterations": 60, "later_iterations": 4, "workers": 3}, out=trained.path).steps
        == trained.steps
    )
    assert (
        csslib.train(**tiny | {"iterations": 60, "later_iterations": 4}, out=trained.path, last_step=0).steps
        == trained.steps[:1]
    )
    assert snapshot(trained.path) == before


def test_run_older_than_a_setting_had_its_default(tiny, trained, tmp_path, rewrite_record):
    copy, settings = shutil.copytree(trained.path, tmp_path / "run"), tiny | {"iterations": 60, "later_iterations": 4}
    record = read_json(copy / "config.json")
    del record["settings"]["balance"], record["identity"]["balance"]
    rewrite_record(copy, record)
    assert csslib.train(**settings, out=copy).steps == trained.steps
    with pytest.raises(UserError, match=r"its balance is 0, not 0\.2"):
        csslib.train(**settings, balance=0.2, out=copy)


def test_base_gives_the_same_run_as_training_step_0_again(tiny, trained, tmp_path):
    run = csslib.train(**tiny | {"iterations": 60, "later_iterations": 4}, base=trained.path, out=tmp_path / "run")
    assert run.iou.equals(trained.iou)


@pytest.mark.parametrize(
    "change",
    [{"task": "3-1"}, {"order": "2,3,1,4"}, {"setting": "disjoint"}, {"rc": True}, {"data": "shapes"}],
    ids=str,
)
def test_incompatible_base_is_rejected(tiny, trained, tmp_path, change):
    with pytest.raises(UserError, match="cannot be this run's base"):
        csslib.train(**tiny | change, base=trained.path, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("image_count", "batch"), [(9, 8), (3, 8), (3, 1)])
def test_few_images_and_partial_batches_train(tiny_for, tmp_path, image_count, batch):
    plan = csslib.plan(**tiny_for(task=None, batch_size=batch, iterations=99, epochs=2), out=tmp_path / "run")
    (split,) = plan.lessons
    fewer = replace(split, train=replace(split.train, samples=split.train.samples[:image_count]))
    run = run_plan(replace(plan, lessons=[fewer]))
    assert run.steps[0]["train_images"] == image_count and len(run.losses) == 2 * max(1, image_count // batch)


def test_step_without_images_is_rejected_before_step_0(tiny, write_dataset, tmp_path):
    data = write_dataset({0: (1, "ground"), 1: (2, "disc")}, rest=(0, "background"))
    with pytest.raises(UserError, match=r"Step 0 \(disc\) has no training images"):
        csslib.train(**tiny | {"data": data, "task": "1-1"}, order="2,1", setting="disjoint", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_custom_order_keeps_the_class_ids(tiny, write_dataset, tmp_path):
    data = write_dataset({1: (300, "disc"), 2: (7, "square")}, rest=(2, "background"))
    run = csslib.train(**tiny | {"data": data, "task": "1-1"}, order="disc,square", out=tmp_path / "run")
    assert list(run.iou) == ["background", "disc", "square"]
    assert csslib.load(run, step=0).classes == {2: "background", 300: "disc"}
    mask = csslib.load(run).predict(Image.new("RGB", (9, 7)))
    assert mask.dtype == np.uint16 and set(np.unique(mask)) <= {2, 7, 300}


def test_model_without_background_never_predicts_output_0(tiny, write_dataset, tmp_path):
    data = write_dataset({0: (0, "sky"), 1: (1, "disc"), 2: (2, "square")}, rest=(11, None))
    run = csslib.train(
        **tiny | {"data": data}, method="sgd_kdd_plus", background="none", ignore=11, out=tmp_path / "run"
    )
    model = csslib.load(run)
    model.network.classifier.bias[0] = 1e3
    assert list(run.iou) == list(model.classes.values()) == ["sky", "disc", "square"]
    assert model.predict(Image.new("RGB", (9, 7))).max() <= 2
    assert csslib.evaluate(run, data, precision="float32")["iou"] == run.steps[-1]["iou"]


def test_non_finite_loss_is_reported_and_the_last_finite_checkpoint_kept(tiny, tmp_path):
    class Diverging(MiB):
        calls = 0

        def loss(self, student, teacher, labels):
            self.calls += 1
            return super().loss(student, teacher, labels) | {
                "wild": student.logits.mean() * (torch.nan if self.calls > 3 else 0)
            }

    with pytest.raises(UserError, match="'wild' became nan in step 1, iteration 4"):
        csslib.train(**tiny, method=Diverging, out=tmp_path / "run")
    tensors, metadata = read_tensors(tmp_path / "run" / "checkpoint.safetensors")
    assert metadata["step"] == 1 and all(values.isfinite().all() for values in tensors.values())


def test_edited_method_is_a_new_run(tiny):
    class Mine(csslib.Method):
        def loss(self, student, teacher, labels):
            return {"mine": student.logits.square().mean()}

    first = csslib.train(**tiny, method=Mine, last_step=1)
    Mine.loss = lambda self, student, teacher, labels: {"mine": student.logits.abs().mean()}
    second = csslib.train(**tiny, method=Mine, last_step=1)
    assert first.path != second.path and first.steps[0] == second.steps[0] and second.losses.mine.notna().any()


@pytest.mark.parametrize("setting", ["auto", False])
def test_running_out_of_memory(tiny, tmp_path, setting):
    class OutOfMemory(csslib.Method):
        def before_step(self, step):
            if step.config.checkpointing is not True:
                raise torch.OutOfMemoryError

    if setting:
        assert len(csslib.train(**tiny, method=OutOfMemory, checkpointing=setting, out=tmp_path / "run").steps) == 3
    else:
        with pytest.raises(UserError, match="checkpointing=true"):
            csslib.train(**tiny, method=OutOfMemory, checkpointing=setting, out=tmp_path / "run")


def test_paper_schedule_has_14760_iterations():
    config = csslib.plan(preset="paper").config
    assert (
        sum(
            count_iterations(config, step, image_count, 1)
            for step, image_count in enumerate((9568, 487, 299, 491, 500, 548))
        )
        == 14_760
    )


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "task"), [(21, "15-1"), (151, "100-10")])
def test_paper_preset_trains_one_iteration_in_each_step(tmp_path, classes, task):
    rng = np.random.default_rng(0)
    for part in ("images", "masks"):
        (tmp_path / part).mkdir()
    for index in range(3):
        Image.fromarray(rng.integers(256, size=(64, 80, 3), dtype=np.uint8)).save(tmp_path / "images" / f"{index}.png")
        blocks = np.resize(rng.permutation(classes), (16, 20)).astype(np.uint8)
        Image.fromarray(blocks.repeat(4, 0).repeat(4, 1)).save(tmp_path / "masks" / f"{index}.png")
    names = ["background", *(f"class {i}" for i in range(1, classes))]
    scale = {"pretrained": False, "size": 32, "crop": 32, "batch_size": 2, "iterations": 1, "precision": "float32"}
    run = csslib.train(data=tmp_path, class_names=names, task=task, preset="paper", **scale, out=tmp_path / ".run")
    assert list(run.losses.step) == list(range(6)) and len(run.steps[-1]["iou"]) == classes
    assert "center crops" in run.caption()


@pytest.mark.realdata
@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "task", "classes", "largest_class", "min_iou"),
    [("voc-subset", "19-1", 21, "background", 50), ("ade-sample", "100-50", 151, "sky", 15)],
)
def test_two_steps_on_real_images(real_data, tiny, tmp_path, data, task, classes, largest_class, min_iou):
    settings = tiny | {"data": real_data / data, "task": task, "iterations": 20, "later_iterations": 1}
    run = csslib.train(**settings, holdout=0.05, out=tmp_path / "run")
    assert len(run.steps) == 2 and len(run.steps[-1]["iou"]) == classes and run.iou[largest_class].min() > min_iou


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sgd_kdd_plus", "ridge"])
def test_two_processes_match_one(tiny_for, trained, tmp_path, method):
    settings = tiny_for(method) | {
        "device": "cpu",
        "last_step": 1,
        "base": None if method == "ridge" else trained.path,
    }
    one, two = (csslib.train(**settings, processes=count, out=tmp_path / str(count)) for count in (1, 2))
    assert two.record["hardware"]["processes"] == 2
    for file in ("model", "memory"):
        expected, actual = (read_tensors(run.path / "step_1" / f"{file}.safetensors")[0] for run in (one, two))
        assert all(
            (expected[name] - actual[name]).float().norm() <= 2e-3 * expected[name].float().norm() + 1e-6
            for name in expected
        )
    assert np.allclose(one.iou, two.iou, atol=0.2, equal_nan=True)
    assert np.allclose(
        one.losses.drop(columns=["seconds", "phase"], errors="ignore"),
        two.losses.drop(columns=["seconds", "phase"], errors="ignore"),
        rtol=1e-3,
        atol=1e-6,
        equal_nan=True,
    )


def test_huge_iteration_count_starts_immediately(tiny, tmp_path):
    class Interrupting(csslib.Method):
        trains_first_step = True

        def loss(self, student, teacher, labels):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        csslib.train(**tiny | {"iterations": 10**12, "epochs": 10**12}, method=Interrupting, out=tmp_path)
