"""What corrections do to a model, class by class: python tests/benchmarks/corrections.py RUN [--sheet FILE]

RUN has learned task 4-1 of `underwater`. Every third validation image may be corrected, and the others are scored.
"""

import argparse
import logging
import shutil
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import csslib
from csslib.data.transforms import image_to_tensor, resize_images
from csslib.inference.sliding_window import predict_outputs
from csslib.metrics import class_iou, confusion_matrix
from csslib.model.upsampling import upsample
from csslib.runtime.progress import log

CORRECTED = ["reef", "sea floor", "fish", "wreck", "diver"]
REPEATS = 20
MACHINE = {"device": "cpu", "precision": "float32"}
DATASET = csslib.plan(data="underwater").dataset
IDS = {name: class_id for class_id, name in DATASET.classes.items()}
SOURCES = DATASET.val[::3]
HELD_OUT = [sample for sample in DATASET.val if sample not in SOURCES]
NUMBERS = count()


def extend_with(run, sample, mask, name, scratch, step=None):
    """Extend `run` from one image, whose `mask` has 1 for the class `name`, 0 for background and 255 for unlabeled."""
    root = scratch / str(next(NUMBERS))
    for part, image in (("images", sample.photo()), ("masks", Image.fromarray(mask.astype(np.uint8)))):
        (root / "data" / part).mkdir(parents=True)
        image.save(root / "data" / part / "image.png")
    (root / "data" / "classes.csv").write_text(f"0,background\n1,{name}\n")
    return csslib.extend(run, root / "data", root / "run", step=step, **MACHINE)


def make_strokes(sample, predicted, name):
    """Horizontal bands, on a fifth of the rows, over the pixels of the class that `predicted` misses."""
    truth = sample.mask()
    in_band = (np.arange(len(truth)) * 40 // len(truth) % 5 == 2)[:, None]
    return np.where((truth == IDS[name]) & (predicted != IDS[name]) & in_band, 1, 255)


def make_mask(sample, name):
    """A whole mask in which only this class is labeled."""
    return np.where(sample.mask() < 0, 255, sample.mask() == IDS[name])


def select_sources(name):
    return [sample for sample in SOURCES if sample.pixels.get(IDS[name], 0) > 0.01 * sum(sample.pixels.values())]


@torch.no_grad()
def score_held_out(models):
    """Yield each held-out image's labels and every model's scores. The models differ only in their heads."""
    network = models[0].network
    for sample in HELD_OUT:
        image = resize_images(image_to_tensor(sample.photo()), [network.architecture.size] * 2)
        features = network.encode(image).float()
        yield torch.from_numpy(sample.mask()), [model.network.score(features, image)[0] for model in models]


def correct_repeatedly(run, name, use_strokes, scratch):
    """Return the model after one-image corrections, each of the last one's result."""
    start = run
    for sample in select_sources(name)[:REPEATS]:
        mask = make_mask(sample, name)
        if use_strokes:
            mask = make_strokes(sample, csslib.load(run, **MACHINE).predict(sample.photo()), name)
        if (mask == 1).any():
            previous, run = run, extend_with(run, sample, mask, name, scratch)
            if previous is not start:
                shutil.rmtree(previous.path)
    return csslib.load(run, **MACHINE)


def measure_corrections(run, scratch, sheet_path):
    models = {"before": csslib.load(run, **MACHINE)}
    predictions = models["before"].predict([sample.photo() for sample in SOURCES])
    palette = np.random.default_rng(1).integers(0, 256, (256, 3), np.uint8)
    rows = []
    for name in CORRECTED:
        pairs = zip(SOURCES, predictions, strict=True)
        sample, predicted = max(pairs, key=lambda pair: ((pair[0].mask() == IDS[name]) & (pair[1] != IDS[name])).sum())
        strokes = make_strokes(sample, predicted, name)
        models[name] = csslib.load(extend_with(run, sample, strokes, name, scratch), **MACHINE)
        corrected = models[name].predict(sample.photo())
        print(f"{name}: {100 * (corrected[strokes == 1] == IDS[name]).mean():.0f}% of the stroke pixels are right")
        painted = np.where(strokes[..., None] == 1, 255, np.array(sample.photo())).astype(np.uint8)
        rows.append(np.hstack([painted, palette[sample.mask()], palette[predicted], palette[corrected]]))
    if sheet_path:
        Image.fromarray(np.vstack(rows)).save(sheet_path)
    repeats = len(select_sources("fish")[:REPEATS])
    models[f"{repeats} masks of fish"] = correct_repeatedly(run, "fish", False, scratch)
    models[f"{repeats} images with strokes of fish"] = correct_repeatedly(run, "fish", True, scratch)

    num_classes = len(IDS)
    counts = torch.zeros(len(models), num_classes, num_classes, dtype=torch.int64)
    for truth, scores in score_held_out(list(models.values())):
        counts += torch.stack(
            [confusion_matrix(predict_outputs(each, truth.shape), truth, num_classes) for each in scores]
        )
    before, *after = (np.array(class_iou(each.numpy()), float) for each in counts)
    print(f"IoU of {', '.join(IDS)} on {len(HELD_OUT)} images: {before.round(1)}")
    for label, iou in zip(list(models)[1:], after, strict=True):
        print(f"  {label}: worst {(iou - before).min():+.1f} of {(iou - before).round(1)}")


def measure_confidence(run, scratch):
    """Add `diver` to step 0 from one image, three times, and pool the pixels that are predicted as it."""
    runs = [extend_with(run, one, make_mask(one, "diver"), "diver", scratch, 0) for one in select_sources("diver")[:3]]
    models = [csslib.load(extended, **MACHINE) for extended in runs]
    confidences = []
    outcomes = []
    for truth, scores in score_held_out(models):
        for model, model_scores in zip(models, scores, strict=True):
            highest, outputs = model.compute_probabilities(upsample(model_scores, truth.shape)).max(0)
            is_diver = (outputs == len(model_scores) - 1) & (truth >= 0)
            confidences.append(highest[is_diver])
            outcomes.append(truth[is_diver] == IDS["diver"])
    confidence = 100 * torch.cat(confidences)
    accuracy = 100 * torch.cat(outcomes).float()
    print(f"diver from one image: mean confidence {confidence.mean():.0f}, accuracy {accuracy.mean():.0f}")
    for level in (50, 70, 90):
        is_near = (confidence - level).abs() < 5
        print(f"  given {level}%: right {accuracy[is_near].mean():.0f}% ({is_near.float().mean():.1%} of its pixels)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--sheet", help="an image file for the strokes, the truth, and the masks before and after")
    arguments = parser.parse_args()
    log.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        measure_corrections(csslib.open_run(arguments.run), Path(directory), arguments.sheet)
        measure_confidence(arguments.run, Path(directory))
