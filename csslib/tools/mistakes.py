"""Error analysis of a model on labeled images: its worst images, its confusions and its calibration."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from csslib.data.scenario import StepDataset
from csslib.inference.calibration import PixelSample
from csslib.inference.evaluation import fold_confusion_matrix, map_outputs_to_labels
from csslib.inference.segmenter import Segmenter
from csslib.inference.sliding_window import RowBlock

MAX_LISTED = 5  # images, and confusions
CONFIDENCE_BIN_EDGES = (0.55, 0.65, 0.75, 0.85, 0.95)


class ErrorAnalysis:
    """Accumulates the errors of `model` on `data`. Pass `add_block` as the callback of the scoring loop."""

    def __init__(self, model: Segmenter, data: StepDataset) -> None:
        labels = map_outputs_to_labels(model, data)
        self.model = model
        self.data = data
        self.pixel_sample = PixelSample(model, len(data), labels)
        self.is_error = torch.arange(len(labels), device=labels.device)[:, None] != labels  # K×K, by label and output
        self.error_counts = labels.new_zeros(len(data))
        self.labeled_counts = labels.new_zeros(len(data))

    def add_block(self, index: int, block: RowBlock, labels: Tensor, matrix: Tensor) -> None:
        """Add a `block` of rows of image `index`, given the image's H×W `labels` and the block's K×K `matrix`."""
        self.pixel_sample.add(index, block, labels)
        self.error_counts[index] += (matrix * self.is_error).sum()
        self.labeled_counts[index] += matrix.sum()

    def build_report(self, matrix: np.ndarray) -> dict[str, Any]:
        """Return `worst`, `confusions` and `reliability`, in percent, given the total K×K confusion `matrix`."""
        return {
            "worst": self._list_worst_images(),
            "confusions": self._list_confusions(matrix),
            "reliability": self._compute_reliability(),
        }

    def _list_worst_images(self) -> list[dict[str, str | float]]:
        rates = (100 * self.error_counts / self.labeled_counts.clamp(min=1)).tolist()
        indices = sorted(range(len(rates)), key=lambda index: -rates[index])[:MAX_LISTED]
        return [{"photo": self.data.samples[index].name, "wrong": rates[index]} for index in indices if rates[index]]

    def _list_confusions(self, matrix: np.ndarray) -> list[dict[str, str | float]]:
        matrix = fold_confusion_matrix(matrix, self.model, self.data)
        names = list(self.model.outputs.names)
        if not self.model.outputs.has_background:
            names[0] = "(another class)"
        errors = matrix - np.diag(matrix.diagonal())
        largest = np.unravel_index(np.argsort(-errors, axis=None, kind="stable")[:MAX_LISTED], errors.shape)
        return [
            {
                "true": names[label],
                "predicted": names[prediction],
                "pixels": int(errors[label, prediction]),
                "of_class": float(100 * errors[label, prediction] / matrix[label].sum()),
            }
            for label, prediction in zip(*largest, strict=True)
            if errors[label, prediction]
        ]

    def _compute_reliability(self) -> list[dict[str, float]]:
        confidence, is_correct = (
            values.cpu().numpy() for values in self.pixel_sample.compute_outcomes(self.model.temperature)
        )
        bins = np.digitize(confidence, CONFIDENCE_BIN_EDGES)
        return [
            {
                "confidence": float(100 * confidence[in_bin].mean()),
                "right": float(100 * is_correct[in_bin].mean()),
                "pixels": float(100 * in_bin.mean()),
            }
            for in_bin in (bins == index for index in np.unique(bins))
        ]


def describe(result: dict[str, Any]) -> list[str]:
    """Return the lines that `csslib evaluate` prints of the error analysis in `result`, which `evaluate` returned."""
    sections = {
        "Worst images, by % of pixels wrong": [f"{row['wrong']:6.1f}  {row['photo']}" for row in result["worst"]],
        "Commonest confusions, with % of the true class's pixels": [
            f"{row['of_class']:6.1f}  {row['true']} taken for {row['predicted']}" for row in result["confusions"]
        ],
        "Confidence (%), and how often it is right": [
            f"{row['confidence']:6.1f}  {row['right']:5.1f}  in {row['pixels']:.0f}% of the pixels"
            for row in result["reliability"]
        ],
    }
    return [line for title, lines in sections.items() if lines for line in ("", title, *lines)]
