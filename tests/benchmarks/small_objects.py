"""Small objects under the default settings: python tests/benchmarks/small_objects.py STUDY... [--masks DIRECTORY]

The studies give the figures of docs/predicting.md and docs/teaching.md. They need $CSSLIB_DATA.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from painting import time_message
from PIL import Image
from scipy import ndimage

import csslib
from csslib.tools import practice
from csslib.viz.colors import colorize_mask

CAMVID = {"background": "none", "ignore": 11}
CAMVID_NAMES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
PAINTED, UNPAINTED = ("tile4_1", "tile5_4", "tile8_1"), ("tile4_2", "tile5_2", "tile8_2")  # aerial images
STROKE_COUNTS = {"building": 6, "road": 3, "land": 3, "vegetation": 2, "water": 2}  # on each image
STROKE_LENGTH, BRUSH_WIDTH = 40, 8


def print_scores(label, iou, started):
    by_class = ", ".join(f"{name} {value:.1f}" for name, value in iou.items() if value is not None)
    mean = statistics.fmean(value for value in iou.values() if value is not None)
    print(f"{label}: mIoU {mean:.1f} ({by_class}); {time.process_time() - started:.0f} CPU s", flush=True)


def save_masks(name, model, samples, options):
    """Write each image beside its labels and its prediction."""
    for sample in samples if options.masks else ():
        masks = (sample.mask().clip(0), model.predict(sample.photo()))
        Image.fromarray(np.hstack([sample.photo(), *map(colorize_mask, masks)])).save(
            options.masks / f"{name}-{Path(sample.name).name}.png"
        )


def train_and_report(label, scratch, options, **settings):
    started = time.process_time()
    run = csslib.train(**settings, out=scratch / label)
    print_scores(f"{label}, tile={run.settings['tile']}", run.steps[-1]["iou"], started)
    save_masks(label, run.model(), csslib.plan(**settings).dataset.val[::4][:2], options)


def measure_camvid(scratch, options):
    """Every ninth training image, and every third validation image."""
    for split, stride in (("train", 9), ("val", 3)):
        for directory in (split, f"{split}annot"):
            (scratch / "camvid" / directory).mkdir(parents=True)
            for file in sorted((options.data / "camvid" / directory).iterdir())[::stride]:
                shutil.copy(file, scratch / "camvid" / directory)
    for label, tile in (("whole", False), ("default", None)):
        settings = CAMVID | {"data": scratch / "camvid", "class_names": CAMVID_NAMES.split(), "tile": tile}
        train_and_report(label, scratch, options, **settings)


def measure_aerial(scratch, options):
    train_and_report("aerial", scratch, options, data=options.data / "aerial")


def measure_specks(scratch, options):
    """Add 5×5 white specks, from two 2000×2000 images, to an underwater model that sees whole images."""
    generator = np.random.default_rng(0)
    for index, sample in enumerate(csslib.plan(data="underwater").dataset.val[::50][:3]):
        image = np.array(sample.photo().resize((2000, 2000), Image.Resampling.BICUBIC))
        mask = np.zeros((2000, 2000), np.uint8)
        for top, left in generator.integers(1995, size=(60, 2)):
            image[top : top + 5, left : left + 5] = 255
            mask[top : top + 5, left : left + 5] = 1
        for part, array in (("images", image), ("masks", mask)) if index < 2 else ():  # the third is scored
            (scratch / "specks" / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(scratch / "specks" / part / f"{index}.png")
    (scratch / "specks" / "classes.txt").write_text("background\nspeck\n")
    parent = practice.first_model()
    before = parent.model().predict(image)
    for tile in (False, "auto"):
        model = csslib.extend(parent, scratch / "specks", scratch / f"specks-{tile}", tile=tile).model()
        predicted = model.predict(image)
        is_speck = predicted == model.outputs.ids[-1]
        components, count = ndimage.label(mask)
        found = len(np.unique(components[is_speck & (mask > 0)]))
        iou = 100 * (is_speck & (mask > 0)).sum() / (is_speck | (mask > 0)).sum()
        if options.masks:
            Image.fromarray(np.where(is_speck[..., None], np.uint8([255, 0, 0]), image)).save(
                options.masks / "specks.png"
            )
        changed = (predicted != before)[~is_speck].sum()
        print(f"specks, tile={tile}: {found} of {count} found, IoU {iou:.1f}; {changed} other pixels changed")


def generate_strokes(mask, class_id, count, generator):
    """Yield straight strokes that lie wholly inside the class, as a careful user's do."""
    is_inside = ndimage.distance_transform_edt(mask == class_id) > BRUSH_WIDTH / 2
    centers = np.argwhere(is_inside)
    for _ in range(2000 if len(centers) else 0):
        angle = generator.uniform(0, np.pi)
        offsets = np.linspace(-0.5, 0.5, 20)[:, None] * STROKE_LENGTH * np.array([np.sin(angle), np.cos(angle)])
        points = (generator.choice(centers) + offsets).round().astype(int).clip(0, np.array(mask.shape) - 1)
        if is_inside[tuple(points.T)].all():
            yield points[[0, -1], ::-1].tolist()
            if not (count := count - 1):
                return


