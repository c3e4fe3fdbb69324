"""The fast paths compute what the plain one does."""

import copy
import functools

import pytest
import torch

import csslib
from csslib.runs.serialization import load_step
from csslib.runtime import compilation
from csslib.runtime.hardware import DeviceContext, create_device_context
from csslib.runtime.winograd import WinogradConv
from csslib.step_training import build_phase_backward, build_step

GPU = torch.cuda.is_available()
PLAIN = {
    "precision": "float32",
    "compile": False,
    "cuda_graphs": False,
    "channels_last": False,
    "winograd": False,
    "checkpointing": False,
}


@pytest.fixture(scope="module")
def first_step(tmp_path_factory):
    settings = {"iterations": 12, "holdout": 0.01, "max_photos": 8, "batch_size": 4}
    return csslib.train(out=tmp_path_factory.mktemp("speed") / "run", last_step=0, **settings), settings


def run_iterations(first_step, **machine):
    run, settings = first_step
    plan = csslib.plan(recipe="published", distance="smooth", **settings, **PLAIN | machine)
    method = plan.method(plan.config, create_device_context(plan.config))
    step = build_step(1, method, plan.lessons[1].train, plan.class_map(1), load_step(run.path, 0), [8])
    phase = method.main_phase(step)
    backward = build_phase_backward(step, phase)
    for iteration, batch in enumerate(phase.batches(range(5))):
        step.hardware.seed(iteration)
        terms = copy.deepcopy(backward(batch))
    gradient = torch.cat([parameter.grad.flatten() for parameter in step.network.parameters()])
    return torch.stack(list(terms.values())), gradient, step.network.encoder.stem[1].running_mean


@pytest.fixture(scope="module")
def plain_results(first_step):
    return run_iterations(first_step)


@pytest.mark.parametrize(
    ("machine", "tolerance"),
    [
        ({"channels_last": True}, 0.02),
        ({"checkpointing": True}, 0.02 if GPU else 1e-6),
        ({"precision": "bfloat16"}, 0.35 if GPU else 0.15),
        pytest.param({"compile": True, "checkpointing": not GPU}, 0.02, marks=pytest.mark.slow),
        pytest.param({"cuda_graphs": True}, 0.02, marks=pytest.mark.skipif(not GPU, reason="needs CUDA")),
    ],
    ids=str,
)
def test_losses_gradients_and_statistics_agree_with_the_plain_path(
    first_step, plain_results, machine, tolerance, monkeypatch
):
    if not GPU:  # trace the same graphs, whole, but run them without a C++ compiler

        def trace(function, dynamic, options):
            return real(function, dynamic=dynamic, backend="aot_eager", fullgraph=True)

        real = torch.compile
        monkeypatch.setattr(torch, "compile", trace)
        monkeypatch.setattr(
            compilation, "_compile_function", functools.cache(compilation._compile_function.__wrapped__)
        )
    loss_tolerance = min(tolerance, 0.02)
    tolerances = (loss_tolerance, tolerance, loss_tolerance)
    for fast, plain, limit in zip(run_iterations(first_step, **machine), plain_results, tolerances, strict=True):
        assert (fast - plain).norm() <= limit * plain.norm()


def test_winograd_convolutions_give_a_resnet_the_same_losses_and_gradients():
    settings = {"backbone": "resnet18", "pretrained": False, "device": "cpu", "crop": 96, "batch_size": 4}
    plans = [csslib.plan(**settings, **PLAIN | {"winograd": enabled}) for enabled in (True, False)]
    results = []
    for plan in plans:
        method = plan.method(plan.config, create_device_context(plan.config))
        step = build_step(0, method, plan.lessons[0].train, plan.class_map(0))
        assert any(isinstance(part, WinogradConv) for part in step.network.modules()) == plan.config.winograd
        phase = method.main_phase(step)
        terms = build_phase_backward(step, phase)(next(phase.batches(range(1))))
        results.append([terms["segmentation"], torch.cat([p.grad.flatten() for p in step.network.parameters()])])
    for fast, plain, tolerance in zip(*results, (1e-5, 0.02), strict=True):  # a ReLU near 0 may fall the other way
        assert (fast - plain).norm() <= tolerance * plain.norm()


def test_auto_never_compiles_on_a_cpu():
    config = csslib.plan(preset="paper").config
    assert compilation.resolve_compilation(config, DeviceContext(torch.device("cpu"), False), 10**6).compile is False


@pytest.mark.slow
def test_without_a_compiler_auto_runs_eagerly_and_true_is_rejected(monkeypatch, caplog):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    monkeypatch.setattr(compilation, "should_compile", lambda *_: True)
    cpu = DeviceContext(torch.device("cpu"), False)
    assert (
        compilation.resolve_compilation(csslib.Config(), cpu, 1).compile is False and "without compiling" in caplog.text
    )
    with pytest.raises(csslib.UserError, match="cannot compile here.*no-such-compiler"):
        compilation.resolve_compilation(csslib.Config(compile=True), cpu, 1)
