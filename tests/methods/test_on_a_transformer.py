"""The gradient methods on a small transformer with random weights."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch

import csslib
from csslib.data.shapes import SyntheticSample
from csslib.methods import METHODS
from csslib.model.vit import VitEncoder
from csslib.runs.files import read_tensors
from csslib.runtime import caches

SMALL = {"preset": "vit", "backbone": "vit_tiny_patch16_224", "pretrained": False, "size": 64, "crop": None}


@pytest.fixture(scope="module")
def settings(tiny_for):
    return partial(tiny_for, **SMALL, task="3-1", iterations=2, warmup=30, realign=4)


def weights(run, step):
    return read_tensors(run.path / f"step_{step}" / "model.safetensors")[0]


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if "later_lr" in method.get_used_settings()])
def test_a_later_step_trains_the_last_four_blocks_and_no_other(settings, name):
    run = csslib.train(**settings(name))
    before, after = weights(run, 0), weights(run, 1)
    moved = {key.split(".")[3] for key in before if ".vit." in key and not torch.equal(before[key], after[key])}
    terms = run.losses.query("step == 1 and phase == 'main'")[list(run.settings["weights"])]
    assert moved == (set() if name == "recall" else {"8", "9", "10", "11"}) and np.isfinite(terms).all(axis=None)
    assert name != "sgd_kdd" or terms.sgd.iloc[-1] > 0


def test_the_prefix_runs_once_per_image_and_a_full_cache_changes_nothing(
    settings, tmp_path, monkeypatch, assert_same_run
):
    runs, calls, early_tokens = [], [], VitEncoder.run_frozen_blocks
    monkeypatch.setattr(
        VitEncoder, "run_frozen_blocks", lambda *given: calls.append(given[1].sum()) or early_tokens(*given)
    )
    shared_caches = caches.get_shared_caches()
    for limit in (caches.GIB, 40_000):
        monkeypatch.setattr(shared_caches, "prefixes", caches.TensorCache(limit))
        calls.clear()
        runs.append(csslib.train(**settings(), out=tmp_path / str(limit)))
        repeated = [count for count in torch.stack(calls).unique(return_counts=True)[1] if count > 1]
        assert (len(repeated) == 1) == (limit == caches.GIB)  # only the noise that identifies a prefix comes again
        assert shared_caches.prefixes.currsize <= limit
    assert_same_run(*runs)


def test_it_resumes_extends_and_evaluates(settings, write_dataset, tmp_path, interrupt_training, assert_same_run):
    train = partial(csslib.train, **settings(iterations=4))
    interrupt_training(partial(train, out=tmp_path / "resumed"), 1, "main")
    run = train(out=tmp_path / "resumed")
    assert_same_run(run, train(out=tmp_path / "unbroken"))
    assert csslib.evaluate(run, run.settings["data"], precision="float32")["iou"] == pytest.approx(
        run.steps[-1]["iou"], abs=0.05
    )
    more = csslib.extend(run, write_dataset({8: (9, "dots")}, 6), tmp_path / "more", later_warmup=4, realign=4)
    assert csslib.load(more).classes[9] == "dots" and more.settings["crop"] == 0


@pytest.mark.slow
def test_it_exports_and_trains_in_two_processes(settings, tmp_path):
    one, two = (csslib.train(**settings(device="cpu", balance=1), processes=n, out=tmp_path / str(n)) for n in (1, 2))
    torch.testing.assert_close(weights(one, 1), weights(two, 1), atol=2e-3, rtol=0)
    session, image = onnxruntime.InferenceSession(csslib.export(two, tmp_path / "m.onnx")), SyntheticSample("a").photo()
    exported = session.run(["mask"], {"photo": np.asarray(image)[None]})[0][0]
    assert len(np.unique(exported)) > 1 and (exported == csslib.load(two).predict(image)).mean() >= 0.99999


@pytest.mark.parametrize("name", ["ilt", "plop", "rbc", "sdr", "sppfa", "star", "ucd"])
def test_a_baseline_s_own_terms_keep_their_authors_weights(name):
    """Weights that suit a ResNet, or that only balance the gradients, cost these methods points on held-out images."""
    vit_config, paper_config = (
        csslib.plan(data="underwater", method=name, preset=each).config for each in ("vit", "paper")
    )
    assert vit_config.weights | {"kd": None} == paper_config.weights | {"kd": None}


def test_star_s_encoder_learns_at_a_hundredth_of_its_classifier_s_rate():
    config = csslib.plan(data="underwater", method="star", later_lr=1e-4).config
    assert config.later_encoder_lr == pytest.approx(config.later_classifier_lr / 100)
