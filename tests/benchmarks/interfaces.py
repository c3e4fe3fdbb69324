"""Time each tool from the command line, from Python and in its notebook, at a typical size and at ten times it.

    python tests/benchmarks/interfaces.py [--tiny] [COMMAND ...]

The model is a default `ridge` one, fitted to a few of the packaged underwater images. The command line's times include
its start. Python's follow the imports, with no photo cached. A notebook is run whole by papermill, with its
kernel's start and its pictures. `--tiny` only shows that the rows run.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import polygons
from PIL import Image

import csslib
from csslib.data.sources import UNDERWATER
from csslib.runtime.caches import get_shared_caches
from csslib.tools.predict import write_predictions

NAMES = (UNDERWATER / "classes.txt").read_text().splitlines()
TILE = 336
NOTEBOOKS = {"train": "05_run_protocol.ipynb", "extend": "09_your_own_data.ipynb"}


def write_dataset(directory, split, image_count, names):
    """Packaged images that show the last of `names`, with the other classes as background."""
    table = np.zeros(256, np.uint8)
    table[[NAMES.index(name) for name in names]] = range(1, len(names) + 1)
    for part in ("images", "masks"):
        (directory / part).mkdir(parents=True)
    for file in sorted((UNDERWATER / split / "images").iterdir()):
        mask = table[np.asarray(Image.open(UNDERWATER / split / "masks" / f"{file.stem}.png"))]
        if image_count and (mask == len(names)).any():
            (directory / "images" / file.name).write_bytes(file.read_bytes())
            Image.fromarray(mask).save(directory / "masks" / f"{file.stem}.png")
            image_count -= 1
    (directory / "classes.txt").write_text("\n".join(["background", *names]))
    return directory


def in_python(command, source, tile=None, **options):
    if command == "train":
        return csslib.train(data=source, **options)
    if command != "predict":
        return getattr(csslib, command)(source, **options)
    model = csslib.load(source)
    model.tile = tile
    names = {"photos": "source", "out": "output_directory", "format": "output_format"}
    return write_predictions(model, **{names.get(name, name): value for name, value in options.items()})


def on_command_line(command, source, **options):
    arguments = [options.pop("photos")] if command == "predict" else ["--json"] * (command == "check")
    for name, value in options.items():
        values = value if isinstance(value, list) else [value]
        arguments += [f"--{name}" if each is True else f"--{name}={each}" for each in values]
    first = f"--data={source}" if command == "train" else source
    subprocess.run([sys.executable, "-m", "csslib", command, first, *arguments], check=True, capture_output=True)


def in_notebook(command, source, **options):
    options["data" if command == "train" else "run"] = source
    notebook = Path(__file__).parents[2] / "notebooks" / NOTEBOOKS[command]
    parameters = [text for name, value in options.items() for text in ("-p", name, str(value))]
    subprocess.run([sys.executable, "-m", "papermill", notebook, "-", *parameters], check=True, capture_output=True)


def jobs(run, work, scale, base_count, settings):
    """{row: (command, its first argument, its options)}. An `out` is the suffix of a new path."""
    first = write_dataset(work / "first", "train", 2 * base_count * scale, ["diver", "reef"])
    new = write_dataset(work / "new", "train", base_count * scale, ["fish"])
    known = write_dataset(work / "known", "val", 2 * scale, ["reef"])
    few = write_dataset(work / "few", "val", scale, ["reef"]) / "images"
    (drawn := work / "polygons").mkdir()
    polygons.write(140 * base_count * scale, drawn)
    large = work / "large.jpg"
    Image.open(next(few.iterdir())).resize((TILE * 7 // 8 * 2 * scale + TILE // 8, TILE)).save(large)
    rows = {
        f"train, {2 * base_count} photos": ("train", first, settings | {"out": ""}),
        f"extend, {base_count} photos": ("extend", run, {"data": new, "out": ""}),
        "evaluate, 2 photos": ("evaluate", run, {"data": known}),
        "predict, 1 photo": ("predict", run, {"photos": few, "out": ""}),
        "predict --confidence, 1 photo": ("predict", run, {"photos": few, "confidence": True, "out": ""}),
        "predict --format coco, 1 photo": ("predict", run, {"photos": few, "format": "coco", "out": ""}),
        "predict, 2 tiles": ("predict", run, {"photos": large, "tile": TILE, "out": ""}),
        f"check, {140 * base_count} polygons": ("check", drawn, {}),
    }
    if scale == 1:  # these read no images, and have one size for a given model
        rows["edit"] = ("edit", run, {"remove": ["diver"], "out": ""})
        rows["export"] = ("export", run, {"out": ".onnx"})
    return rows


def main(tiny, commands):
    logging.getLogger("csslib").setLevel(logging.WARNING)
    base_count, table, numbers = 2 if tiny else 5, {}, count()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        data = write_dataset(work / "first", "train", 8, ["reef", "diver"])
        settings = {"method": "ridge"} | ({"preset": "demo"} if tiny else {})
        run = csslib.train(data=data, out=work / "run", **settings).path
        for scale in (1,) if tiny else (1, 10):
            for row, (command, source, options) in jobs(run, work / f"x{scale}", scale, base_count, settings).items():
                calls = {"command line": on_command_line, "Python": in_python}
                calls |= {"notebook": in_notebook} if command in NOTEBOOKS else {}
                for name, call in calls.items() if command in (commands or [command]) else ():
                    out = {"out": work / f"out{next(numbers)}{options['out']}"} if "out" in options else {}
                    get_shared_caches().images.clear()
                    get_shared_caches().prefixes.clear()
                    started = time.perf_counter()
                    call(command, source, **options | out)
                    table.setdefault(f"{name} ×{scale}, s", {})[row] = seconds = time.perf_counter() - started
                    print(f"{row}, {name} ×{scale}: {seconds:.1f} s", file=sys.stderr)
    print(pd.DataFrame(table).to_string(float_format="{:.1f}".format, na_rep=""))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("commands", nargs="*", help="time only these")
    main(**vars(parser.parse_args()))
