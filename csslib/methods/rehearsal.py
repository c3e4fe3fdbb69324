"""Passes over a step's images together with `step.rehearsed`, the labeled images of old classes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from csslib.data.loader import Batch, one_pass
from csslib.data.transforms import augment_batch, resize_labels
from csslib.losses.replay import as_rows
from csslib.losses.ridge import MIN_AREA_FRACTION, area_weights, compute_soft_labels
from csslib.methods.step import Step
from csslib.model.encoder_decoder import EncoderDecoder

MAX_VALUES = 2**27  # collected for each network, 0.5 GB; beyond that, each image's positions are subsampled


def mix_rehearsed_images(step: Step, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Replace the second half of each of the `batches` by rehearsed images, augmented if the step's own are."""
    images, labels = step.rehearsed
    batch_size = step.config.batch_size
    slots = range(batch_size - batch_size // 2, batch_size) if len(images) else ()
    for batch in batches:
        size = batch.labels.shape[1]
        for slot in slots:  # every process draws all of them
            index = int(torch.randint(len(images), ()))
            image = images[index, None]
            label = labels[index, None]
            if step.config.crop:
                image, label = augment_batch(image, label, step.config.crop, size)
            local_slot, rank = divmod(slot, step.hardware.processes)
            if rank == step.hardware.rank:
                batch.photos[local_slot] = image[0]
                batch.labels[local_slot] = resize_labels(label, (size, size))[0]
                batch.ids[local_slot] = -1
        yield batch


def collect_features(step: Step, *networks: EncoderDecoder) -> tuple[list[Tensor], Tensor]:
    """Run frozen `networks` on the step's images and the rehearsed ones, uncropped. Every process gets all of them.

    Returns:
        Each network's N×C decoder features before the activation, and N×K label weights: the fraction of each position
        that each class covers, weighted in favor of small objects.
    """
    num_classes = step.old + step.new
    image_count = len(step.data) + len(step.rehearsed[0])
    own_batches = one_pass(step.data, step.config, replace(step.hardware, rank=0, processes=1), step.config.loss_stride)
    parts = []
    for images, labels in chain((batch[:2] for batch in own_batches), _iterate_rehearsed(step)):
        maps = [step.encode(network, images) for network in networks]
        weights = area_weights(compute_soft_labels(labels, maps[0].shape[2:], num_classes), MIN_AREA_FRACTION).flatten(
            0, 1
        )
        count = len(images) * MAX_VALUES // (image_count * (maps[0].shape[1] + num_classes))
        indices = torch.randperm(len(weights))[:count]
        parts.append([*(as_rows(feature_map)[indices] for feature_map in maps), weights[indices]])
    *features, weights = (torch.cat(column) for column in zip(*parts, strict=True))
    return features, weights / weights.sum(1).mean().clamp(min=1e-6)


def _iterate_rehearsed(step: Step) -> Iterator[tuple[Tensor, Tensor]]:
    images, labels = step.rehearsed
    size = step.config.size // step.config.loss_stride
    for start in range(0, len(images), step.config.batch_size):
        indices = slice(start, start + step.config.batch_size)
        batch_images = step.hardware.to_device(images[indices].contiguous(memory_format=torch.channels_last))
        yield batch_images, step.hardware.to_device(resize_labels(labels[indices], (size, size))).long()
