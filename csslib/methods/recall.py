"""RECALL (Maracani et al., 2021): a frozen encoder, and external images labeled by the earlier steps' decoders."""

import random
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.func import functional_call

from csslib.config import Config, PathText, option
from csslib.data.dataset import Dataset
from csslib.data.loader import Batch
from csslib.data.shapes import SyntheticSample
from csslib.data.transforms import image_to_tensor, resize_images
from csslib.errors import UserError
from csslib.losses.objective import LossDict
from csslib.losses.pixelwise import cross_entropy
from csslib.methods.base import Method
from csslib.methods.hooks import Groups, MergedState
from csslib.methods.registry import register
from csslib.methods.rehearsal import mix_rehearsed_images
from csslib.methods.step import Step
from csslib.model.encoder_decoder import Output
from csslib.model.upsampling import upsample
from csslib.readers.images import compute_file_digest, find_images, read_image

HELPER_PREFIX = "helper."  # of the memory's keys; "helper" is RECALL's name for an earlier step's decoder


def inpaint_labels(labels: Tensor, teacher: Tensor) -> Tensor:
    """Return B×H×W `labels` with background and ignored pixels set to the class that the `teacher` logits predict."""
    return torch.where(labels > 0, labels, teacher.max(1).indices)


def combine_helper_labels(logits: list[Tensor]) -> Tensor:
    """Return B×H×W labels from each helper's `logits`, oldest first. A helper decides only the classes it added."""
    labels = logits[0].max(1).indices
    for earlier, later in pairwise(logits):
        predicted = later.max(1).indices
        labels = torch.where(predicted >= earlier.shape[1], predicted, labels)
    return labels


@register
class Recall(Method):
    """Its terms are the cross-entropy of the step's images, `segmentation`, and of the external ones, `recalled`."""

    name = "recall"
    color = "#FF9E9E"
    shares_background = False
    stored_state = "external images and decoders"
    needs_extra_images = True
    image_directory_settings = ("outside",)

    class Settings(Config):
        outside: PathText | None = option(
            None, "a directory of unlabeled images that show the old classes; on shapes, more are generated", "extend"
        )
        outside_photos: int = option(100, "how many of those are used", "extend", ge=1, le=10**5)

    config: Settings

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        defaults = {"outside_photos": 2000, "later_lr": 5e-4} if config.preset == "paper" else {}
        return defaults | {"later_encoder_lr": 0, "prior": 0, "weights": {"recalled": 1}}

    @classmethod
    def validate_inputs(cls, config: Settings, dataset: Dataset) -> None:
        super().validate_inputs(config, dataset)
        if not config.outside and config.data != "shapes":
            raise UserError(
                "recall needs unlabeled images that show the old classes. Give their directory as `outside`."
            )
        if config.outside and not any(_find_external_files(config.outside, config.seed, dataset)):
            raise UserError(f"Every image in outside={config.outside} belongs to the data set. Give other images.")

    @torch.no_grad()
    def before_step(self, step: Step) -> None:
        """Store the teacher's decoder and classifier as a helper, and label the external images with all helpers."""
        teacher = step.get_teacher()
        for name, values in teacher.state_dict().items():
            if not name.startswith("encoder."):
                step.memory[f"{HELPER_PREFIX}{step.old}.{name}"] = values.to(torch.float32, copy=True)
        size = (step.config.size, step.config.size)
        pairs = []
        for image in islice(self.read_external_images(step), self.config.outside_photos):
            resized = resize_images(image_to_tensor(image), size)
            with step.hardware.autocast():
                c5 = step.forward(teacher, step.hardware.to_device(resized), (1, 1)).stages[-1]
                logits = [upsample(low_res_logits, size) for low_res_logits in run_helpers(step, c5)]
            pairs.append((resized, combine_helper_labels(logits).short().cpu()))
        images, labels = map(torch.cat, zip(*pairs, strict=True))
        step.rehearsed = images, labels

    def read_external_images(self, step: Step) -> Iterator[Image.Image]:
        """Yield the images of `outside`, or generated ones, in the same order in every step."""
        if not self.config.outside:
            return (SyntheticSample(f"outside_{index}").photo() for index in range(self.config.outside_photos))
        files = _find_external_files(self.config.outside, step.config.seed, step.data.dataset)
        return (read_image(file, **step.network.architecture.photo_options) for file in files)

    def batches(self, step: Step, batches: Iterator[Batch]) -> Iterator[Batch]:
        return mix_rehearsed_images(step, batches)

    def loss(self, student: Output, teacher: Output, labels: Tensor) -> LossDict:
        """Both terms are in `extra_loss`, which can distinguish the external images."""
        return {}

    def extra_loss(self, step: Step, batch: Batch, student: Output, teacher: Output | None) -> LossDict:
        assert teacher
        is_external = batch.ids < 0
        labels = torch.where(is_external[:, None, None], batch.labels, inpaint_labels(batch.labels, teacher.logits))
        losses = cross_entropy(student.logits, labels)
        return {"segmentation": (losses * ~is_external).mean(), "recalled": (losses * is_external).mean()}

    @classmethod
    def merge_state(cls, memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
        """Discard the helpers, whose outputs have the numbering from before the edit."""
        return dict.fromkeys(name for name in memory if name.startswith(HELPER_PREFIX))


def run_helpers(step: Step, c5: Tensor) -> Iterator[Tensor]:
    """Yield each stored helper's logits for the encoder's last map `c5`, oldest first."""
    teacher = step.get_teacher()
    helpers: dict[int, dict[str, Tensor]] = {}
    for key in (key for key in step.memory if key.startswith(HELPER_PREFIX)):
        _, num_classes, name = key.split(".", 2)
        helpers.setdefault(int(num_classes), {})[name] = step.memory[key]
    for _, state in sorted(helpers.items()):
        decoder = {name.removeprefix("decoder."): values for name, values in state.items() if "decoder" in name}
        features = teacher.activate(functional_call(teacher.decoder, decoder, c5))
        yield F.conv2d(features, state["classifier.weight"], state["classifier.bias"])


def _find_external_files(directory: str, seed: int, dataset: Dataset) -> Iterator[Path]:
    """Yield the images in `directory`, shuffled, except copies of the data set's training and validation images."""
    files = find_images(directory)
    digests = {sample.photo_digest for sample in (*dataset.train, *dataset.val)}
    return (file for file in random.Random(seed).sample(files, len(files)) if compute_file_digest(file) not in digests)
