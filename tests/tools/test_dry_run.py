from dataclasses import replace
from itertools import accumulate

import pytest
import torch

import csslib
from csslib.runtime.caches import PREFIX_CACHE_BYTES
from csslib.runtime.hardware import CPU
from csslib.runtime.workers import pass_listeners
from csslib.tools import dry_run
from csslib.tools.dry_run import StepCosts, Timings, estimate_iteration_seconds, estimate_step_seconds, measure_timings

NO_COSTS = StepCosts(0, 0, 0, 0, pass_count=3, per_validation_image=0)


@pytest.mark.parametrize("paused", range(9))
def test_warm_up_and_one_pause_do_not_count(paused):
    lengths = [5, 2, 1.5, 1, 1, 1, 1, 1, 1]
    lengths[paused] += 3
    assert estimate_iteration_seconds(list(accumulate(lengths))) == pytest.approx(1)


def test_iterations_that_end_in_groups_are_averaged():
    assert estimate_iteration_seconds([30] * 20 + [32] * 20 + [34] * 20) == pytest.approx(0.1)


def test_frozen_features_cost_once_if_they_fit_in_the_cache_and_in_every_pass_if_not(tiny):
    plan = csslib.plan(**tiny)
    samples = {sample for step in plan.lessons for sample in (*step.train.samples, *step.val.samples)}
    assert sum(estimate_step_seconds(plan, Timings([NO_COSTS] * 2, cache_miss_seconds=1, feature_bytes=1))) == len(
        samples
    )
    assert estimate_step_seconds(
        plan, Timings([NO_COSTS] * 2, cache_miss_seconds=1, feature_bytes=PREFIX_CACHE_BYTES)
    ) == [3 * len(step.train) + len(step.val) for step in plan.lessons]


def test_each_cost_is_multiplied_by_its_count(tiny):
    plan = csslib.plan(**tiny)
    later = replace(
        NO_COSTS, fixed=0.5, compilation=0.25, per_iteration=1, per_training_image=100, per_validation_image=10_000
    )
    counts = [4 + 100 * len(step.train) + 10_000 * len(step.val) for step in plan.lessons]
    assert estimate_step_seconds(plan, Timings([NO_COSTS, later])) == [0, counts[1] + 0.75, counts[2] + 0.5]


def test_long_phases_are_shortened_and_extrapolated(tiny, monkeypatch):
    monkeypatch.setattr(dry_run, "estimate_iteration_seconds", lambda times: 1)
    first, later = measure_timings(csslib.plan(**tiny | {"later_warmup": 10**9, "realign": 10**9}), CPU).steps
    assert first.fixed < 10**6 and later.fixed == pytest.approx(2 * 10**9)
    assert first.pass_count == 1 and later.pass_count == 4  # thresholds, warm-up, realignment and class statistics
    assert pass_listeners == []


def test_ridge_has_frozen_features_and_no_iterations(tiny_for):
    rng_state = torch.get_rng_state()
    measured = measure_timings(csslib.plan(**tiny_for("ridge")), CPU)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert measured.feature_bytes > 0 and all(step.pass_count and step.per_iteration == 0 for step in measured.steps)
