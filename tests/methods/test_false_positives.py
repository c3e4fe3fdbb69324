"""Under `stable`, a new class has few false positives."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

import csslib
from csslib.runs.files import read_tensors

# Each new class is near an old one in color, and never shares an image with it, as sheep and cows do not.
COLORS = {"ground": (90, 90, 90), "red": (230, 30, 30), "blue": (30, 30, 230), "pink": (230, 30, 160)}
COLORS |= {"teal": (30, 170, 230)}


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for split, counts in (("train", (24, 24, 4, 4)), ("val", (4, 4, 4, 4))):
        for part in ("images", "masks"):
            (root / split / part).mkdir(parents=True)
        for index, class_id in enumerate(np.repeat((1, 2, 3, 4), counts)):
            mask, (top, left) = np.zeros((32, 32), np.uint8), rng.integers(0, 16, 2)
            mask[top : top + 16, left : left + 16] = class_id
            image = np.array(list(COLORS.values()))[mask] + rng.integers(-20, 20, (32, 32, 3))
            Image.fromarray(image.astype(np.uint8)).save(root / split / "images" / f"{index}.png")
            Image.fromarray(mask).save(root / split / "masks" / f"{index}.png")
    scale = {"preset": "demo", "size": 32, "crop": 32, "batch_size": 8, "iterations": 80, "later_iterations": 2}
    return {"data": root, "class_names": list(COLORS), "background": "ground", "precision": "float32", **scale}


@pytest.mark.slow
@pytest.mark.parametrize(("method", "task"), [("sgd_kdd", "2-1"), ("mib", "2-1"), ("plop", "2-1"), ("sgd_kdd", "2-2")])
def test_new_classes_are_learned_with_fewer_false_positives_than_without_warm_up(squares, method, task):
    def compute_mean_scores(**changes):  # one tiny run's scores move by several points with the build of torch
        runs = [csslib.train(**squares | changes, method=method, task=task, seed=seed) for seed in range(3)]
        return sum(run.scores.iloc[-1][["new", "all", "background"]] for run in runs) / len(runs)

    warmed, plain = compute_mean_scores(), compute_mean_scores(later_iterations=30, later_warmup=0)
    assert warmed["new"] > 40 and warmed["background"] > 90
    assert warmed["all"] > plain["all"] + 5


def test_warm_up_and_realignment_leave_the_old_outputs_alone(squares):
    run = csslib.train(**squares, task="2-1", last_step=1, later_lr=0, later_classifier_lr=1e-12)
    before, after = (read_tensors(run.path / f"step_{step}" / "model.safetensors")[0] for step in (0, 1))
    assert list(run.losses.query("step == 1").phase.unique()) == ["warmup", "main", "realign"]
    for name in ("classifier.weight", "classifier.bias"):
        torch.testing.assert_close(after[name][:3], before[name])


def test_the_prior_is_the_step_s_fraction_of_the_images(squares):
    runs = [csslib.train(**squares, task="2-2", prior=power) for power in (0, 0.5)]
    plain, corrected = (read_tensors(run.path / "step_1" / "model.safetensors")[0]["classifier.bias"] for run in runs)
    assert (corrected - plain).tolist() == pytest.approx([0, 0, 0, *[0.5 * math.log(8 / 48)] * 2], abs=1e-5)


def test_published_has_none_of_it(squares):
    run = csslib.train(**squares, task="2-2", recipe="published")
    assert set(run.losses.phase) == {"main"} and run.settings["prior"] == 0 and run.settings["kd_on_new"]
