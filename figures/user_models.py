"""Measure `add_classes` on other libraries' models, and print the table of docs/your-model.md.

    CSSLIB_DATA=... python figures/user_models.py

Each result is added to the record as it finishes, and those that the record has are skipped.
"""

import argparse
import json
import os
import time
from functools import cache
from itertools import chain, islice, product, repeat
from pathlib import Path

import plain_training as plain
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from csslib.adaptation.adapter import SegmenterAdapter
from csslib.adaptation.add_classes import MIN_ITERATIONS, add_classes, build_optimizer
from csslib.metrics import class_iou, confusion_matrix

NEW_IMAGE_COUNT = 20
BATCH_SIZE = 4
FINE_TUNING_LR = 4e-4
NO_FEATURE_LOSSES = {"loss_weights": {"sgd": 0, "kdd": 0}}
PLAIN_ROWS = {"old model": "old", "retraining": "all"}  # the split that each is trained on
TRIALS = [  # data set, row, options
    ("camvid", "add_classes", {}),
    ("suim", "add_classes, unlabelled images", {"unlabeled": True}),
    ("camvid", "no SGD or KDD", NO_FEATURE_LOSSES),
    ("camvid", "fine-tuning", {"fine_tuning": True}),
    ("suim", "fine-tuning", {"fine_tuning": True}),
    ("suim", "add_classes", {}),
    ("suim", "no SGD or KDD, unlabelled images", {"unlabeled": True} | NO_FEATURE_LOSSES),
]
load_splits = cache(plain.load_splits)


def score_masks(masks, labels, name):
    """Return each class's IoU. Old classes are scored outside the new class's pixels, whose gain could hide a loss."""
    names = plain.DATASETS[name].names.split(",")
    truth = labels.long().masked_fill(labels == plain.IGNORE_INDEX, -1)
    confusion = confusion_matrix(masks, truth, len(names)).numpy()
    new_iou = class_iou(confusion)[-1]
    confusion[-1] = 0
    values = [*class_iou(confusion)[:-1], new_iou]
    return {label: round(value, 1) for label, value in zip(names, values, strict=True) if value is not None}


def collate_batch(samples):
    """A user's ordinary loader: normalized images, flipped at random."""
    flipped = [[tensor.flip(-1) for tensor in sample] if torch.rand(()) < 0.5 else sample for sample in samples]
    images, labels = map(torch.stack, zip(*flipped, strict=True))
    return plain.normalize(images), labels.long()


def build_loader(images, labels):
    return DataLoader(list(zip(images, labels, strict=True)), BATCH_SIZE, shuffle=True, collate_fn=collate_batch)


def fine_tune(model, loader, names):
    """Train by cross-entropy alone, with `add_classes`' optimizer and number of iterations."""
    student = SegmenterAdapter(model).eval()
    student.expand_classifier(names)
    optimizer = build_optimizer(student, FINE_TUNING_LR)
    for images, labels in islice(chain.from_iterable(repeat(loader)), MIN_ITERATIONS):
        optimizer.zero_grad()
        F.cross_entropy(student(images).logits, labels).backward()
        optimizer.step()
    return model


def extend_model(model, splits, name, unlabeled=False, fine_tuning=False, **settings):
    """Add the data set's last class, from 20 random images that show it."""
    indices = torch.randperm(len(splits["new"][0]))[:NEW_IMAGE_COUNT]
    loader = build_loader(*(tensor[indices] for tensor in splits["new"]))
    names = plain.DATASETS[name].names.split(",")[-1:]
    if fine_tuning:
        return fine_tune(model, loader, names)
    old_loader = build_loader(*splits["old"]) if unlabeled else None
    return add_classes(model, loader, names, unlabeled_loader=old_loader, verbose=False, **settings)


def measure_rows(arguments, record):
    """Yield the data set, family, row, model and CPU seconds of each result that `record` lacks."""
    for (row, split), name, family in product(PLAIN_ROWS.items(), plain.DATASETS, plain.FAMILIES):
        path = arguments.work / f"{name} {family} {row}.pt"
        if not (path.exists() and path.stem in record):
            images, labels = load_splits(arguments.data, name)[split]
            torch.manual_seed(0)
            model, backbone = plain.build_model(family, len(plain.DATASETS[name].label_ids) - (split == "old"))
            started = time.process_time()
            plain.train_model(model, backbone, images, labels)
            seconds = time.process_time() - started
            torch.save(model, path)
            yield name, family, row, model, seconds
    for (name, row, options), family in product(TRIALS, plain.FAMILIES):
        if f"{name} {family} {row}" not in record:
            splits = load_splits(arguments.data, name)
            model = torch.load(arguments.work / f"{name} {family} old model.pt", weights_only=False)
            torch.manual_seed(0)
            started = time.process_time()
            model = extend_model(model, splits, name, **options)
            yield name, family, row, model, time.process_time() - started


def format_table(record, name, split):
    """Return Markdown: the new class's IoU and its share of retraining's, and the worst change of an old class."""
    lines = [f"| {name} | {' | '.join(plain.FAMILIES)} |", "|---" * (1 + len(plain.FAMILIES)) + "|"]
    for row in ["retraining", *(row for dataset, row, _ in TRIALS if dataset == name)]:
        cells = []
        for family in plain.FAMILIES:
            if f"{name} {family} {row}" not in record:
                cells.append("not measured")
                continue
            old, retrained, scores = (
                record[f"{name} {family} {key}"][split] for key in ("old model", "retraining", row)
            )
            *old_names, new_name = scores
            change, worst = min((scores[label] - old[label], label) for label in old_names)
            share = scores[new_name] / retrained[new_name]
            cells.append(f"{scores[new_name]:.1f} ({share:.0%}); {worst} {change:+.1f}".replace("-", "−"))
        lines.append(f"| {row} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.environ.get("CSSLIB_DATA"))
    parser.add_argument("--work", type=Path, default=Path("runs/user_models"), help="for models and predicted masks")
    parser.add_argument("--record", type=Path, default=Path(__file__).parent / "measured" / "user_models.json")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    record = json.loads(arguments.record.read_text()) if arguments.record.exists() else {}
    for name, family, row, model, seconds in measure_rows(arguments, record):
        key = f"{name} {family} {row}"
        record[key] = {"cpu_seconds": round(seconds)}
        for split in ("tuning", "test"):
            images, labels = load_splits(arguments.data, name)[split]
            masks = plain.predict_masks(model, images)
            record[key][split] = score_masks(masks, labels, name)
        torch.save(masks.byte(), arguments.work / f"{key} masks.pt")
        print(f"{key}: {seconds:.0f} CPU s, tuning {record[key]['tuning']}", flush=True)
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
        arguments.record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name in plain.DATASETS:
        print(f"\n{format_table(record, name, 'test')}")


if __name__ == "__main__":
    main()
