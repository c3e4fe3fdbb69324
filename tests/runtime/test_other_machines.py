"""Windows, Apple GPUs and other builds of PyTorch, with mocks."""

import sys
from pathlib import Path

import pytest
import torch

import csslib
from csslib.errors import UserError
from csslib.methods.validation import merge_terms
from csslib.runs.files import LOSSES
from csslib.runs.loss_log import FALLBACK_LOSSES
from csslib.runs.serialization import load_step
from csslib.runtime import devices
from csslib.runtime.hardware import DeviceContext, create_device_context
from csslib.runtime.launch import validate_process_count

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch):
    def mock_machine(capability=None, architectures=CUDA_13, cuda="13.0", driver=True, apple=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
        monkeypatch.setattr(devices.shutil, "which", lambda name: driver and name)

    return mock_machine


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capability": (6, 1)}, "no kernels for the Card"),
        ({"capability": (7, 0)}, "no kernels for the Card"),
        ({"capability": (12, 0), "architectures": ["sm_60", "sm_90"]}, "no kernels for the Card"),
        ({"cuda": None}, "has no CUDA"),
        ({}, "driver is too old for CUDA 13.0"),
        ({"driver": False}, "finds no GPU"),
    ],
    ids=str,
)
def test_unusable_gpu_is_skipped_with_the_reason(machine, options, cause):
    machine(**options)
    device = create_device_context(csslib.Config()).device
    assert device.type == "cpu" and cause in devices.describe_device(device, "auto")
    with pytest.raises(UserError, match=cause):
        create_device_context(csslib.Config(device="cuda"))


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [((7, 5), CUDA_13), ((8, 9), CUDA_13), ((13, 0), CUDA_13), ((9, 0), ["sm_90a"]), ((9, 4), ["gfx942"])],
)
def test_gpu_with_kernels_is_used(machine, capability, architectures):
    machine(capability, architectures)
    assert devices.choose_device("auto") == "cuda" and "Card" in devices.describe_device(torch.device("cuda"), "auto")


def test_on_an_apple_gpu_batch_norm_never_sees_channels_last(machine, trained, monkeypatch):
    machine(apple=True, driver=False)
    hardware, seen = create_device_context(csslib.Config()), []
    assert hardware == DeviceContext(torch.device("mps"), bfloat16=False, channels_last=False)
    network, _, _ = load_step(trained.path, 0)
    monkeypatch.setattr(network, "to", lambda *_, **__: network)
    for module in hardware.prepare_module(hardware.prepare_module(network)).modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].is_contiguous()))
    network(torch.zeros(2, 3, 32, 32, dtype=torch.uint8))
    assert seen and all(seen)


def test_processes_are_rejected_on_windows_and_on_an_apple_gpu(machine, monkeypatch):
    machine(apple=True, driver=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    validate_process_count(csslib.Config(processes=2, device="cpu"))
    with pytest.raises(UserError, match="Apple GPU"):
        validate_process_count(csslib.Config(processes=2))
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match="On Windows"):
        validate_process_count(csslib.Config(processes=2, device="cpu"))


def test_python_zero_moves_to_the_device_of_the_other_terms():
    terms = merge_terms([{"none": 0, "some": torch.ones((), device="meta")}], {})
    assert {term.device.type for term in terms.values()} == {"meta"}


@pytest.fixture
def locked_losses(monkeypatch):
    """While the list is not empty, losses.csv can be read, but neither replaced nor deleted."""
    is_open, replace, unlink = [True], Path.replace, Path.unlink

    def check_unlocked(path):
        if is_open and path.name == LOSSES and path.exists():
            raise PermissionError(13, "The file is being used by another process")
        return path

    monkeypatch.setattr(Path, "replace", lambda self, target: replace(self, check_unlocked(Path(target))))
    monkeypatch.setattr(Path, "unlink", lambda self, missing_ok=False: unlink(check_unlocked(self), missing_ok))
    return is_open


def test_locked_loss_log_stops_no_training_and_loses_no_row(tiny, uninterrupted, tmp_path, locked_losses, caplog):
    out = tmp_path / "run"
    held = csslib.train(**tiny, out=out, last_step=1).losses
    assert caplog.text.count("open in another program") == 1 and set(held.step) == {0, 1}
    locked_losses.clear()
    logs = [run.losses.drop(columns="seconds") for run in (csslib.train(**tiny, out=out), uninterrupted)]
    assert logs[0].equals(logs[1]) and not (out / FALLBACK_LOSSES).exists()


def test_run_that_ends_with_a_locked_loss_log_opens(tiny, tmp_path, locked_losses):
    out = csslib.train(**tiny | {"task": "3-1"}, out=tmp_path / "run").path
    assert set(csslib.open_run(out).verify().losses.step) == {0, 1}
    assert set(csslib.train(**tiny, out=out, overwrite=True, last_step=0).losses.step) == {0}
