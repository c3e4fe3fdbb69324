"""Measure `extend` from a few images, for new classes (the table in docs/your-data.md) and for a known one.

python figures/few_photos.py classes RUN --data $CSSLIB_DATA
python figures/few_photos.py site RUN --data $CSSLIB_DATA

RUN's step 0 is that of task 15-1 on the VOC subset.
"""

import argparse
import logging
import random
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image

import csslib
from csslib.data.scenario import filter_by_classes
from csslib.data.transforms import image_to_tensor, resize_images
from csslib.inference.sliding_window import predict_outputs
from csslib.methods.imprint import ClassifierHead
from csslib.methods.ridge import RidgeHead
from csslib.metrics import class_iou, confusion_matrix
from csslib.runtime.progress import log

DRAWS = 5
CLASSES, PERSON = 21, 15  # in VOC
MACHINE = {"device": "cpu", "precision": "float32"}


def write_directory(root, samples, classes):
    """A user's directory, in which only `classes` are labeled."""
    for part in ("images", "masks"):
        (root / part).mkdir(parents=True)
    for sample in samples:
        mask = sample.mask()
        shutil.copy(sample.pair.photo, root / "images")
        labels = np.where(mask < 0, 255, mask * np.isin(mask, list(classes))).astype(np.uint8)
        Image.fromarray(labels).save(root / "masks" / f"{sample.pair.photo.stem}.png")
    (root / "classes.csv").write_text("".join(f"{id_},{name}\n" for id_, name in classes.items()))
    return root


@torch.no_grad()
def compute_ious(models, samples, relabel=lambda mask: mask):
    """Each model's IoU by class id. They differ in their heads alone, so each image is encoded once."""
    first, counts = models[0].network, torch.zeros(len(models), CLASSES, CLASSES, dtype=torch.int64)
    head_class = RidgeHead if first.architecture.head == "ridge" else ClassifierHead
    heads = [head_class(model.network, {}, len(model.outputs.ids)) for model in models]
    for sample in samples:
        image, truth = (
            resize_images(image_to_tensor(sample.photo()), [first.architecture.size] * 2),
            torch.from_numpy(sample.mask()),
        )
        truth = torch.where(truth < 0, truth, relabel(truth))
        feature_map = first.encode(image, models[0].hardware.caches.get_prefix(first, image))
        features = heads[0].flatten_features(feature_map)
        for own, model, head in zip(counts, models, heads, strict=True):
            outputs = predict_outputs(head.score_features(features, feature_map.shape[2:], image)[0], truth.shape)
            own += confusion_matrix(torch.tensor(model.outputs.ids)[outputs.long()], truth, CLASSES)
    return [class_iou(own.numpy()) for own in counts]


def measure_new_classes(options, scratch):
    """VOC's last five classes, added one by one. The old classes are the background and the first fifteen."""
    voc = csslib.plan(data=options.data / "voc-subset").dataset
    models = [csslib.load(options.start, 0, **MACHINE)]
    for image_count in options.photos:
        for draw in range(DRAWS):
            run, directory = options.start, scratch / f"{image_count}-{draw}"
            for step, id_ in enumerate(range(16, 21)):
                shown = [sample for sample in voc.train if id_ in sample.pixels]
                random.Random(100 * draw + id_).shuffle(shown)
                data = write_directory(
                    directory / f"data{id_}", shown[:image_count], {0: "background", id_: voc.classes[id_]}
                )
                run = csslib.extend(run, data, directory / str(id_), step=step, **MACHINE)
            models.append(csslib.load(run, **MACHINE))
            shutil.rmtree(directory)
    before, *after = compute_ious(models, voc.val)
    print(f"step 0: old {fmean(before[:16]):.1f}, without the background {fmean(before[1:16]):.1f}")
    for index, image_count in enumerate(options.photos):
        draws = np.array(after[index * DRAWS :][:DRAWS])
        new, old, objects = (draws[:, part].mean(1) for part in (slice(16, 21), slice(16), slice(1, 16)))
        print(f"{image_count} images: new {new.mean():.1f} {new.round(1)}, old {old.mean():.1f}, {objects.mean():.1f}")
        print(f"  background {draws[:, 0].mean():.1f}, each new class {draws[:, 16:].mean(0).round(1)}")


def measure_new_site(options, scratch):
    """VOC's `person`, under water: divers are labeled as people. The rest is scored on a sixth of VOC's images."""
    sea, voc = (csslib.plan(data=data).dataset for data in ("underwater", options.data / "voc-subset"))
    (diver,) = (id_ for id_, name in sea.classes.items() if name == "diver")
    models = [csslib.load(options.start, 0, **MACHINE)]
    for image_count in options.photos:
        for draw in range(DRAWS):
            shown, directory = filter_by_classes(sea.train, [diver]), scratch / f"{image_count}-{draw}"
            random.Random(draw).shuffle(shown)
            data = write_directory(directory / "data", shown[:image_count], {0: "background", diver: "person"})
            models.append(
                csslib.load(csslib.extend(options.start, data, directory / "run", step=0, **MACHINE), **MACHINE)
            )
    there = [
        iou[PERSON]
        for iou in compute_ious(models, filter_by_classes(sea.val, [diver]), lambda mask: PERSON * (mask == diver))
    ]
    elsewhere = [fmean(iou[:16]) for iou in compute_ious(models, voc.val[::6], lambda mask: mask * (mask <= PERSON))]
    print(f"step 0: divers {there[0]:.1f}, VOC {elsewhere[0]:.1f}")
    for index, image_count in enumerate(options.photos):
        divers, old = (np.array(scores[1 + index * DRAWS :][:DRAWS]) for scores in (there, elsewhere))
        print(f"{image_count} images: divers {divers.mean():.1f} {divers.round(1)}, VOC {old.mean():.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["classes", "site"])
    parser.add_argument("start", help="the run to extend")
    parser.add_argument("--data", type=Path, required=True, help="holds voc-subset")
    parser.add_argument("--photos", type=int, nargs="+", default=[1, 5])
    options = parser.parse_args()
    log.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        (measure_new_classes if options.study == "classes" else measure_new_site)(options, Path(scratch))


if __name__ == "__main__":
    main()
