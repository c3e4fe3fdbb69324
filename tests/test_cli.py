import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import csslib
from csslib.cli import main


def test_help_loads_no_torch():
    code = (
        "import sys, csslib.cli as c; c.build_parser(c.Config.model_fields).format_help(); exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_check_loads_no_torch_and_supports_ascii_output(write_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = ["check", str(write_dataset({1: (1, "café")}, 3)), "--sheet", str(tmp_path / "sheet")]
    code = f"import sys, csslib.cli as c; exit(c.main({command}) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0 and (tmp_path / "sheet.png").exists()


def test_a_successful_command_writes_no_stderr(trained, tiny):
    command = [sys.executable, "-m", "csslib", "evaluate", trained.path, "--data", tiny["data"]]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


def test_training_loads_nothing_from_jupyter():
    assert (
        subprocess.run(
            [sys.executable, "-c", "import sys, csslib.protocol; sys.exit('IPython' in sys.modules)"]
        ).returncode
        == 0
    )


def test_train_check_evaluate_and_extend(tiny, flags, write_dataset, tmp_path, capsys):
    run = str(tmp_path / "run")
    assert main(["train", *flags(tiny), "--out", run]) == 0
    assert "Departures from the paper" not in capsys.readouterr().out  # only on the paper's datasets
    steps = csslib.open_run(run).steps
    assert main(["check", tiny["data"], "--task", "2-1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["steps"] == [{name: step[name] for name in ("train_images", "val_images")} for step in steps]
    assert main(["evaluate", run, "--data", tiny["data"], "--step", "1", "--precision", "float32", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {name: result[name] for name in steps[1]} | {"seconds": 0} == steps[1] | {"seconds": 0}
    data = str(write_dataset({5: (1, "cross")}, 5))
    assert (
        main(["extend", run, "--data", data, "--out", run + "2", "--step", "0", "--epochs", "1", "--realign", "2"]) == 0
    )
    extended = csslib.open_run(run + "2")
    assert "cross" in extended.extension_report() and extended.extension_report() in capsys.readouterr().out
    assert len(extended.steps) == 2


@pytest.mark.parametrize("tile", ["auto", 48])
def test_a_dry_run_writes_nothing(tiny, flags, tmp_path, capsys, tile):
    assert main(["train", *flags(tiny | {"tile": tile}), "--dry-run", "--out", str(tmp_path / "run")]) == 0
    assert "Estimated time" in capsys.readouterr().out and not (tmp_path / "run").exists()


def test_predict_writes_masks_and_never_replaces_user_files(tiny, trained, tmp_path, capsys, snapshot):
    images = shutil.copytree(Path(tiny["data"]) / "images", tmp_path / "photos")
    command = ["predict", str(trained.path), str(images), "--out"]
    assert main([*command, str(tmp_path / "out")]) == 0
    for stem, mask in csslib.load(trained).predict(images).items():
        written = Image.open(tmp_path / "out" / f"{stem}.png")
        assert (
            written.mode == "P"
            and np.array_equal(written, mask)
            and (tmp_path / "out" / "overlays" / f"{stem}.jpg").exists()
        )
    before = snapshot(images)
    assert main([*command, str(images)]) == 2 and snapshot(images) == before
    (images / "0 broken.jpg").write_text("not a image")
    assert main([*command, str(tmp_path / "out")]) == 2
    assert "1 of 21 images could not be predicted" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --metod mib --out x", "Did you mean 'method'"),
        ("train --task 15_1 --out x", "such as 15-1"),
        ("train --data nowhere --out x", "nowhere"),
        ("train", "--out"),
        ("check nowhere --json", "nowhere"),
        ("evaluate nowhere --data shapes --json", "not a run directory"),
        ("predict nowhere a.jpg --out x --seed 1", "does not take"),
        ("export nowhere --out model.txt", ".onnx"),
    ],
)
def test_a_user_error_exits_with_2_and_one_message(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and message in printed.err and not list(tmp_path.iterdir())
