"""Scoring a model on labeled images."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from csslib.config import Config
from csslib.data.dataset import Dataset, normalize_name
from csslib.data.loader import shard_indices
from csslib.data.scenario import StepDataset
from csslib.data.transforms import (
    compute_center_crop,
    crop_image,
    crop_mask,
    image_to_tensor,
    resize_images,
    resize_labels,
)
from csslib.inference.calibration import PixelSample
from csslib.inference.segmenter import Segmenter
from csslib.inference.sliding_window import RowBlock, predict_outputs
from csslib.metrics import class_iou, confusion_matrix, summarize_iou
from csslib.model.network import ClassMap
from csslib.runtime.caches import TensorCache
from csslib.runtime.workers import load_batches

MAX_CACHED_MASK_PIXELS = 2**22  # larger masks are read one at a time, and never cached

# Takes an image's index, a block of its rows, the image's H×W labels and the block's K×K confusion matrix.
type BlockCallback = Callable[[int, RowBlock, Tensor, Tensor], None]
type _Predictions = Iterator[tuple[int, Iterable[RowBlock], Tensor]]  # each image's index, scores and H×W labels


def compute_confusion_matrix(
    model: Segmenter, data: StepDataset, config: Config, keep: bool = False, on_block: BlockCallback | None = None
) -> np.ndarray:
    """Accumulate a confusion matrix over all images and processes.

    Args:
        model: The model, with K outputs.
        data: The labeled images.
        config: Gives `scoring`, `batch_size` and `workers`.
        keep: Whether to cache the images and their frozen features, to be scored again.
        on_block: Is called for each block of rows.

    Returns:
        K×K pixel counts, by true and predicted output.
    """
    hardware = model.hardware
    num_classes = len(model.outputs.ids)
    matrix = torch.zeros(num_classes, num_classes, dtype=torch.int64, device=hardware.device)
    predict = _predict_tiled if model.is_tiled else _predict_whole
    for index, blocks, cpu_labels in predict(model, data, config, keep):
        labels = hardware.to_device(cpu_labels)
        for block in blocks:
            block_matrix = confusion_matrix(predict_outputs(block.scores, block.size), labels[block.rows], num_classes)
            matrix += block_matrix
            if on_block:
                on_block(index, block, labels, block_matrix)
    return hardware.all_reduce(matrix).cpu().numpy()


def score_model(
    model: Segmenter, data: StepDataset, config: Config, keep: bool = False, calibrate: bool = False
) -> dict[str, Any]:
    """Score a model.

    Args:
        model: The model.
        data: The labeled images.
        config: Gives `scoring`, `batch_size` and `workers`.
        keep: Whether to cache the images and their frozen features, to be scored again.
        calibrate: Whether to fit `model.temperature` too, which changes no mask.

    Returns:
        `iou` by class name, and the means `old`, `new` and `all`.
    """
    if not calibrate:
        return summarize_confusion_matrix(compute_confusion_matrix(model, data, config, keep), model, data)
    pixel_sample = PixelSample(model, len(data), map_outputs_to_labels(model, data))
    matrix = compute_confusion_matrix(
        model, data, config, keep, lambda i, block, labels, _: pixel_sample.add(i, block, labels)
    )
    model.temperature = pixel_sample.fit_temperature()
    return summarize_confusion_matrix(matrix, model, data)


def summarize_confusion_matrix(matrix: np.ndarray, model: Segmenter, data: StepDataset) -> dict[str, Any]:
    """Return `iou`, `old`, `new` and `all` for the K×K confusion `matrix` of `model` on `data`."""
    iou = class_iou(fold_confusion_matrix(matrix, model, data))
    if data.dataset.background is None:
        iou[0] = None
    return summarize_iou(iou, model.outputs.names, model.outputs.first, model.outputs.has_background)


def map_outputs_to_labels(model: Segmenter, data: StepDataset) -> Tensor:
    """Return the label in `data` of each of the K outputs of `model`: 0 for a class that `data` does not name."""
    named_outputs = set(data.outputs.values())
    labels = [output if output in named_outputs else 0 for output in range(len(model.outputs.ids))]
    return torch.tensor(labels, device=model.hardware.device)


def fold_confusion_matrix(matrix: np.ndarray, model: Segmenter, data: StepDataset) -> np.ndarray:
    """Return the K×K confusion `matrix` with each output of `model` counted as its label in `data`."""
    folded = np.zeros_like(matrix)
    np.add.at(folded.T, map_outputs_to_labels(model, data).tolist(), matrix.T)
    return folded


def match_class_names(dataset: Dataset, class_map: ClassMap) -> dict[int, int]:
    """Return the output index, by class id, of each foreground class of `dataset` that `class_map` has by name."""
    outputs_by_key = {normalize_name(name): output for output, name in enumerate(class_map.names) if output}
    keys = {class_id: normalize_name(dataset.classes[class_id]) for class_id in dataset.foreground}
    return {class_id: outputs_by_key[key] for class_id, key in keys.items() if key in outputs_by_key}


def _predict_whole(model: Segmenter, data: StepDataset, config: Config, keep: bool) -> _Predictions:
    resized = _ResizedDataset(
        data, model.network.architecture.size, config.scoring == "crop", model.hardware.caches.images if keep else None
    )
    batches = shard_indices(len(data), config, model.hardware)
    indices = chain.from_iterable(batches)
    for images, batch_labels in load_batches(resized, batches, len(batches), _collate, config, model.hardware):
        for scores, labels in zip(
            model.compute_scores(model.hardware.to_device(images), keep), batch_labels, strict=True
        ):
            index = next(indices)
            if labels is None:
                labels = torch.from_numpy(data.relabel(data.samples[index].mask()))
            yield index, [RowBlock(scores, labels.shape)], labels


def _predict_tiled(model: Segmenter, data: StepDataset, config: Config, keep: bool) -> _Predictions:
    for index in chain.from_iterable(shard_indices(len(data), config, model.hardware)):
        image, labels = data[index]
        if config.scoring == "crop":
            box = compute_center_crop(*labels.shape)
            image, labels = crop_image(image, box), crop_mask(labels, box)
        yield index, model.score_image(image, keep), torch.from_numpy(labels)


@dataclass(frozen=True)
class _ResizedDataset:
    """A map-style dataset of 1×3×size×size images, each with its H×W labels, or None if those are too large."""

    data: StepDataset
    size: int
    center_crop: bool
    cache: TensorCache | None

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor | None]:
        sample = self.data.samples[index]
        size = (self.size, self.size)

        def decode() -> list[Tensor]:
            image = image_to_tensor(sample.photo())
            if image[0, 0].numel() > MAX_CACHED_MASK_PIXELS and not self.center_crop:
                return [resize_images(image, size)]
            mask = torch.from_numpy(sample.mask())
            box = compute_center_crop(*mask.shape) if self.center_crop else None
            return [resize_images(image, size, box), resize_labels(mask[None], size, box)[0] if box else mask]

        key = (self.data.dataset.fingerprint, sample, self.size, self.center_crop)
        image, *mask = decode() if self.cache is None else self.cache.get_or_compute(key, decode)
        return image, torch.from_numpy(self.data.relabel(mask[0].numpy())) if mask else None


def _collate(items: list[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, list[Tensor | None]]:
    return torch.cat([image for image, _ in items]), [labels for _, labels in items]
