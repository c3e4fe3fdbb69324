"""Batches of a step's images. Each is a function of (seed, step, iteration), so a resumed run sees the same ones."""

import random
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from csslib.config import Config
from csslib.data.scenario import StepDataset
from csslib.data.tiles import shuffle_samples
from csslib.data.transforms import augment_batch, image_to_tensor, resize_images, resize_labels
from csslib.runtime.caches import TensorCache
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.workers import load_batches

Key = tuple[int, int | None]  # a sample's index, and the seed of its crop or None for the whole image


class Batch(NamedTuple):
    """Labeled images, on the device."""

    photos: Tensor  # B×3×H×W uint8
    labels: Tensor  # B×h×w output indices, with −1 for ignored pixels
    ids: Tensor  # B indices into the step's samples, or −1 for an image from elsewhere


Batches = Generator[Batch]


def count_epoch_iterations(image_count: int, config: Config) -> int:
    """Return the number of iterations in one pass over `image_count` images, at `config.batch_size`."""
    return max(1, image_count // config.batch_size)


def load_training_batches(
    data: StepDataset, config: Config, hardware: DeviceContext, step: int, iterations: range
) -> Batches:
    """Load shuffled, augmented batches.

    Batches are full: an epoch drops its remainder, and fewer images than a batch are repeated with other crops.

    Args:
        data: The step's training images.
        config: The run's settings.
        hardware: This process's device and rank.
        step: The index of the step.
        iterations: The iterations to load.

    Returns:
        This process's shard of each iteration's batch: images of `crop`×`crop`, or `size`×`size` if `crop` is 0, and
        labels that are `loss_stride` times smaller.
    """

    def generate_keys() -> Iterator[list[Key]]:
        order: list[int] = []
        for iteration in iterations:
            epoch, batch_index = divmod(iteration, count_epoch_iterations(len(data), config))
            if batch_index == 0 or not order:
                order = shuffle_samples(data.samples, random.Random(f"{config.seed} {step} {epoch}"))
            slots = range(batch_index * config.batch_size, (batch_index + 1) * config.batch_size)
            yield [
                (order[slot % len(data)], hash((config.seed, step, epoch, slot)) % 2**32 if config.crop else None)
                for slot in slots[hardware.rank :: hardware.processes]
            ]

    size = config.crop or config.size
    return _generate_batches(data, config, hardware, size, config.loss_stride, generate_keys(), len(iterations))


def one_pass(data: StepDataset, config: Config, hardware: DeviceContext, label_stride: int = 1) -> Batches:
    """Load each image once, in order and without augmentation.

    Args:
        data: The images.
        config: The run's settings.
        hardware: This process's device and rank.
        label_stride: How many times smaller the labels are than the images.

    Returns:
        This process's shard, as batches of `size`×`size` images.
    """
    keys: list[list[Key]] = [[(index, None) for index in batch] for batch in shard_indices(len(data), config, hardware)]
    return _generate_batches(data, config, hardware, config.size, label_stride, keys, len(keys))


def shard_indices(image_count: int, config: Config, hardware: DeviceContext) -> list[range]:
    """Return the batches of indices for the rank of `hardware`. Each of `image_count` goes to exactly one rank."""
    indices = range(image_count)[hardware.rank :: hardware.processes]
    batch_size = max(1, config.batch_size // hardware.processes)
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


@dataclass(frozen=True)
class _KeyedDataset:
    """A map-style data set: for each `Key`, a 1×3×size×size image, its labels and its index."""

    data: StepDataset
    size: int
    label_size: int
    max_source_size: int  # larger images are downsampled to it once before cropping, so that many fit in the cache
    keep_aspect: bool
    cache: TensorCache

    def __getitem__(self, key: Key) -> tuple[Tensor, Tensor, Tensor]:
        index, seed = key
        if seed is None:
            image, labels = self._read_sample(index, self.size, is_whole=True)
            labels = resize_labels(labels, (self.label_size, self.label_size))
        else:
            image, labels = self._read_sample(index, self.max_source_size, is_whole=False)
            image, labels = augment_batch(
                image, labels, self.size, self.label_size, torch.Generator().manual_seed(seed)
            )
        return image, torch.from_numpy(self.data.relabel(labels.numpy())), torch.tensor([index])

    def _read_sample(self, index: int, size: int, is_whole: bool) -> tuple[Tensor, Tensor]:
        sample = self.data.samples[index]

        def decode() -> list[Tensor]:
            image = image_to_tensor(sample.photo())
            mask = torch.from_numpy(sample.mask())[None]
            height, width = mask.shape[1:]
            longer_side = max(height, width)
            target = size if is_whole else min(size, longer_side)
            shape = (target, target)  # prediction resizes whole images to a square, so crops are distorted alike
            if self.keep_aspect and not is_whole:
                shape = (max(1, height * target // longer_side), max(1, width * target // longer_side))
            return [resize_images(image, shape), resize_labels(mask, shape)]

        key = (self.data.dataset.fingerprint, sample, size, is_whole, self.keep_aspect)
        image, mask = self.cache.get_or_compute(key, decode)
        return image, mask


def _generate_batches(
    data: StepDataset,
    config: Config,
    hardware: DeviceContext,
    size: int,
    label_stride: int,
    keys: Iterable[list[Key]],
    batch_count: int,
) -> Batches:
    max_source_size = max(config.size, config.crop * 3 // 2)
    dataset = _KeyedDataset(
        data, size, size // label_stride, max_source_size, config.keep_aspect, hardware.caches.images
    )
    for images, labels, ids in load_batches(dataset, keys, batch_count, _concatenate_items, config, hardware):
        yield Batch(hardware.to_device(images), hardware.to_device(labels).long(), hardware.to_device(ids))


def _concatenate_items(items: list[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat(column) for column in zip(*items, strict=True)]
