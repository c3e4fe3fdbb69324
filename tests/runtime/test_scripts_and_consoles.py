"""Programs as users of Windows and macOS write and start them."""

import io
import subprocess
import sys

import pytest
import torch

import csslib
from csslib.cli import main
from csslib.metrics import confusion_matrix
from csslib.runtime.progress import log_once

SCRIPT = """
import multiprocessing, sys
import csslib

if {default!r} == "spawn":  # as on Windows and macOS
    import csslib.runtime.workers
    csslib.runtime.workers.sys = type("sys", (), {{"platform": "darwin"}})
sys.stderr.isatty = lambda: True  # for the progress bar
print(len(csslib.train(**{settings!r}).steps), multiprocessing.get_start_method(allow_none=True))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("default", "more"), [(None, {"workers": 2}), ("spawn", {"workers": 2}), ("spawn", {"processes": 2})], ids=str
)
def test_script_needs_no_main_guard_and_its_start_method_stays_unset(tiny, tmp_path, default, more):
    settings = tiny | more | {"device": "cpu", "last_step": 1, "out": str(tmp_path / "run")}
    (tmp_path / "script.py").write_text(SCRIPT.format(default=default, settings=settings), encoding="utf-8")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, timeout=600)
    assert done.stdout.split() == [b"2", b"None"], done.stderr


def test_help_and_any_class_name_print_under_cp1252(tiny, flags, write_dataset, tmp_path, monkeypatch):
    def printed(*command):
        monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        with pytest.raises(SystemExit, match="0"):
            sys.exit(main(command))
        return stream.buffer.getvalue().decode("cp1252")

    assert "--distance" in printed("train", "--help")
    data, run = str(write_dataset({1: (1, "猫"), 2: (2, "кот"), 3: (3, "c")})), str(tmp_path / "run")
    assert "The run is in" in printed("train", *flags(tiny | {"data": data, "out": run}))
    assert "\\u732b" in printed("evaluate", run, "--data", data)


def test_training_logs_its_device(tiny, tmp_path, caplog):
    log_once.cache_clear()
    csslib.train(**tiny, device="cpu", out=tmp_path / "run", last_step=0)
    assert "Training on the CPU." in caplog.text


def test_processes_are_rejected_before_anything_is_overwritten(tiny, tmp_path, snapshot, monkeypatch):
    out = csslib.train(**tiny, out=tmp_path / "run", last_step=0).path
    before, plan = snapshot(out), csslib.plan(**tiny, out=out, processes=2, overwrite=True)
    monkeypatch.setattr("csslib.runtime.launch.sys", type("sys", (), {"platform": "win32"}))
    with pytest.raises(csslib.UserError, match="On Windows"):
        csslib.protocol.run_plan(plan)
    assert snapshot(out) == before


def test_pixels_are_counted_without_histc(monkeypatch):
    monkeypatch.delattr(torch, "histc")  # on an Apple GPU it takes pixels × bins of memory
    predicted, truth = torch.tensor([[0, 1, 1], [0, 1, 1]]).short(), torch.tensor([[0, 0, 1], [-1, -1, 1]]).short()
    assert confusion_matrix(predicted, truth, 2).tolist() == [[1, 1], [0, 2]]
