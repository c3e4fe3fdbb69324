"""nbval runs every notebook once, with its solutions; and its committed outputs and its parameters are checked."""

import ast
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import papermill
import psutil
import pytest
from nbclient import NotebookClient

import csslib
from csslib import results
from csslib.methods import METHODS

DIRECTORY = Path(__file__).parents[1] / "notebooks"
NUMBERS = sorted(path.name[:2] for path in DIRECTORY.glob("*.ipynb"))
COURSE = ["01", "02", "03", "04"]
# Notebooks that share cached runs execute in order on one worker, under `--dist loadgroup`.
CACHE_GROUPS = dict.fromkeys([*COURSE, "05"], "course") | dict.fromkeys(["09", "10"], "own-data")


def get_path(number):
    return next(DIRECTORY.glob(f"{number}_*.ipynb"))


def read_with_solutions(number):
    """Return the notebook with each exercise's solution appended as a code cell, tagged "solution"."""
    notebook = nbformat.read(get_path(number), 4)
    exercises = [cell.source for cell in notebook.cells if "exercise" in cell.metadata.get("tags", [])]
    for code in re.findall(r"(?s)```python\n(.*?)```", "\n".join(exercises)):
        notebook.cells.append(nbformat.v4.new_code_cell(code, metadata={"tags": ["solution"]}))
    return notebook


def execute_in_process(number, **parameters):
    """Run the cells and solutions without the cost of a kernel, and render each figure that a cell ends with."""
    namespace = {"__name__": "__main__"}
    for cell in read_with_solutions(number).cells:
        if cell.cell_type == "code":
            tree = ast.parse(cell.source)
            last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
            exec(compile(tree, f"notebook {number}", "exec"), namespace)
            getattr(eval(ast.unparse(last), namespace), "_repr_png_", str)()
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    "number",
    [pytest.param(number, marks=pytest.mark.xdist_group(CACHE_GROUPS.get(number, number))) for number in NUMBERS],
)
def test_nbval_runs_the_notebook_with_its_solutions(number, tmp_path):
    path = tmp_path / get_path(number).name
    nbformat.write(read_with_solutions(number), path)
    command = [sys.executable, "-m", "pytest", "-q", "--nbval-lax", "--nbval-current-env", path.name]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.xdist_group("course")
def test_the_demo_finds_divers_and_robots_and_keeps_the_background():
    """The course's notebooks have cached this run."""
    iou = csslib.train(data="underwater").steps[-1]["iou"]
    assert iou["diver"] > 60 and iou["robot"] > 40 and iou["background"] > 80


