"""Exemplar replay (as in SSUL-M, Cha et al., 2021) over MiB's losses. Unlike the other methods, it stores images."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from csslib.config import Config, option
from csslib.data.loader import Batch
from csslib.data.transforms import image_to_tensor, resize_images, resize_labels
from csslib.methods.hooks import Groups, MergedState
from csslib.methods.mib import DistillationSettings, MiB
from csslib.methods.registry import register
from csslib.methods.rehearsal import mix_rehearsed_images
from csslib.methods.step import Step

IMAGES = "exemplar_photos"  # M×3×size×size uint8, in `step.memory`
LABELS = "exemplar_labels"  # M×size×size int16


def select_exemplars(image_classes: Sequence[set[int]], count: int, rng: random.Random) -> list[int]:
    """Return up to `count` indices into `image_classes`: round-robin, each class takes an unused image that has it."""
    unused = dict(rng.sample(list(enumerate(image_classes)), len(image_classes)))
    selected: list[int] = []
    while len(selected) < count and (classes := sorted(set().union(*unused.values()))):
        for class_index in rng.sample(classes, len(classes)):
            index = next((index for index, present in unused.items() if class_index in present), None)
            if index is not None:
                selected.append(index)
                del unused[index]
    return selected[:count]


@register
class Exemplars(MiB):
    """Fills half of each batch with earlier images, which have only the labels of their own step."""

    name = "exemplars"
    color = "#7F5A28"
    stored_state = "images"
    needs_extra_images = True
    keep_on_cpu = (IMAGES, LABELS)

    class Settings(DistillationSettings):
        exemplars: int = option(100, "how many images are stored, over all classes", "extend", ge=1)

    config: Settings

    @classmethod
    def defaults(cls, config: Config, dataset_name: str) -> dict[str, Any]:
        # The stored images make the new classes rarer, so there is no prior to correct.
        defaults = super().defaults(config, dataset_name) | {"prior": 0}
        return defaults | ({"exemplars": 300} if dataset_name == "ade" else {})

    def before_step(self, step: Step) -> None:
        step.rehearsed = _get_exemplars(step)

    def batches(self, step: Step, batches: Iterator[Batch]) -> Iterator[Batch]:
        return mix_rehearsed_images(step, batches)

    def remember(self, step: Step) -> None:
        images, labels = _get_exemplars(step)
        outputs = step.data.outputs
        size = (step.config.size, step.config.size)
        image_classes = [{index for index in mask.unique().tolist() if index > 0} for mask in labels]
        image_classes += [{outputs[key] for key in sample.pixels.keys() & outputs} for sample in step.data.samples]
        rng = random.Random(f"{step.config.seed} {step.index}")
        pairs = []
        for index in select_exemplars(image_classes, self.config.exemplars, rng):
            if index < len(images):
                pairs.append((images[index, None], labels[index, None]))
            else:
                image, mask = step.data[index - len(images)]
                pairs.append(
                    (resize_images(image_to_tensor(image), size), resize_labels(torch.from_numpy(mask)[None], size))
                )
        step.memory.update(zip((IMAGES, LABELS), map(torch.cat, zip(*pairs, strict=True)), strict=False))

    @classmethod
    def merge_state(cls, memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
        if LABELS not in memory:
            return {}
        new_indices = {old_index: index for index, group in enumerate(groups) for old_index in group}
        lookup = torch.tensor([*(new_indices[old_index] for old_index in sorted(new_indices)), -1])
        return {IMAGES: memory[IMAGES], LABELS: lookup.to(memory[LABELS].dtype)[memory[LABELS].int()]}


def _get_exemplars(step: Step) -> tuple[Tensor, Tensor]:
    return step.memory.get(IMAGES, torch.empty(0)), step.memory.get(LABELS, torch.empty(0))
