"""A damaged, missing or swapped file is named."""

import re
import shutil

import pytest

import csslib
from csslib.errors import UserError
from csslib.runs.files import read_tensors, write_tensors


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained.path, tmp_path / "run")


def flip_bit(file):
    """The lowest bit of a late digit, or of a late byte of the weights: the file still parses."""
    data = bytearray(file.read_bytes())
    digits = [match.start() for match in re.finditer(rb"(?<=\d)\d", data)]
    data[-99 if file.suffix == ".safetensors" else digits[len(digits) // 2]] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "results.json",
        "losses.csv",
        "step_0/model.safetensors",
        "step_2/memory.safetensors",
        "step_1/photos.json",
    ],
)
def test_flipped_bit_raises_an_error_that_names_the_file(copy, name):
    flip_bit(copy / name)
    with pytest.raises(UserError, match=re.escape(f"{copy / name} is damaged")):
        csslib.open_run(copy)


def test_model_file_has_its_own_checksum_and_other_steps_still_load(copy, tmp_path):
    flip_bit(copy / "step_0" / "model.safetensors")
    with pytest.raises(UserError, match="does not match its checksum"):
        csslib.load(shutil.copy(copy / "step_0" / "model.safetensors", tmp_path))
    assert len(csslib.load(copy).classes) == 5


def test_files_of_another_run_are_detected(tiny, copy, write_dataset, tmp_path):
    other = csslib.train(**tiny, last_step=0, out=tmp_path / "other").path
    shutil.copy(other / "step_0" / "memory.safetensors", copy / "step_0")
    with pytest.raises(UserError, match="memory.safetensors is damaged, or another run's"):
        csslib.extend(copy, write_dataset({5: (1, "cross")}, 5), tmp_path / "more", step=0)
    assert not (tmp_path / "more").exists()
    tensors, _ = read_tensors(other / "step_0" / "model.safetensors")
    write_tensors(other / "checkpoint.safetensors", tensors, step=1, run="another")
    with pytest.raises(UserError, match="checkpoint.safetensors belongs to another run"):
        csslib.train(**tiny, out=other)


def test_run_with_a_missing_model_does_not_load(tiny, copy):
    (copy / "step_2" / "model.safetensors").unlink()
    with pytest.raises(UserError, match="model.safetensors is missing"):
        csslib.train(**tiny | {"iterations": 60, "later_iterations": 4}, out=copy)
