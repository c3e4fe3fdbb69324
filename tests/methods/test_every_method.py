"""What holds for everything that is registered, whatever its head."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch

import csslib
from csslib.data.shapes import SyntheticSample
from csslib.methods import METHODS, Batch
from csslib.presets import architecture
from csslib.runs.files import read_tensors
from csslib.step_training import build_phase_backward

CONTINUAL = [name for name, method in METHODS.items() if not method.trains_jointly]
BY_GRADIENT = [name for name in CONTINUAL if "later_lr" in METHODS[name].get_used_settings()]
REPRESENTATIVE = ["sgd_kdd_plus", "star", "ridge", "imprint"]


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_trains_resumes_in_each_phase_and_reloads(tiny, tiny_for, tmp_path, interrupt_training, assert_same_run, name):
    train = partial(csslib.train, **tiny_for(name, task="3-1"))
    uninterrupted, resumed = train(out=tmp_path / "unbroken"), partial(train, out=tmp_path / "resumed")
    assert len(uninterrupted.steps) == (1 if name == "joint" else 2) and uninterrupted.steps[-1]["new"] is not None
    for step, phase in uninterrupted.losses[["step", "phase"]].drop_duplicates().itertuples(index=False):
        interrupt_training(resumed, step, phase)
    resumed(last_step=0)
    assert_same_run(resumed(), uninterrupted)
    assert (
        csslib.evaluate(tmp_path / "resumed", tiny["data"], precision="float32")["iou"]
        == uninterrupted.steps[-1]["iou"]
    )


@pytest.mark.parametrize("name", REPRESENTATIVE)
def test_trains_and_predicts_in_bfloat16(tiny_for, tmp_path, name):
    """It is the default where a processor has it, and others emulate it."""
    run, image = (
        csslib.train(**tiny_for(name, task="3-1", precision="bfloat16"), out=tmp_path / "run"),
        SyntheticSample("a").photo(),
    )
    assert run.record["hardware"]["precision"] == "bfloat16" and run.steps[-1]["new"] is not None
    low, high = (csslib.load(run, precision=each).probabilities(image) for each in ("bfloat16", "float32"))
    assert np.abs(low - high).mean() < 0.02


@pytest.mark.parametrize("name", ["sgd_kdd_plus", "exemplars", "rbc", "sppfa", "imprint"])
def test_a_shared_step_0_gives_the_same_run(tiny_for, tmp_path, assert_same_run, name):
    """These share step 0 although they store state in it, or override a hook that runs in it."""
    settings = tiny_for(name, task="3-1")
    assert METHODS[name].shares_first_step(csslib.plan(**settings).config)
    assert_same_run(csslib.train(**settings), csslib.train(**settings, out=tmp_path / "alone"))


@pytest.mark.parametrize("name", CONTINUAL)
def test_extends_a_run(tiny_for, get_required_settings, write_dataset, tmp_path, name):
    parent = csslib.train(**tiny_for(name, task="3-1"), last_step=0)
    quick = {"epochs": 2, "later_warmup": 4, "realign": 4, **get_required_settings(name)} if name in BY_GRADIENT else {}
    run = csslib.extend(parent, write_dataset({8: (9, "dots")}, 6), tmp_path / "more", method=name, **quick)
    assert csslib.load(run).classes == csslib.load(parent).classes | {9: "dots"} and run.settings["method"] == name


@pytest.mark.parametrize(
    ("recipe", "precision"), [("stable", "float32"), ("published", "float32"), ("stable", "bfloat16")]
)
@pytest.mark.parametrize("name", BY_GRADIENT)
def test_degenerate_batches_give_finite_gradients(tiny_for, trained, build_test_step, name, recipe, precision):
    start = trained if METHODS[name].rule == "softmax" else csslib.train(**tiny_for(name), last_step=0)
    method, step = build_test_step(start.path, name, recipe=recipe, rc=False, precision=precision)
    run_backward = build_phase_backward(step, method.main_phase(step))
    for count, label in ((2, 3), (2, -1), (2, 0), (1, 0)):  # all new, all ignored, no label, one image
        images = torch.full((count, 3, 32, 32), 90, dtype=torch.uint8)
        terms = run_backward(Batch(images, torch.full((count, 16, 16), label), torch.arange(count)))
        assert set(method.config.weights) <= set(terms) and all(term.isfinite() for term in terms.values())
        assert all(
            parameter.grad.isfinite().all() for parameter in step.network.parameters() if parameter.requires_grad
        )


@pytest.mark.slow
def test_two_processes_train_as_one_does(tiny_for, tmp_path):
    """One torchrun serves every method, as starting it takes longer than they do."""
    runs = {}
    for name in BY_GRADIENT:
        settings = tiny_for(name, device="cpu", realign=4)
        base = csslib.train(**settings, last_step=0).path
        runs[name] = settings | {"base": str(base), "last_step": 1, "out": str(tmp_path / name)}
    script = tmp_path / "train.py"
    script.write_text("import csslib, json, sys\nfor each in json.loads(sys.argv[1]): csslib.train(**each)")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", script, json.dumps(list(runs.values()))], check=True)
    for name, settings in runs.items():
        one, two = csslib.train(**settings | {"out": tmp_path / f"{name} alone"}), csslib.open_run(settings["out"])
        losses = [run.losses.query("step == 1").segmentation.dropna() for run in (one, two)]
        assert two.record["hardware"]["processes"] == 2 and np.allclose(*losses, rtol=0, atol=0.01), name
        first, second = (read_tensors(run.path / "step_1" / "memory.safetensors")[0] for run in (one, two))
        assert first.keys() == second.keys(), name
        for key in first.keys() - {"class_factors"}:  # which are ill-conditioned with so few pixels
            gap, size = (first[key].float() - second[key]).norm(), first[key].float().norm()
            assert gap <= 0.02 * size, (name, key)  # a sum over one process's images would be half


@pytest.mark.slow
def test_every_kind_of_model_exports(tiny_for, tmp_path):
    """A method that leaves the network of `mib` needs no export of its own; other tests cover those and `ridge`."""
    kinds = {name: architecture(csslib.plan(**tiny_for(name)).config, METHODS[name]) for name in BY_GRADIENT}
    assert {name for name, kind in kinds.items() if kind != kinds["mib"]} == {"rcil", "star"}
    run, image = csslib.train(**tiny_for("star", task="3-1", warmup=100)), SyntheticSample("a").photo()
    session = onnxruntime.InferenceSession(csslib.export(run, tmp_path / "model.onnx"))
    exported = session.run(["mask"], {"photo": np.asarray(image)[None]})[0][0]
    assert (exported == csslib.load(run, precision="float32").predict(image)).mean() > 0.995
