"""Each method's loss terms on one fixed batch, as commit 6098eff computed them. A flipped sign fails here."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import csslib
from csslib.data.shapes import SyntheticSample
from csslib.losses import ridge
from csslib.methods import METHODS, Batch
from csslib.methods.least_change import compute_sums
from csslib.runs.serialization import load_step
from csslib.step_training import StepState, adopt_first_step, build_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASES = json.loads((FIXTURES / "loss_terms.json").read_text())
COMMON_SETTINGS = {"task": "7-1", "size": 32, "batch_size": 4, "precision": "float32"}


def build_batch():
    """Three 64×64 images in which one class is labeled as output 8, with two ignored rows."""
    scenes = [scene for scene in (SyntheticSample(f"fixed{index}") for index in range(40)) if 6 in scene.pixels][:3]
    images = torch.from_numpy(np.stack([np.asarray(scene.photo())[16:80, 16:80] for scene in scenes]))
    masks = torch.from_numpy(np.stack([scene.mask()[16:80:2, 16:80:2] for scene in scenes])).long()
    labels = (masks == 6) * 8
    labels[:, :2] = -1
    return Batch(images.permute(0, 3, 1, 2), labels, torch.tensor([0, 1, -1]))


def compute_terms(settings, batch):
    """Return the main phase's terms and weights, for a stored step 1 as the student and its step 0 as the teacher."""
    run = FIXTURES / "format_1" / "deeplab"
    plan = csslib.plan(**COMMON_SETTINGS | settings, crop=32)
    method = plan.method(plan.config)
    splits = (plan.lessons[0].train, plan.lessons[-1].train)
    first_data, data = (replace(split, samples=split.samples[:12]) for split in splits)
    network, classes, memory = load_step(run, 0)
    network.architecture = replace(network.architecture, rule=method.rule)
    previous = adopt_first_step(method, first_data, StepState(network, classes, memory))
    student, classes, _ = load_step(run, 1)
    step = build_step(1, method, data, classes, previous)
    step.network.load_state_dict(student.state_dict())
    phase = method.main_phase(step)
    torch.manual_seed(0)
    terms = {name: term.item() for name, term in phase.loss(batch).items()}
    return {"terms": terms, "weights": {name: phase.weights.get(name, 1) for name in terms}}


def summarize_sums(name, batch):
    """Return summaries of XᵀΛX and XᵀY over the features that a closed-form method solves on."""
    network, _, _ = load_step(FIXTURES / "format_1" / ("ridge" if name == "ridge" else "deeplab"), 0)
    with torch.no_grad():
        maps = network.encode(batch.photos)
        features = network.describe(maps) if name == "ridge" else network.activate(maps).flatten(2).mT
    features = features if name == "ridge" else F.pad(features, (0, 1), value=1)
    targets = ridge.area_weights(ridge.compute_soft_labels(batch.labels, maps.shape[2:], 9), ridge.MIN_AREA_FRACTION)
    gram, cross = compute_sums(features.flatten(0, 1), targets.flatten(0, 1))
    sums = {"trace": gram.trace(), "gram": gram.triu().norm(), "old": cross[:, 0].norm(), "new": cross[:, 8].norm()}
    return {"sums": {key: value.item() for key, value in sums.items()}}


def compute_case(settings, batch):
    is_closed_form = settings["method"] in ("ridge", "imprint")
    return summarize_sums(settings["method"], batch) if is_closed_form else compute_terms(settings, batch)


@pytest.fixture(scope="module")
def batch():
    return build_batch()


def test_every_method_is_recorded():
    assert {case["settings"]["method"] for case in CASES} == METHODS.keys()


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(map(str, case["settings"].values())))
def test_terms_and_weights_equal_the_recorded_values(batch, case):
    for key, actual in compute_case(case["settings"], batch).items():
        assert actual == pytest.approx(case[key], rel=2e-3), key


def test_sgd_kdd_s_loss_runs_without_a_step_once_it_has_thresholds(batch):
    teacher, student = (load_step(FIXTURES / "format_1" / "deeplab", index)[0] for index in (0, 1))
    plan = csslib.plan(method="sgd_kdd")
    method = plan.method(plan.config)
    method.thresholds = torch.ones(8)
    terms = method.loss(student(batch.photos, (32, 32)), teacher(batch.photos, (32, 32)), batch.labels)
    expected = next(case for case in CASES if case["settings"] == {"method": "sgd_kdd", "recipe": "stable"})["terms"]
    assert terms["sgd"].item() == pytest.approx(expected["sgd"], rel=2e-3)
