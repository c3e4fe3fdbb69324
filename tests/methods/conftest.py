import pytest
import torch

import csslib
from csslib.runs.checkpoints import Checkpointer
from csslib.runs.files import read_tensors
from csslib.runs.serialization import load_step
from csslib.runtime.hardware import create_device_context
from csslib.step_training import build_step


@pytest.fixture(scope="session")
def get_required_settings(write_dataset):
    """What a method needs besides `tiny`, or needs less of in order to be as quick."""
    outside = str(write_dataset({1: (1, "disc"), 2: (2, "square")}, 4, seed="outside") / "images")
    own = {"recall": {"outside": outside}, "sppfa": {"projector": 2}, "exemplars": {"exemplars": 4}}
    return lambda name: own.get(name, {})


@pytest.fixture(scope="session")
def tiny_for(tiny_for, get_required_settings):
    return lambda method="sgd_kdd", **changes: tiny_for(method, **get_required_settings(method) | changes)


@pytest.fixture(scope="session")
def build_test_step(tiny_for):
    """Returns a method and its step, ready to train, after the earlier steps in the run directory `start`."""

    def begin(start, name, index=1, **changes):
        plan = csslib.plan(**tiny_for(name, **changes))
        method = plan.method(plan.config, create_device_context(plan.config))
        previous = load_step(start, index - 1)
        return method, build_step(index, method, plan.lessons[index].train, plan.class_map(index), previous)

    return begin


@pytest.fixture
def interrupt_training(monkeypatch):
    """Calls `train`, and interrupts it just after a checkpoint in the middle of one phase of one step."""

    def interrupt(train, index, name):
        def record_then_stop(self, step, phase, stage, done, terms):
            is_due = (step.index, phase.name, done) == (index, name, phase.updates // 2)
            if is_due:
                self.next_checkpoint, self.saved_epoch = 0, -1
            record(self, step, phase, stage, done, terms)
            if is_due:
                raise KeyboardInterrupt

        record = Checkpointer.record
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Checkpointer, "record", record_then_stop)
            train()

    return interrupt


@pytest.fixture
def assert_same_run():
    def compare(actual, expected):
        for file in ("model", "memory"):
            pair = (
                read_tensors(run.path / f"step_{len(run.steps) - 1}/{file}.safetensors")[0]
                for run in (actual, expected)
            )
            torch.testing.assert_close(*pair, rtol=0, atol=0)
        first, second = (run.losses.drop(columns="seconds", errors="ignore") for run in (actual, expected))
        assert first.equals(second) and actual.iou.equals(expected.iou)

    return compare
