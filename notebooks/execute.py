"""Re-execute notebooks in place, and redraw the README's figures: python notebooks/execute.py [NOTEBOOK ...]

What GitHub cannot show, and what depends on the machine, is stripped from the outputs.
"""

import os
import re
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
PROGRESS = re.compile(
    r"^(\[.*\] )?(step \d+( \w+: \d+/\d+, .* left| finished in .*| is taken from .*)"
    r"|Training finished in .*|IoU by class: .*|Warning: the IoU is below .*"  # logged only if the run is not cached
    r"|Loaded .* retrains it\.|Resuming .* in step \d+\.|Waiting for another process.*|Training on the .*PU.*)\n",
    re.MULTILINE,
)


def execute(path):
    notebook = nbformat.read(path, 4)
    client = NotebookClient(notebook, record_timing=False, store_widget_state=False, coalesce_streams=True)
    client.execute(cwd=path.parent, env=os.environ | {"CSSLIB_FIGURES": str(ROOT / "figures")})
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        for output in cell.outputs:
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
            if "text" in output:
                output.text = PROGRESS.sub("", output.text)
        cell.outputs = [output for output in cell.outputs if output.get("text") != ""]
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(ROOT.glob("notebooks/*.ipynb"))):
        started = time.monotonic()
        execute(path.resolve())
        print(f"{path.name}: {time.monotonic() - started:.0f} s", flush=True)
