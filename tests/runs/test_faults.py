"""Real processes and files. CSSLIB_KILLS=20 makes the kill test longer."""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from PIL import Image

import csslib
from csslib.errors import UserError
from csslib.runs.files import read_tensors

posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals, limits and users")


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture
def start(flags):
    started = []

    def start(settings):
        command = [sys.executable, "-m", "csslib", "train", *flags(settings)]
        options = {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
        started.append(
            subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@posix
@pytest.mark.slow
def test_sigkill_at_random_times_changes_no_result(tiny, start, tmp_path, snapshot):
    kills, rng, out = int(os.environ.get("CSSLIB_KILLS", 3)), random.Random(0), tmp_path / "killed"
    settings = tiny | {"method": "sgd_kdd_plus", "epochs": 999, "iterations": 30 * kills, "later_iterations": 999}
    for kill in range(kills):
        process, start_time = start(settings | {"out": out}), time.time()

        def was_modified(name, start_time=start_time):
            try:
                return any(file.stat().st_mtime > start_time for file in out.rglob(name))
            except FileNotFoundError:
                return True

        wait_until(lambda: was_modified("losses.csv"), process)
        if kill % 2:
            wait_until(lambda: was_modified("*.safetensors.partial"), process)  # in the middle of a write
        else:
            time.sleep(rng.uniform(0, 0.7))
        process.kill()
        assert process.wait() == -signal.SIGKILL, process.stderr.read()
    assert [start(settings | {"out": directory}).wait() for directory in (out, tmp_path / "uninterrupted")] == [0, 0]
    assert csslib.open_run(out).iou.equals(csslib.open_run(tmp_path / "uninterrupted").iou)
    killed, uninterrupted = snapshot(out), snapshot(tmp_path / "uninterrupted")
    assert killed.keys() == uninterrupted.keys()
    assert all(killed[name] == uninterrupted[name] for name in killed if name.suffix == ".safetensors")


@posix
@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "overrides"),
    [(signal.SIGINT, {"workers": 1}), (signal.SIGTERM, {"workers": 1}), (signal.SIGTERM, {"processes": 2})],
    ids=str,
)
def test_signal_leaves_a_checkpoint_and_no_child_process(tiny, start, tmp_path, signal_number, overrides):
    settings = tiny | {"epochs": 9999, "iterations": 9999, "device": "cpu", "out": tmp_path / "run"}
    process = start(settings | overrides)
    wait_until((tmp_path / "run" / "checkpoint.safetensors").exists, process)
    with pytest.raises(UserError, match="Another process is writing"):
        csslib.train(**settings)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode != 0
    _, alive = psutil.wait_procs(children, timeout=20)
    assert children or sys.platform != "linux" or sys.version_info >= (3, 14)  # where loaders are threads
    assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    assert read_tensors(tmp_path / "run" / "checkpoint.safetensors")[1]["done"] > 0


@posix
def test_full_disk_keeps_what_was_written(tiny, uninterrupted, tmp_path, snapshot):
    import resource

    out, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)
    csslib.train(**tiny, out=out, last_step=0)
    before = snapshot(out / "step_0")
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # writes past this size fail, as on a full disk
    try:
        with pytest.raises(UserError, match="Could not write .*safetensors"):
            csslib.train(**tiny, out=out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(out / "step_0") == before and not list(out.rglob("*.partial"))
    assert csslib.train(**tiny, out=out).iou.equals(uninterrupted.iou)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "step_0/model.safetensors", "results.json", "config.json"])
def test_truncated_file_is_reported_and_nothing_is_overwritten(tiny, tmp_path, snapshot, name):
    out = csslib.train(**tiny, out=tmp_path / "run", last_step=0).path
    content = (out / name if (out / name).exists() else out / "step_0" / "model.safetensors").read_bytes()
    (out / name).write_bytes(content[: len(content) // 2])
    before = snapshot(out)
    with pytest.raises(UserError, match=Path(name).name):
        csslib.train(**tiny, out=out)
    assert snapshot(out) == before


@posix
def test_read_only_directory_loads_but_rejects_training(tiny, trained):
    plan, user = csslib.plan(**tiny | {"iterations": 60, "later_iterations": 4}), os.geteuid()
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(trained.path, Path(directory) / "done")
        for path in (Path(directory), *Path(directory).rglob("*")):
            path.chmod(0o555)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            assert csslib.protocol.run_plan(plan.changed(out=f"{directory}/done")).steps == trained.steps
            with pytest.raises(UserError, match="Could not write to"):
                csslib.protocol.run_plan(plan.changed(out=f"{directory}/new"))
        finally:
            os.seteuid(user)


def test_changed_settings_changed_data_and_unrelated_files_are_rejected(tiny, tmp_path, snapshot):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    settings = tiny | {"data": data, "out": tmp_path / "run"}
    csslib.train(**settings, last_step=0)
    image = next((data / "images").iterdir())
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="its seed is 0, not 1"):
        csslib.train(**settings, seed=1)
    for out in (data, image):
        with pytest.raises(UserError, match="holds other files"):
            csslib.train(**settings | {"out": out})
    assert snapshot(tmp_path) == before
    Image.new("RGB", (96, 96)).save(image)
    with pytest.raises(UserError, match="images, masks or classes differ"):
        csslib.train(**settings)


def test_run_resumes_after_it_and_its_data_move(tiny, uninterrupted, tmp_path):
    csslib.train(**tiny, out=tmp_path / "here", last_step=0)
    moved = {
        "data": shutil.copytree(tiny["data"], tmp_path / "data"),
        "out": (tmp_path / "here").rename(tmp_path / "there"),
    }
    assert csslib.train(**tiny | moved).iou.equals(uninterrupted.iou)


def test_run_that_failed_before_its_first_iteration_accepts_other_settings(tiny, tmp_path):
    with pytest.raises(UserError, match="pretrained"):
        csslib.train(**tiny, backbone="resnet18", pretrained=tmp_path / "missing.safetensors", out=tmp_path / "run")
    assert csslib.train(**tiny, last_step=0, out=tmp_path / "run").settings["backbone"] == "tiny"
