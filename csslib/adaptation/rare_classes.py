"""Rare-class sampling: finds the unlabeled images that show the old classes which random batches would miss."""

from dataclasses import replace

import torch
from torch import Tensor

from csslib.adaptation.adapter import SegmenterAdapter
from csslib.adaptation.batches import BatchReader

MAX_SCANNED_IMAGES = 2048
MAX_STORED_IMAGES = 112  # divided among the classes, with at least one each
MAX_IMAGES_PER_CLASS = 16
MIN_AREA_FRACTION = 0.005  # of an image, for it to show a class
COUNT_SMOOTHING = 10  # added to a class's image count, so that one false positive cannot take all the samples
SAMPLE_COUNT = 48


@torch.no_grad()
def sample_rare_class_images(teacher: SegmenterAdapter, unlabeled: BatchReader) -> BatchReader:
    """Return a reader of `SAMPLE_COUNT` single images of `unlabeled`, sampled with replacement.

    Each class's candidates are the images with its largest areas, as `teacher` predicts them. A candidate's
    probability is inversely proportional to the number of images that show its class.
    """
    num_classes = teacher.num_classes
    capacity = min(MAX_IMAGES_PER_CLASS, max(1, MAX_STORED_IMAGES // num_classes))
    candidates: list[list[tuple[float, Tensor]]] = [[] for _ in range(num_classes)]
    image_counts = [0] * num_classes
    for images, _ in unlabeled.take_images(MAX_SCANNED_IMAGES):
        for image, mask in zip(images, teacher(images).logits.max(1).indices, strict=True):
            areas = mask.flatten().bincount() / mask.numel()
            stored_image = image[None].to("cpu", copy=True)  # a view would keep its whole batch in memory
            for index in (areas >= min(MIN_AREA_FRACTION, areas.max().item())).nonzero().flatten().tolist():
                image_counts[index] += 1
                candidates[index].append((areas[index].item(), stored_image))
                candidates[index] = sorted(candidates[index], key=lambda candidate: -candidate[0])[:capacity]
    stored_images = [image for class_candidates in candidates for _, image in class_candidates]
    weights = [1 / (image_counts[index] + COUNT_SMOOTHING) for index in range(num_classes) for _ in candidates[index]]
    indices = torch.multinomial(torch.tensor(weights), SAMPLE_COUNT, replacement=True)
    return replace(unlabeled, loader=[stored_images[index] for index in indices.tolist()])
