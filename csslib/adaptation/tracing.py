"""Find the classifier and the backbone stages of any segmentation network, from one forward pass."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from csslib.errors import UserError

CLASSIFIER_TYPES = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
NUM_STAGES = 4  # C2 to C5 of eq. 7
MAX_PREFIX_TOKENS = 8  # class and register tokens


@dataclass
class Trace:
    """A forward pass whose autograd graph is cut after every convolution and linear layer."""

    output: Any = None
    modules: dict[str, Any] = field(default_factory=dict)  # each module's output, in order of completion
    inputs: dict[str, tuple] = field(default_factory=dict)  # each module's positional arguments
    leaves: dict[str, Tensor] = field(default_factory=dict)  # each layer's output, as a leaf of the graph
    input_sums: list[Tensor] = field(default_factory=list)  # the sum of each layer's input

    def find_sources(self, scalar: Tensor) -> dict[str, Tensor]:
        """Return the gradient of `scalar` at each layer that reaches it through no other layer."""
        if not scalar.requires_grad:
            return {}
        gradients = torch.autograd.grad(scalar, list(self.leaves.values()), retain_graph=True, allow_unused=True)
        return {name: gradient for name, gradient in zip(self.leaves, gradients, strict=True) if gradient is not None}


@contextmanager
def register_hooks(modules: Mapping[str, nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook(name, module, inputs, output)` after each of `modules`, inside the `with` block only."""
    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


def trace_model(model: nn.Module, images: Tensor) -> Trace:
    """Run `model` on B×C×H×W `images` in evaluation mode, and restore each module's mode."""
    trace = Trace()

    def record_output(name: str, module: nn.Module, inputs: tuple, output: Any) -> Any:
        if isinstance(module, CLASSIFIER_TYPES):
            trace.input_sums.append(inputs[0].sum())
            trace.leaves[name] = output.detach().requires_grad_()
            output = trace.leaves[name].clone()  # an in-place activation may follow
        trace.modules[name] = output
        trace.inputs[name] = inputs
        return output

    modes = {module: module.training for module in model.modules()}
    try:
        with register_hooks(dict(model.named_modules()), record_output):
            trace.output = model.eval()(images)
    finally:
        for module, training in modes.items():
            module.training = training
    return trace


def count_channels(layer: nn.Module) -> tuple[int, int]:
    """Return the numbers of input and output channels of a convolution or a linear `layer`."""
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        return layer.in_channels, layer.out_channels
    assert isinstance(layer, nn.Linear)
    return layer.in_features, layer.out_features


def find_output_layers(model: nn.Module, trace: Trace, num_outputs: int) -> list[str]:
    """Return the names of the layers with `num_outputs` channels that feed no other layer: all heads' classifiers."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, CLASSIFIER_TYPES)}
    excluded = set(trace.find_sources(torch.stack(trace.input_sums).sum()))
    untraced = layers.keys() - trace.leaves.keys()  # a head that runs only in training mode is among these
    if any(count_channels(layers[name])[0] == num_outputs for name in untraced):
        excluded |= untraced
    return [name for name, layer in layers.items() if name not in excluded and count_channels(layer)[1] == num_outputs]


def convert_to_feature_map(output: Any, image_size: tuple[int, ...]) -> Tensor | None:
    """Return a module's B×C×h×w, B×h×w×C or B×tokens×C `output` as B×C×h×w, or None if it is none of those."""
    if isinstance(output, tuple) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        return None
    height, width = image_size
    if output.ndim == 4:
        errors = [abs(math.log(output.shape[axis] * width / (output.shape[axis + 1] * height))) for axis in (1, 2)]
        return output.permute(0, 3, 1, 2) if errors[0] < errors[1] - 0.2 and errors[0] < 0.1 else output
    if output.ndim == 3:
        strides = (1, 2, 4, 8, 14, 16, 32, 64)
        grids = [(fn(height / stride), fn(width / stride)) for stride in strides for fn in (math.ceil, math.floor)]
        grids = [grid for grid in grids if 0 <= output.shape[1] - math.prod(grid) <= MAX_PREFIX_TOKENS and all(grid)]
        if grids:
            return output[:, -math.prod(grids[0]) :].mT.unflatten(2, grids[0])
    return None


def find_stages(model: nn.Module, trace: Trace, image_size: tuple[int, ...], output_layers: list[str]) -> list[str]:
    """Return the names of up to four backbone blocks: the last at each resolution, or else evenly spaced ones.

    No block contains one of the `output_layers`, whose channel count changes when a class is added.
    """
    sizes = {name: sum(map(torch.numel, model.get_submodule(name).parameters())) for name in trace.modules}
    maps = {name: convert_to_feature_map(output, image_size) for name, output in trace.modules.items()}
    areas = {name: features[0, 0].numel() for name, features in maps.items() if features is not None}
    # The backbone is the first child to run, if it is large. Otherwise the blocks are the model's own children.
    first_child = next((name for name in trace.modules if name and "." not in name and sizes[name]), "")
    is_backbone = sizes[first_child] > sizes[""] / 5 and any(name.startswith(f"{first_child}.") for name in areas)
    prefix = f"{first_child}." if is_backbone else ""
    candidates = [name for name, area in areas.items() if name and name.startswith(prefix) and sizes[name] and area > 1]
    candidates = [name for name in candidates if not any(f"{layer}.".startswith(f"{name}.") for layer in output_layers)]
    candidates = [name for name in candidates if list(model.get_submodule(name).children())] or candidates
    while True:
        blocks = [name for name in candidates if not any(name.startswith(f"{other}.") for other in candidates)]
        parents = [name for name in blocks if any(other.startswith(f"{name}.") for other in candidates)]
        if len(blocks) >= NUM_STAGES or not parents:
            break
        candidates.remove(max(parents, key=sizes.__getitem__))
    if not blocks:
        raise UserError("No module returns a feature map. Name the backbone's blocks in SegmenterAdapter's `stages`.")
    deepest = min(reversed(blocks), key=areas.__getitem__)  # later blocks belong to the decoder
    blocks = blocks[: blocks.index(deepest) + 1]
    by_resolution = list({areas[name]: name for name in blocks}.values())
    if len(by_resolution) >= NUM_STAGES:
        return by_resolution[-NUM_STAGES:]
    return blocks[:: -max(1, len(blocks) // NUM_STAGES)][:NUM_STAGES][::-1]
