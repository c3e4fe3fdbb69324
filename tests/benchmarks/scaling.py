"""Time everything but training, at a typical size and at ten times it: python tests/benchmarks/scaling.py

Uses the demo network, so that the library's own costs are not hidden behind a large encoder's.
"""

import logging
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import csslib
from csslib import notebook
from csslib.data.shapes import SyntheticSample
from csslib.inference.evaluation import score_model
from csslib.methods.thresholds import compute_entropy_thresholds
from csslib.runs.serialization import load_step
from csslib.step_training import build_step
from csslib.tools.predict import write_predictions
from csslib.viz import widgets


def seconds(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def write_dataset(directory, count):
    for part in ("images", "masks"):
        (directory / part).mkdir(parents=True)
    for scene in (SyntheticSample(f"bench{index}") for index in range(count)):
        scene.photo().resize((500, 375)).save(directory / "images" / f"{scene.name}.jpg")
        mask = Image.fromarray((scene.mask() == 6).astype(np.uint8))
        mask.resize((500, 375), Image.Resampling.NEAREST).save(directory / "masks" / f"{scene.name}.png")
    (directory / "classes.txt").write_text("background\nstriped disc\n")
    return directory


def slowest_redraw(explorer):
    sliders = [control for control in explorer.controls.values() if hasattr(control, "max")]
    return max(seconds(setattr, slider, "value", value) for slider in sliders for value in (slider.min, slider.max))


def measure_row(run, plan, work, scale):
    directory, model, lesson = write_dataset(work / "data", 100 * scale), run.model(), plan.lessons[1]
    train, val = (replace(data, samples=list(data.samples[:100]) * scale) for data in (lesson.train, lesson.val))
    step = build_step(1, plan.method(plan.config), train, plan.class_map(1), load_step(run.path, 0))
    scenes = notebook.scenes(plan, count=20 * scale)
    output = notebook.network(run)(scenes.photos)
    input_image = SyntheticSample("large").photo().resize((round(1900 * scale**0.5), round(1265 * scale**0.5)))
    quick = {"iterations": 1, "holdout": 0.01, "max_photos": 4, "task": "7-1", "size": 16, "crop": 16}
    return {
        "check, 100 photos": seconds(csslib.check, directory),
        "thresholds, 100 photos": seconds(compute_entropy_thresholds, step),
        "scoring, 100 photos": seconds(score_model, model, val, plan.config),
        "predict to files, 100 photos": seconds(write_predictions, model, directory / "images", work / "masks"),
        "predict, 2.4 megapixels": seconds(model.predict, input_image),
        "extend, 100 photos": seconds(csslib.extend, run, directory, work / "extended"),
        "sweep, 2 one-update runs": seconds(csslib.sweep, seed=list(range(2 * scale)), out=work / "sweep", **quick),
        "threshold widget, 20 scenes": slowest_redraw(widgets.threshold_explorer(scenes, output.logits)),
        "pooling widget": slowest_redraw(widgets.pooling_explorer([stage[:1] for stage in output.stages])),
        "step widget": slowest_redraw(widgets.step_explorer(plan)),
    }


if __name__ == "__main__":
    taken = seconds(subprocess.run, [sys.executable, "-m", "csslib", "--help"], capture_output=True)
    print(f"csslib --help: {taken:.2f} s")
    run, plan = csslib.train(method="finetune", last_step=0), csslib.plan()
    logging.getLogger("csslib").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as work:
        table = pd.DataFrame(
            {f"×{scale}, s": measure_row(run, plan, Path(work) / str(scale), scale) for scale in (1, 10)}
        )
    print(table.round(3))
