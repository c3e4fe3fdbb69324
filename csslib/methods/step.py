"""What methods and plugins work with: one learning step, and the phases that train it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from csslib.config import Config
from csslib.data.loader import count_epoch_iterations, one_pass
from csslib.data.scenario import StepDataset
from csslib.losses.objective import LossDict
from csslib.model.encoder_decoder import EncoderDecoder, Output
from csslib.model.network import Network
from csslib.runtime.caches import GIB, TensorCache, compute_fingerprint
from csslib.runtime.compilation import build_block_caller
from csslib.runtime.hardware import DeviceContext
from csslib.training.loop import compute_polynomial_decay


@dataclass
class Step:
    """One learning step, as a method sees it."""

    index: int
    config: Config
    hardware: DeviceContext
    data: StepDataset  # this step's images, in which only this step's classes are labeled
    network: EncoderDecoder  # the student, already expanded
    teacher: EncoderDecoder | None  # the previous step's network, frozen; None in step 0
    old: int  # the number of classes before this step, background included
    new: int  # the number of classes that this step adds
    has_background: bool = True  # if not, output 0 means "not yet known"
    memory: dict[str, Tensor] = field(default_factory=dict)  # checkpointed, and passed to the next step
    modules: nn.ModuleDict = field(default_factory=nn.ModuleDict)  # trained and checkpointed within this step
    on_cpu: Collection[str] = ()  # the entries of `memory` that are not moved to the device
    earlier_image_counts: Sequence[int] = ()  # the number of training images of each earlier step
    output_tiles: Mapping[int, int] = field(default_factory=dict)  # as `ClassMap.get_output_tiles` returns
    # A method may set the next three as the step starts, as inputs of warm-up and realignment.
    rehearsed: tuple[Tensor, Tensor] = (torch.empty(0), torch.empty(0))  # M×3×size×size images, M×size×size labels
    negatives: Tensor | None = None  # N×C synthetic features of the old classes, after the activation
    head_start: Tensor | float = 0  # new×C offset of the weights that the new outputs start at and decay towards
    _frozen_features: TensorCache = field(default_factory=lambda: TensorCache(GIB), repr=False)

    def get_teacher(self) -> EncoderDecoder:
        """Return `teacher`, in a hook that runs only after step 0."""
        assert self.teacher is not None, f"step {self.index} has no teacher"
        return self.teacher

    def load_memory(self, memory: dict[str, Tensor]) -> None:
        """Add saved entries to `memory`, on the device unless they are in `on_cpu`."""
        for name, values in memory.items():
            self.memory[name] = values if name in self.on_cpu else values.to(self.hardware.device)

    def forward(self, network: EncoderDecoder, images: Tensor, size: tuple[int, ...]) -> Output:
        """Run the student or the teacher on B×3×H×W uint8 `images`, cached or compiled. The logits have `size`."""
        return network.classify(self._compute_features(network, images), size)

    def encode(self, network: Network, images: Tensor) -> Tensor:
        """Return the B×C×h×w features of a frozen `network`: the teacher, or the student's `for_inference()`."""

        def encode_uncached(batch: Tensor) -> list[Tensor]:
            return [network.encode(batch, self.hardware.caches.get_prefix(network, batch))]

        with torch.no_grad(), self.hardware.autocast():
            if self.config.crop or not images.is_cpu:
                return encode_uncached(images)[0]
            if network is self.teacher:
                return self._compute_features(self.get_teacher(), images)[-1]
            return self._frozen_features.map_images(encode_uncached, images, compute_fingerprint(network, "encode"))[0]

    def one_pass(self, label_stride: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (images, labels) with each image once, unaugmented. Each process gets a shard: see `all_reduce`."""
        return (batch[:2] for batch in one_pass(self.data, self.config, self.hardware, label_stride))

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over all processes."""
        return self.hardware.all_reduce(values)

    def _compute_features(self, network: EncoderDecoder, images: Tensor) -> list[Tensor]:
        call = build_block_caller(self.config)
        if self.config.crop:  # no crop occurs twice, so caching would not help
            return network.features(images, call)

        def compute_uncached(batch: Tensor) -> list[Tensor]:
            return network.features(batch, call, self.hardware.caches.get_prefix(network, batch))

        if network is self.teacher:
            return self._frozen_features.map_images(compute_uncached, images, "teacher")
        return compute_uncached(images)


@dataclass
class Phase:
    """A sequence of iterations with one optimizer, which is logged, checkpointed and resumed."""

    name: str
    updates: int  # the number of iterations
    optimiser: torch.optim.Optimizer
    loss: Callable[[Any], LossDict]  # the unweighted terms of one batch
    batches: Callable[[range], Iterator[Any]]  # one for each of these iterations; torch is seeded before each
    weights: dict[str, float] = field(default_factory=dict)  # of the terms; 1 if not named
    schedule: Callable[[float], float] = compute_polynomial_decay
    clip: float = 0  # the limit on the gradient's norm; 0 for none
    epoch: int = 100  # the minimum number of iterations between checkpoints
    cuda_graphs: bool = False  # whether batches are `Batch`es, and an iteration may be recorded once and replayed


PhaseFactory = Callable[[Step], Phase | None]  # builds a phase, or does work that needs no iterations


def count_iterations(config: Config, step_index: int, image_count: int, num_new_classes: int) -> int:
    """Return the number of iterations of a step's main phase: its epochs, unless an iteration limit is lower."""
    limits = [config.epochs * count_epoch_iterations(image_count, config), config.iterations]
    if step_index and config.later_iterations:
        limits.append(config.later_iterations * num_new_classes)
    return min(limit for limit in limits if limit)
