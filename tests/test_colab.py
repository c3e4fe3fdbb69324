"""The notebooks' install cell, with a mock of Colab. pip is real, but has two tiny wheels and no index."""

import ast
import os
import re
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PREINSTALLED = {"ipython", "ipywidgets"}  # in every Colab runtime


def read_code_cells(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def read_install_cell(path, package=""):
    return read_code_cells(path)[0].replace('package = ""', f"package = {package!r}")


def parse_names(requirements):
    return {re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-") for requirement in requirements}


def test_each_install_cell_covers_its_notebook_s_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    distributions = packages_distributions()
    for path in NOTEBOOKS:
        namespace = {}
        exec(read_install_cell(path), namespace)  # outside Colab, it only defines names
        installed = parse_names([*project["dependencies"], *PREINSTALLED, *namespace["extras"]])
        code = "\n".join(read_code_cells(path))
        nodes = list(ast.walk(ast.parse(code)))
        modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        for module in {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"csslib"}:
            assert parse_names(distributions[module]) & installed, (path.name, module)
        if "csslib.export(" in code:
            assert parse_names(project["optional-dependencies"]["export"]) <= installed, path.name


def test_the_install_cells_differ_only_in_their_extras():
    assert len({re.sub(r"extras = .*", "", read_install_cell(path)) for path in NOTEBOOKS}) == 1


@pytest.mark.parametrize("package", ["", "csslib"])
def test_it_never_installs_by_name(monkeypatch, package):
    monkeypatch.setitem(sys.modules, "google.colab", Mock())
    monkeypatch.setattr("subprocess.run", run := Mock())
    with pytest.raises(AssertionError, match="`package`"):
        exec(read_install_cell(NOTEBOOKS[0], package), {})
    assert not run.called


@pytest.mark.slow
def test_pip_installs_what_is_given_and_its_error_is_shown(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", colab := Mock())
    (directory := tmp_path / "my drive $a").mkdir()
    for name in ("given", "anywidget"):
        with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    pip = {
        "CONFIG_FILE": os.devnull,
        "NO_INDEX": "1",
        "FIND_LINKS": directory.as_uri(),
        "TARGET": str(tmp_path / "site"),
    }
    for name, value in pip.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    exec(read_install_cell(NOTEBOOKS[0], (directory / "given-1-py3-none-any.whl").as_posix()), {})
    assert {file.name for file in (tmp_path / "site").glob("*.py")} == {"given.py", "anywidget.py"}
    assert colab.output.enable_custom_widget_manager.called
    with pytest.raises(AssertionError, match="missing"):
        exec(read_install_cell(NOTEBOOKS[0], (tmp_path / "missing").as_posix()), {})
