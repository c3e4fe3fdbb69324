"""Temperature scaling (Guo et al., ICML 2017), which makes a model's confidence match its accuracy."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from csslib.inference.segmenter import Segmenter
from csslib.inference.sliding_window import RowBlock
from csslib.model.network import Architecture, ClassMap

MAX_PIXELS = 2**15  # in a sample
MAX_PIXELS_PER_IMAGE = 2**11
FACTORS = [2 ** (eighths / 8) for eighths in range(-32, 33)]  # by which the temperature may change
PRIOR_IMAGE_COUNT = 2  # the current temperature has the weight of this many held-out images
GOLDEN_RATIO = (5**0.5 - 1) / 2
ONE_IMAGE_EXCESS = {"vit": 0.5, "deeplab": 1.0}  # by head: how much higher an imprinted class's temperature is


def add_temperature_scales(class_map: ClassMap, architecture: Architecture, image_counts: Sequence[int]) -> ClassMap:
    """Raise the temperature of imprinted classes, which are overconfident. This changes no mask.

    Args:
        class_map: The classes, the imprinted ones last.
        architecture: The network's. A `ridge` head needs no adjustment.
        image_counts: The number of training images of each imprinted class.

    Returns:
        `class_map` with their `temperature_scales`.
    """
    if not (excess := ONE_IMAGE_EXCESS.get(architecture.head)):
        return class_map
    new_ids = class_map.ids[len(class_map.ids) - len(image_counts) :]
    scales = [1 + excess / math.sqrt(max(count, 1)) for count in image_counts]
    return replace(class_map, temperature_scales=(*class_map.temperature_scales, *zip(new_ids, scales, strict=True)))


class PixelSample:
    """Evenly spread pixels of the evaluated images, with their logits and labels.

    Args:
        model: The model that scores them.
        image_count: The number of images that will be added.
        output_labels: For each output, the label that its class has in these images: its own, or else 0.
    """

    def __init__(self, model: Segmenter, image_count: int, output_labels: Tensor) -> None:
        self.model = model
        self.image_count = image_count
        self.output_labels = output_labels
        self.logits = [torch.empty(0, len(output_labels), device=output_labels.device)]
        self.labels = [output_labels[:0]]

    def add(self, index: int, block: RowBlock, labels: Tensor) -> None:
        """Sample pixels from a `block` of the image with this `index` and these H×W `labels`."""
        count = math.ceil(min(MAX_PIXELS_PER_IMAGE, MAX_PIXELS / self.image_count) * block.size[0] / len(labels))
        sequence = torch.arange(count, device=labels.device) + index * GOLDEN_RATIO % 1
        fractions = (sequence / count, (sequence + index + block.top) * GOLDEN_RATIO % 1)
        pixels = []
        coordinates = []
        for fraction, length, grid_size in zip(fractions, block.size, block.scores.shape[1:], strict=True):
            pixels.append((fraction * length).long().clamp(max=length - 1))
            coordinates.append(((2 * pixels[-1] + 1) / length - 1).clamp(1 / grid_size - 1, 1 - 1 / grid_size))
        scores = F.grid_sample(block.scores[None], torch.stack(coordinates[::-1], 1)[None, None], align_corners=False)
        self.logits.append(self.model.compute_logits(scores[0, :, 0]).T)
        self.labels.append(labels[block.rows][pixels[0], pixels[1]].long())

    def compute_outcomes(self, temperature: float) -> tuple[Tensor, Tensor]:
        """Return each labeled pixel's confidence at `temperature`, and whether its predicted label is correct."""
        logits, has_predicted_label, is_correct = self._select_labeled()
        return ((logits / temperature).softmax(1) * has_predicted_label).sum(1), is_correct

    def fit_temperature(self) -> float:
        """Return the temperature with the least Brier score, shrunk toward the model's own if little is labeled.

        An image counts by its labeled fraction, since strokes lie where a model is seldom wrong.
        """
        logits, has_predicted_label, is_correct = self._select_labeled()
        current = self.model.temperature
        confidences = (((logits / (current * factor)).softmax(1) * has_predicted_label).sum(1) for factor in FACTORS)
        errors = torch.stack([(confidence - is_correct.float()).square().sum() for confidence in confidences])
        counts = errors.new_tensor([len(is_correct), sum(map(len, self.labels))])
        *total_errors, labeled_count, pixel_count = self.model.hardware.all_reduce(torch.cat([errors, counts])).tolist()
        weight = self.image_count * labeled_count / pixel_count if pixel_count and self.output_labels.any() else 0
        return current * min(zip(total_errors, FACTORS, strict=True))[1] ** (weight / (weight + PRIOR_IMAGE_COUNT))

    def _select_labeled(self) -> tuple[Tensor, Tensor, Tensor]:
        """N×K logits, which outputs have the predicted one's label, and whether that label is the true one."""
        labels = torch.cat(self.labels)
        logits = torch.cat(self.logits)[labels >= 0]
        predicted = self.output_labels[logits.argmax(1)]
        return logits, self.output_labels == predicted[:, None], predicted == labels[labels >= 0]
