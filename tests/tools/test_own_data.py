"""Notebook 09 on a user's own directory and run."""

import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import csslib

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "09_your_own_data.ipynb"


@pytest.mark.slow
def test_run_all_learns_added_images_and_keeps_directories_of_one_name_apart(
    tiny_for, write_dataset, tmp_path, monkeypatch
):
    run = csslib.train(**tiny_for("ridge", task=None), out=tmp_path / "run")
    crosses = shutil.copytree(write_dataset({5: (1, "cross")}, 3), tmp_path / "a" / "labels")
    dots = shutil.copytree(write_dataset({8: (1, "dots")}, 2), tmp_path / "b" / "labels")
    more = write_dataset({5: (1, "cross")}, 3, seed="b")
    monkeypatch.setenv("CSSLIB_RUNS", str(tmp_path / "cache"))

    def run_all(data):
        for cell in nbformat.read(NOTEBOOK, 4).cells:
            source = cell.source.replace("data = None  # your", f"data = {str(data)!r}  # your")
            if cell.cell_type == "code":
                yield source.replace("run = None  #", f"run = {str(run.path)!r}  #")

    add_images = f"shutil.copy(file, 'first.onnx'); shutil.copytree({str(more)!r}, directory, dirs_exist_ok=True)"
    cells = map(nbformat.v4.new_code_cell, [*run_all(crosses), add_images, *run_all(crosses), *run_all(dots)])
    done = NotebookClient(nbformat.v4.new_notebook(cells=list(cells))).execute(cwd=tmp_path)

    run_paths = {csslib.load(path).classes[5]: path for path in tmp_path.glob("cache/own-data/*/extended")}
    assert run_paths.keys() == {"cross", "dots"} and csslib.open_run(run_paths["cross"]).steps[-1]["train_images"] == 6
    assert (run_paths["cross"].parent / "model.onnx").read_bytes() != (tmp_path / "first.onnx").read_bytes()
    assert str(Path(run_paths["dots"].parent.name, "model.onnx")) in "".join(out.text for out in done.cells[-1].outputs)
