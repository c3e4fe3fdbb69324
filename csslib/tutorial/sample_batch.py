"""A batch of one step's images and labels, which the course experiments on."""

from dataclasses import dataclass

from torch import Tensor

from csslib.model.network import ClassMap


@dataclass
class SampleBatch:
    """A batch at the network's input size. Labels are output indices, with −1 for ignored pixels."""

    photos: Tensor  # B×3×H×W uint8
    labels: Tensor  # B×H×W, as training sees them
    truth: Tensor  # B×H×W, with every class, which training never sees
    old: int  # the number of outputs before this step
    outputs: ClassMap  # of the last step
    credit: str = ""  # the attribution of the images

    @property
    def names(self) -> tuple[str, ...]:
        """The class names, by output index."""
        return self.outputs.names

    def busiest(self, count: int) -> list[int]:
        """Return the indices of the `count` images whose ground truth is divided most evenly among most classes."""
        diversity = [float(truth.unique(return_counts=True)[1].sqrt().sum()) for truth in self.truth]
        return sorted(range(len(diversity)), key=diversity.__getitem__, reverse=True)[:count]
