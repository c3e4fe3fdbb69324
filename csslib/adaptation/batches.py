"""Validation and augmentation of the batches that a user's loaders give to `add_classes`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.errors import UserError

type Batch = tuple[Tensor, Tensor]  # B×C×H×W float32 images, and B×H×W labels that are −1 where unknown
CROP_SCALES = (0.6, 1.15)  # a crop's side, as a fraction of the image's


def unpack_batch(batch: Any) -> tuple[Tensor, Any]:
    """Return the images of a tensor, a sequence or a transformers-style mapping, and its labels or None."""
    if isinstance(batch, Mapping):
        batch = batch.get("pixel_values"), batch.get("labels")
    images, labels, *_ = (*batch, None) if isinstance(batch, tuple | list) else (batch, None)
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
        raise UserError(
            "A batch must be (images, labels) or {'pixel_values': images, 'labels': labels}, with floating-point "
            f"B×C×H×W images. Its images are {describe_value(images)}."
        )
    return images, labels


def describe_value(value: object) -> str:
    """Return the dtype and shape of a tensor, or the type of any other `value`."""
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


@dataclass
class BatchReader:
    """Iterates over a user's loader, and yields each batch validated and on `device`.

    Pixels that may show any old class get `unlabeled_index`: the background's index, or `num_classes` if there is none.
    """

    loader: Iterable[Any]
    device: torch.device
    num_classes: int  # old and new
    ignore_index: int
    unlabeled_index: int
    has_labels: bool = True

    def __iter__(self) -> Iterator[Batch]:
        is_empty = True
        for batch in self.loader:
            is_empty = False
            images, labels = unpack_batch(batch)
            if not images.isfinite().all():
                raise UserError("A batch's images hold NaN or infinity.")
            images = images.to(self.device, torch.float32)
            unknown = torch.full_like(images[:, 0], -1, dtype=torch.long)
            yield images, self._convert_labels(labels, unknown.shape) if self.has_labels else unknown
        if is_empty:
            raise UserError("A loader yielded no batch. It must be iterable repeatedly, as a DataLoader or a list is.")

    def repeat(self) -> Iterator[Batch]:
        """Yield batches without end, and cache none."""
        while True:
            yield from self

    def take_images(self, image_count: int) -> Iterator[Batch]:
        """Yield batches until they add up to `image_count` images, or the loader ends."""
        for images, labels in self:
            yield images, labels
            image_count -= len(images)
            if image_count <= 0:
                return

    def _convert_labels(self, labels: Any, shape: torch.Size) -> Tensor:
        if not isinstance(labels, Tensor) or labels.shape not in (shape, (shape[0], 1, *shape[1:])):
            raise UserError(f"labels must be class indices of shape {tuple(shape)}, got {describe_value(labels)}.")
        indices = labels.long()
        is_ignored = indices == self.ignore_index
        is_invalid = ~is_ignored & ((indices < 0) | (indices >= self.num_classes)) | (indices != labels)
        if is_invalid.any():
            raise UserError(
                f"labels must be integers from 0 to {self.num_classes - 1} (the old classes, then the new ones) or "
                f"ignore_index={self.ignore_index}, got {labels[is_invalid].unique()[:5].tolist()}."
            )
        has_background = self.unlabeled_index < self.num_classes
        indices = indices.masked_fill(is_ignored, -1 if has_background else self.unlabeled_index)
        return indices.reshape(shape).to(self.device)


def crop_randomly(images: Tensor, labels: Tensor, size: tuple[int, ...]) -> Batch:
    """Resample a random window of each image to `size`. Labels are −1 outside the image."""
    scale = torch.empty(len(images), 1, 1).uniform_(*CROP_SCALES)
    shift = (1 - scale) * torch.empty(len(images), 2, 1).uniform_(-1, 1)
    affine = torch.cat([scale * torch.eye(2), shift], 2).to(images.device)
    grid = F.affine_grid(affine, [len(images), 1, *size], align_corners=False)
    shifted_labels = F.grid_sample(labels[:, None] + 1.0, grid, "nearest", align_corners=False)
    return F.grid_sample(images, grid, align_corners=False), shifted_labels[:, 0].long() - 1


def generate_training_batches(
    labeled: BatchReader, unlabeled: Sequence[BatchReader], num_old_classes: int, paste_probability: float
) -> Iterator[Batch]:
    """Yield random crops of a labeled batch and of as many unlabeled images, onto which the new classes are pasted.

    The `unlabeled` readers, if there are any, supply one image each in turn.
    """
    streams = [chain.from_iterable(images.split(1) for images, _ in reader.repeat()) for reader in unlabeled]
    unlabeled_images = map(next, cycle(streams))
    for batch in labeled.repeat():
        size = batch[0].shape[2:]
        images, labels = crop_randomly(*batch, size)
        if unlabeled:
            crops = [
                crop_randomly(image, torch.full_like(image[:, 0], -1), size)
                for image in islice(unlabeled_images, len(images))
            ]
            old_images, old_labels = map(torch.cat, zip(*crops, strict=True))
            indices = torch.randint(len(images), (len(images),), device=images.device)
            source_images, source_labels = crop_randomly(batch[0][indices], batch[1][indices], size)
            is_pasted = (source_labels >= num_old_classes) & (source_labels < labeled.num_classes)
            is_pasted &= torch.rand(len(indices), 1, 1, device=images.device) < paste_probability
            images = torch.cat([images, torch.where(is_pasted[:, None], source_images, old_images)])
            labels = torch.cat([labels, torch.where(is_pasted, source_labels, old_labels)])
        yield images, labels
