"""Is a model as sure as it is right? Fit its temperature on half of the validation images, and check on the others.

python tests/benchmarks/calibration.py RUN DATA PHOTOS [STEP ...]

The temperature is fitted on the first of the steps and kept for the rest, as `extend` keeps it.
"""

import sys
from dataclasses import replace

import numpy as np

from csslib.config import validate
from csslib.data.scenario import filter_by_classes
from csslib.inference.calibration import PixelSample
from csslib.inference.evaluation import compute_confusion_matrix, map_outputs_to_labels
from csslib.runs.run import read_run
from csslib.tools.evaluate import select_evaluation_samples


def sample_pixels(model, data):
    pixels = PixelSample(model, len(data), map_outputs_to_labels(model, data))
    compute_confusion_matrix(
        model, data, validate({}), True, lambda index, strip, truth, _: pixels.add(index, strip, truth)
    )
    return pixels


def format_reliability(pixels, temperature):
    confidence, right = (values.numpy() for values in pixels.compute_outcomes(temperature))
    near = [abs(confidence - level) < 0.05 for level in (0.5, 0.7, 0.9)] + [confidence >= 0.95]
    bins = (confidence * 10).astype(int).clip(max=9)
    error = np.abs(np.bincount(bins, confidence - right)).sum() / len(bins)
    pairs = (f"{100 * confidence[each].mean():.0f}: {100 * right[each].mean():.0f}" for each in near if each.any())
    return f"T={temperature:.3f}  given: right  {',  '.join(pairs)}  mean gap {100 * error:.1f}"


def main(run, data, images, *steps):
    run, temperature = read_run(run), None
    for step in map(int, steps or [0]):
        model = run.model(step)
        model.temperature = model.network.default_temperature
        val = select_evaluation_samples(run, validate({"data": data}), model.outputs)[0]
        every = sorted(val.samples, key=lambda one: one.photo_digest)[: int(images)]
        fitted, shown = (replace(val, samples=filter_by_classes(every[i::2], list(val.outputs))) for i in (0, 1))
        temperature = temperature or sample_pixels(model, fitted).fit_temperature()
        pixels = sample_pixels(model, shown)
        print(f"{run.path.name}, step {step}, {len(shown)} photos")
        print("  usual ", format_reliability(pixels, model.temperature))
        print("  fitted", format_reliability(pixels, temperature), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