def measure_painting(scratch, options):
    """Paint up to 48 strokes on three aerial images, with land as the background, and score three others."""
    dataset = csslib.plan(data=options.data / "aerial").dataset
    samples = {sample.name: sample for sample in (*dataset.train, *dataset.val)}
    class_ids = {name: class_id for class_id, name in dataset.classes.items()}
    (scratch / "images").mkdir()
    for name in PAINTED:
        shutil.copy(samples[name].pair.photo, scratch / "images")
    painter = csslib.teach(scratch / "images", tile=options.tile)
    generator = np.random.default_rng(options.seed)
    strokes = [
        {"stem": stem, "name": "background" if name == "land" else name, "points": points, "width": BRUSH_WIDTH}
        for stem in PAINTED
        for name, count in STROKE_COUNTS.items()
        for points in generate_strokes(samples[stem].mask(), class_ids[name], count, generator)
    ]
    for stroke in strokes[:-10]:
        painter.paint(*stroke.values())
    time_message(painter, action="show", stem=PAINTED[-1])
    for box, timed in ((None, strokes[-10:-5]), ([400, 700, 500, 720], strokes[-5:])):
        time_message(painter, action="view", stem=PAINTED[-1], box=box)
        seconds = list(
            filter(None, (time_message(painter, action="paint", **stroke).get("overlay") for stroke in timed))
        )
        print(f"a stroke's overlay, {'zoomed in' if box else 'whole image'}: median {statistics.median(seconds):.2f} s")
    run = painter.save()
    model = run.model()
    (building,) = (class_id for class_id, name in model.classes.items() if name == "building")
    counts = np.zeros((len(UNPAINTED), 2))
    for row, name in zip(counts, UNPAINTED, strict=True):
        mask = samples[name].mask()
        predicted, expected = (
            (model.predict(samples[name].photo()) == building) & (mask >= 0),
            mask == class_ids["building"],
        )
        row += (predicted & expected).sum(), (predicted | expected).sum()
    by_image = (100 * counts[:, 0] / counts[:, 1]).round(1)
    pooled = 100 * counts[:, 0].sum() / counts[:, 1].sum()
    print(f"{len(strokes)} strokes, tile={run.settings['tile']}: building IoU {pooled:.1f}, by image {by_image}")
    save_masks("painting", model, [samples[UNPAINTED[0]]], options)


STUDIES = {"camvid": measure_camvid, "aerial": measure_aerial, "specks": measure_specks, "painting": measure_painting}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--data", type=Path, default=os.environ.get("CSSLIB_DATA"))
    parser.add_argument("--masks", type=Path, help="an existing directory for pictures of the predictions")
    parser.add_argument("--tile", default="auto", help="for painting")
    parser.add_argument("--seed", type=int, default=0, help="of the strokes")
    arguments = parser.parse_args()
    for study in arguments.studies:
        with tempfile.TemporaryDirectory() as directory:
            STUDIES[study](Path(directory), arguments)
