"""`notebook.parameters`, on the history that a kernel keeps of the notebooks' own cells."""

from pathlib import Path

import nbformat
import pytest

from csslib import notebook
from csslib.errors import UserError

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
CELL = 'data = "shapes"  # or a directory\nmethod = "mib"  # its name\nseed = 3\nout = None\n'


def run_cells(*cells, allowed=None):
    namespace = {"In": ["", *cells]}
    for cell in cells:
        exec(cell, namespace)
    return notebook.parameters(namespace, allowed), namespace


@pytest.mark.parametrize(
    "cells", [[CELL.replace("method", "methd")], [CELL, CELL + "methd = 1"], [CELL, "# Parameters\nmethd = 1"]]
)
def test_misspelled_name_is_rejected_until_it_is_fixed(cells):
    with pytest.raises(UserError, match="'methd'. Did you mean 'method'"):
        run_cells(*cells)
    assert run_cells(*cells, CELL)[0] == {"data": "shapes", "method": "mib", "seed": 3}


@pytest.mark.parametrize("now", [CELL.replace("seed = 3\n", ""), 'method = "mib"  # its name'])
def test_deleted_parameter_is_reset(now):
    settings, namespace = run_cells(CELL, "lr = 0.5", now)
    assert settings["method"] == "mib" and not settings.keys() & {"seed", "lr"} and namespace["seed"] is None


def test_other_cells_and_helpers_are_no_parameters():
    first = f'from pathlib import Path\nroot = Path("a")\n{CELL}base = root / "b"'
    settings, _ = run_cells(
        first, "x = 1", "for seed in range(9): size = seed", "# Parameters\nmethod = 'plop'", "lr = 0.5"
    )
    assert settings == {"data": "shapes", "method": "plop", "seed": 3, "base": Path("a/b"), "lr": 0.5}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_later_cell_of_a_notebook_is_taken_for_its_parameters(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    for first in (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])):
        namespace = {"In": [cell.source for cell in cells]}
        exec(first, {}, given := {})
        expected = {name: value for name, value in given.items() if value is not None}
        assert notebook.parameters(namespace | given, given) == expected