@pytest.mark.slow
def test_the_course_runs_on_shapes_without_a_download(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for number in COURSE:
        execute_in_process(number, data="shapes", task="7-1", iterations=100, later_iterations=2)


@pytest.mark.slow
def test_notebooks_06_and_07_never_replace_a_table_of_the_other_or_of_the_user(tiny_for, tmp_path, capsys):
    csslib.sweep(**tiny_for("mib", task="3-1", later_lr=[0.01, 0.02]), out=tmp_path / "sweep")
    output_directory = tmp_path / "tables"
    for number in ("06", "07"):
        execute_in_process(number, runs=str(tmp_path / "sweep"), out=str(output_directory))
    files = list(output_directory.glob("*.csv"))
    printed = capsys.readouterr().out
    execute_in_process("07", out=str(output_directory))
    assert len(files) == 2
    for file in files:
        labels = [row.split(",")[0] for row in file.read_text(encoding="utf-8").splitlines()[1:]]
        assert sorted(labels) == ["mib (later_lr=0.01)", "mib (later_lr=0.02)"] and str(file) in printed


@pytest.mark.parametrize("number", NUMBERS)
def test_committed_outputs_are_complete_and_portable(number):
    notebook = nbformat.read(get_path(number), 4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in code_cells for output in cell.outputs]
    assert get_path(number).stat().st_size < 1_500_000 and "widgets" not in notebook.metadata
    assert [cell.execution_count for cell in code_cells] == list(range(1, len(code_cells) + 1))
    assert not any(output.output_type == "error" or output.get("name") == "stderr" for output in outputs)
    assert not re.search(r"widget-view|(?i:>nan<)", json.dumps(outputs))
    text = "".join(output.get("text", "") + output.get("data", {}).get("text/plain", "") for output in outputs)
    assert not re.search(r"(^|\s)/\w+/|[A-Z]:\\|Warning", text)


@pytest.mark.parametrize("number", NUMBERS)
def test_every_solution_is_collapsed_and_has_an_output(number):
    for cell in read_with_solutions(number).cells:
        if "exercise" in cell.metadata.get("tags", []):
            question, tag, _ = cell.source.partition("<details>")
            assert tag and "```python" not in question
        if "solution" in cell.metadata.get("tags", []):
            assert "print(" in cell.source or isinstance(ast.parse(cell.source).body[-1], ast.Expr), cell.source


def test_every_built_in_method_is_in_the_field_guide():
    built_in = {name for name, method in METHODS.items() if method.is_built_in()}
    assert set(re.findall(r"### (\w+)", get_path("11").read_text(encoding="utf-8"))) == built_in


def test_the_underwater_studies_were_measured_on_the_packaged_data():
    records = results.measured("leaderboard_underwater", "underwater_ablations", "underwater_remedies")
    assert {record["conditions"]["data"] for record in records} == {csslib.plan(data="underwater").dataset.fingerprint}


@pytest.mark.slow
def test_a_misspelled_parameter_fails_before_training(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'method'") as raised:
        papermill.execute_notebook(
            get_path("05"), tmp_path / "out.ipynb", {"metod": "mib", "out": str(tmp_path / "run")}, progress_bar=False
        )
    assert raised.value.traceback == [raised.value.evalue] and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_papermill_takes_text_and_lists_and_shows_each_run(tiny, tmp_path):
    parameters = tiny | {
        "method": "mib,sgd_kdd",
        "kernels": "(2,2,2)",
        "rc": "false",
        "lr": "1e-2",
        "out": str(tmp_path / "runs"),
    }
    executed = papermill.execute_notebook(get_path("05"), tmp_path / "out.ipynb", parameters, progress_bar=False)
    runs = [csslib.open_run(path) for path in sorted((tmp_path / "runs").glob("*-2-1-*"))]
    assert [(run.settings["method"], run.settings.get("kernels"), len(run.steps)) for run in runs] == [
        ("mib", None, 3),
        ("sgd_kdd", [2, 2, 2], 3),
    ]
    for run in runs:
        assert f"[method={run.settings['method']}] step 2 finished" in json.dumps(executed)
        assert (run.path / "figures" / "predictions.png").is_file()


@pytest.mark.slow
def test_interrupting_the_kernel_leaves_a_checkpoint_and_no_worker(tiny, tmp_path):
    settings = tiny | {"epochs": 9999, "iterations": 9999, "workers": 1, "out": str(tmp_path / "run")}
    cells = [
        f"import csslib, os\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n"
        f"csslib.train(**{settings!r})",
        "import multiprocessing\nprint(len(multiprocessing.active_children()))",
        f"csslib.train(**{settings | {'workers': 0, 'seed': 1}!r})",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(NotebookClient(notebook, allow_errors=True, timeout=120).execute)
        while not (tmp_path / "run" / "checkpoint.safetensors").exists() and not running.done():
            time.sleep(0.05)
        psutil.Process(int((tmp_path / "pid").read_text())).send_signal(signal.SIGINT)
        interrupted, workers, rerun = (cell.outputs[-1] for cell in running.result().cells)
    assert (interrupted.ename, workers.text) == ("KeyboardInterrupt", "0\n") and "its seed is 0" in rerun.evalue
    assert interrupted.traceback == [f"Stopped {tmp_path / 'run'}. Run it again to resume."]
