"""Errors in a user's own method either work or are reported."""

import pytest
import torch

import csslib
from csslib.errors import UserError
from csslib.losses import pixelwise
from csslib.runs.files import read_tensors


def build_method(result, weights=None):
    class Mine(csslib.Method):
        @classmethod
        def defaults(cls, config, kind):
            return {"weights": weights or {}}

        def loss(self, student, teacher, labels):
            return result(pixelwise.cross_entropy(student.logits, labels))

    return Mine


@pytest.fixture
def train(tiny, trained, tmp_path):
    def train_step_1(method, name="run", **settings):
        run = csslib.train(**tiny, method=method, base=trained.path, last_step=1, out=tmp_path / name, **settings)
        return read_tensors(run.path / "step_1" / "model.safetensors")[0]["decoder.mix.weight"]

    return train_step_1


def test_a_term_called_replay_and_a_bare_tensor_train_as_any_term_does(train):
    baseline = train(build_method(lambda each: {"mine": each.mean()}))
    assert torch.equal(train(build_method(lambda each: {"replay": each.mean()}), "named"), baseline)
    assert torch.equal(train(build_method(lambda each: each.mean()), "bare"), baseline)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (build_method(lambda each: {"mine": each}), {}, r"'mine' has shape \(4,\)"),
        (build_method(lambda each: None), {}, "not NoneType"),
        (build_method(lambda each: {"mine": each.mean()}, {"mien": 3}), {}, "'mien' matches none"),
        (build_method(lambda each: {"replay": each.mean()}), {"replay": 1}, "already uses the name 'replay'"),
        (build_method(None)(csslib.plan().config), {}, "not an instance: method=Mine"),
    ],
)
def test_other_errors_are_reported(train, method, settings, message):
    with pytest.raises(UserError, match=message):
        train(method, **settings)


@pytest.mark.parametrize(("name", "hook"), [("los", "loss"), ("compute_loss", "loss"), ("before_steps", "before_step")])
def test_a_misspelled_hook_is_reported(name, hook):
    with pytest.raises(UserError, match=f"Mine.{name}. Did you mean the hook '{hook}'"):
        csslib.plan(method=type("Mine", (csslib.Method,), {name: lambda self: None, "__module__": __name__}))


def test_the_public_losses_ignore_255():
    logits, labels = torch.randn(2, 4, 3, 3), torch.randint(-1, 4, (2, 3, 3))
    void = labels.masked_fill(labels < 0, 255)
    assert torch.equal(pixelwise.cross_entropy(logits, void), pixelwise.cross_entropy(logits, labels))
    assert pixelwise.unbiased_cross_entropy(logits, void, 2) == pixelwise.unbiased_cross_entropy(logits, labels, 2)
