"""A chain of extends stores each tensor once, and every run in it is complete on its own."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import csslib
from csslib.errors import UserError
from csslib.runs import files
from csslib.runs.files import link_or_copy, read_tensors, write_json, write_tensors

IMAGE = Path(__file__).parents[1] / "fixtures" / "format_1" / "photo.png"
SETTINGS = {"method": "ridge", "backbone": "tiny", "preset": "demo", "size": 32}


def count_disk_bytes(*directories):
    stats = [path.stat() for directory in directories for path in directory.rglob("*.safetensors")]
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


@pytest.fixture(autouse=True)
def share_small_tensors(monkeypatch):
    monkeypatch.setattr(files, "MIN_SHARED_BYTES", 1000)  # the tiny backbone is below the real threshold


@pytest.fixture
def build_chain(tiny, write_dataset, tmp_path):
    def build():
        runs = [csslib.train(data=tiny["data"], **SETTINGS, out=tmp_path / "0")]
        for index, shape in enumerate((5, 7), 1):
            runs.append(csslib.extend(runs[-1], write_dataset({shape: (1, f"new {index}")}, 1), tmp_path / str(index)))
        return runs

    return build


def test_each_extend_stores_only_its_changed_tensors(build_chain):
    first, _, last = runs = build_chain()
    model_bytes = first.get_model_file().stat().st_size
    memory_bytes = sum((last.path / f"step_{step}" / "memory.safetensors").stat().st_size for step in range(3))
    assert count_disk_bytes(*(run.path for run in runs)) < 1.2 * model_bytes + memory_bytes
    with safe_open(last.get_model_file(), "pt") as file:
        assert not [name for name in file.keys() if name.startswith("encoder.")]  # noqa: SIM118


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_run_survives_moving_and_the_loss_of_its_ancestors(
    build_chain, tiny, write_dataset, tmp_path, monkeypatch, has_hard_links
):
    def refuse_link(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse_link)
    first, second, last = build_chain()
    assert last.get_model_file(0).samefile(first.get_model_file()) == has_hard_links
    expected = [csslib.load(last, step).probabilities(IMAGE) for step in range(3)]
    csslib.train(data=tiny["data"], **SETTINGS, seed=1, out=first.path, overwrite=True)
    shutil.rmtree(second.path)
    moved = csslib.open_run(shutil.copytree(last.path, tmp_path / "elsewhere" / "run"))
    shutil.rmtree(last.path)
    for step in range(3):
        assert np.array_equal(csslib.load(moved, step).probabilities(IMAGE), expected[step])
    child = csslib.extend(moved, write_dataset({8: (1, "more")}, 1), tmp_path / "more")
    assert len(csslib.load(child).classes) == 8


def test_extended_model_file_loads_in_its_run_or_after_save_model(build_chain, tmp_path):
    run = build_chain()[-1]
    expected = csslib.load(run).probabilities(IMAGE)
    assert np.array_equal(csslib.load(run.get_model_file()).probabilities(IMAGE), expected)
    (tmp_path / "a" / "b").mkdir(parents=True)
    with pytest.raises(UserError, match="shares tensors with step 0.*save_model"):
        csslib.load(shutil.copy(run.get_model_file(), tmp_path / "a" / "b"))
    saved = run.save_model(tmp_path / "a" / "b" / "standalone.safetensors")
    assert np.array_equal(csslib.load(saved).probabilities(IMAGE), expected)
    with pytest.raises(UserError, match="already exists"):
        run.save_model(saved)


def test_every_step_of_train_loads_on_its_own(tiny, tmp_path):
    run = csslib.train(data=tiny["data"], task="2-1", **SETTINGS, out=tmp_path / "run")
    file = shutil.copy(run.get_model_file(1), tmp_path)
    assert csslib.load(file).classes == {0: "background", 1: "disc", 2: "square", 3: "triangle"}
    with pytest.raises(UserError, match="holds one model"):
        csslib.load(file, step=7)


def test_references_are_exact_and_verified(tmp_path):
    paths = [tmp_path / f"step_{step}" / "memory.safetensors" for step in range(3)]
    constant = torch.full((300,), torch.nan)
    steps = [
        {"constant": constant, "sign": torch.zeros(300), "dtype": torch.zeros(300), "shape": torch.zeros(2, 150)},
        {"constant": constant, "sign": -torch.zeros(300), "dtype": torch.zeros(300).int(), "shape": torch.zeros(300)},
    ]
    for step, tensors in enumerate([*steps, steps[1]]):
        write_tensors(paths[step], tensors, step - 1 if step else None)
        actual = read_tensors(paths[step])[0]
        torch.testing.assert_close(actual, tensors, rtol=0, atol=0, equal_nan=True)
        assert actual["sign"].signbit().all() == bool(step)
    assert paths[2].stat().st_size < 1000
    write_tensors(paths[0], {"constant": torch.zeros(300)})
    with pytest.raises(UserError, match="step_0.*does not match its checksum"):
        read_tensors(paths[2])
    write_tensors(paths[2], {}, shared={"constant": "../elsewhere"})
    with pytest.raises(UserError, match="step indices"):
        read_tensors(paths[2])


def test_leftover_temporary_link_is_never_written_through(tmp_path):
    source = tmp_path / "parent.json"
    source.write_text("parent")
    link_or_copy(source, tmp_path / "child.json.partial")  # as a killed process leaves it
    write_json(tmp_path / "child.json", {"format": files.FORMAT})
    assert source.read_text() == "parent"
