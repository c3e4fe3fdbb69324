"""A model as an ONNX graph from images to their masks, whole or in tiles."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from typing import cast

import onnx
import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch import Tensor, nn

from csslib.data.tiles import compute_tile_starts
from csslib.inference.segmenter import Segmenter
from csslib.inference.sliding_window import blend_scores, compute_blend_weights, find_candidate_outputs, merge_scales
from csslib.model.upsampling import upsample

PLACEHOLDER_DOMAIN = "csslib"  # of the nodes that Scan loops replace
OUTPUTS = {"mask": torch.int32, "confidence": torch.float32}
MAX_WEIGHT_BITS = 22  # of torch's fixed-point resizing

Inputs = Mapping[str, tuple[Tensor, Sequence[int]]]  # {name: (an example, its dynamic axes)}


def build_onnx_model(model: Segmenter, confidence: bool = False) -> onnx.ModelProto:
    """Convert `model`, with its preprocessing and tiling.

    Args:
        model: A float32 model on the CPU.
        confidence: Whether to add the output `confidence`: B×H×W probabilities of the predicted classes.

    Returns:
        A graph from `photo`, B×H×W×C, to `mask`, B×H×W class ids. For a tiled model, B is 1.
    """
    options = model.network.architecture.photo_options
    band_count = max([4, *options.get("bands", ())]) if options else 3
    example = torch.zeros(2, 75, 101, band_count, dtype=torch.float32 if options.get("photo_range") else torch.uint8)
    dynamic_axes = (1, 2, 3) if options else (1, 2)
    output_names = list(OUTPUTS)[: 1 + confidence]
    if model.is_tiled:
        return _build_tiled_model(model, example[:1], dynamic_axes, output_names)
    ids = torch.tensor(model.outputs.ids).int()

    def predict_images(images: Tensor) -> list[Tensor]:
        scores = _score_images(model, images).transpose(0, 1)
        size = images.shape[1:3]
        candidates = find_candidate_outputs(scores)
        predicted = upsample(scores.index_select(0, candidates), size).argmax(0)
        masks = ids[candidates].index_select(0, predicted.flatten()).view_as(predicted)
        return [masks, model.compute_probabilities(upsample(scores, size)).amax(0)] if confidence else [masks]

    return export_function(predict_images, {"photo": (example, (0, *dynamic_axes))}, output_names, model.network)


def resize_fixed_point(images: Tensor, size: int) -> Tensor:
    """Resize B×H×W×3 uint8 `images` to B×size×size×3, exactly as `transforms.resize` does, in integer operators.

    On uint8, torch resamples the width and then the height with a triangle filter. It rounds the filter's weights to
    the most fractional bits that fit an int16, and rounds each pass to uint8. ONNX's Resize does neither.
    """
    for axis in (2, 1):
        length = images.shape[axis]
        radius = 2 * cast(int, torch.sym_max(length, size))  # distances are in units of 1 / (2 * size) input pixels
        centers = (2 * torch.arange(size)[:, None] + 1) * length
        indices = (centers - radius + size).clamp(min=0) // (2 * size) + torch.arange(radius // size + 1)
        weights = (radius - ((2 * indices + 1) * size - centers).abs()).clamp(min=0) * (indices < length)
        totals = weights.sum(1, keepdim=True)
        scales = torch.tensor([2**bits for bits in range(MAX_WEIGHT_BITS + 1)])
        peaks = _divide_rounding(weights.amax(1, keepdim=True) * scales, totals).amax(0)
        scale = (scales * (peaks < 2**15)).amax(0, keepdim=True)
        weights = _divide_rounding(weights * scale, totals).int()
        lines = images.movedim(axis, 0)
        windows = lines.flatten(1).index_select(0, indices.clamp(max=length - 1).flatten()).unflatten(0, (size, -1))
        resized = _divide_rounding(weights[:, None] @ windows.int(), scale.int()).clamp(max=255).to(torch.uint8)
        images = resized.reshape(size, *lines.shape[1:]).movedim(0, axis)
    return images


def _divide_rounding(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide non-negative integers, rounding halves up."""
    return (numerator + denominator // 2) // denominator


def _score_images(model: Segmenter, images: Tensor) -> Tensor:
    """Return the B×K×h×w scores of B×H×W×C `images` with their stored values."""
    options = model.network.architecture.photo_options
    bands = (torch.tensor(options.get("bands") or [1, 2, 3]) - 1).expand(3)
    if options.get("bands"):
        images = images.index_select(3, bands)
    elif options.get("photo_range"):  # the first three bands, or the first as gray
        images = images.index_select(3, torch.minimum(bands, bands * ((images.shape[3] - 1) // 2)))
    if options.get("photo_range"):
        low, high = options["photo_range"]
        images = ((images.nan_to_num(low).clamp(low, high) - low) * (255 / (high - low))).round().to(torch.uint8)
    return model.compute_scores(resize_fixed_point(images, model.network.architecture.size).permute(0, 3, 1, 2))


def _build_tiled_model(
    model: Segmenter, example: Tensor, dynamic_axes: Sequence[int], output_names: list[str]
) -> onnx.ModelProto:
    """Loop over the tiles, and then over the mask's rows, so that no scores are held at the image's resolution."""
    num_classes, grid_height, grid_width = _score_images(model, example).shape[1:]
    ids = torch.tensor(model.outputs.ids).int()
    tile_sizes, output_groups = zip(*model.list_scales(), strict=True)

    def score_tile(rows: Tensor, columns: Tensor, image: Tensor) -> list[Tensor]:
        return [_score_images(model, image.index_select(1, rows).index_select(2, columns))[0]]

    def predict_row(*inputs: Tensor) -> list[Tensor]:
        """Takes each scale's row indices and weights, then each scale's scores, column indices and weights."""
        row_inputs = batched(inputs[: 2 * len(tile_sizes)], 2, strict=True)
        shared_inputs = batched(inputs[2 * len(tile_sizes) :], 3, strict=True)
        rows = [
            blend_scores(blend_scores(scores, 1, indices[None], weights[None]), 2, *columns)[:, 0]
            for (indices, weights), (scores, *columns) in zip(row_inputs, shared_inputs, strict=True)
        ]
        row = merge_scales(rows, output_groups)
        return [ids[row.argmax(0)], model.compute_probabilities(row).amax(0)][: len(output_names)]

    def predict_image(image: Tensor) -> list[Tensor]:
        height, width = image.shape[1:3]
        axes = [[compute_tile_starts(length, tile_size) for length in (height, width)] for tile_size in tile_sizes]
        row_inputs: list[Tensor] = []
        shared_inputs: list[Tensor] = []
        for (tops, tile_height), (lefts, tile_width) in axes:
            top, left = (starts.reshape(-1, 1) for starts in torch.meshgrid(tops, lefts, indexing="ij"))
            inputs = [top + torch.arange(tile_height), left + torch.arange(tile_width), image]
            shape = (top.shape[0], num_classes, grid_height, grid_width)
            (scores,) = _add_placeholder("score_tile", inputs, [torch.float32], shape)
            scores = scores.view(tops.shape[0], lefts.shape[0], *shape[1:]).permute(2, 0, 3, 1, 4)
            scores = scores.reshape(num_classes, tops.shape[0] * grid_height, lefts.shape[0] * grid_width)
            row_inputs += compute_blend_weights(torch.arange(height), tops, tile_height, grid_height)
            shared_inputs += [scores, *compute_blend_weights(torch.arange(width), lefts, tile_width, grid_width)]
        dtypes = [OUTPUTS[name] for name in output_names]
        layers = _add_placeholder("predict_row", [*row_inputs, *shared_inputs], dtypes, (height, width))
        return [layer[None] for layer in layers]

    indices, weights = compute_blend_weights(torch.arange(9), torch.arange(1), 9, 2)
    tile_inputs = {
        "rows": (torch.arange(40), [0]),
        "columns": (torch.arange(50), [0]),
        "photo": (example, dynamic_axes),
    }
    row_examples: dict[str, tuple[Tensor, Sequence[int]]] = {}
    shared_examples: dict[str, tuple[Tensor, Sequence[int]]] = {}
    for scale in range(len(tile_sizes)):
        row_examples[f"indices_{scale}"] = (indices[0].clone(), [])
        row_examples[f"weights_{scale}"] = (weights[0].clone(), [])
        shared_examples[f"scores_{scale}"] = (torch.zeros(num_classes, 5, 7), [1, 2])
        shared_examples[f"column_indices_{scale}"] = (indices.clone(), [0])
        shared_examples[f"column_weights_{scale}"] = (weights.clone(), [0])
    loops = {  # each one's body, and its number of scanned inputs
        "score_tile": (export_function(score_tile, tile_inputs, ["scores"], model.network).graph, 2),
        "predict_row": (
            export_function(predict_row, row_examples | shared_examples, output_names).graph,
            len(row_examples),
        ),
    }
    largest = max(filter(None, tile_sizes))
    large = example[:, :1, :1].repeat(1, 3 * largest, 4 * largest, 1)  # one tile would be traced as a constant count
    outer = export_function(predict_image, {"photo": (large, dynamic_axes)}, output_names)
    for name, (body, _) in loops.items():  # the scales share one copy of the weights
        body.CopyFrom(onnx.compose.add_prefix_graph(body, f"{name}/"))
        outer.graph.initializer.extend(body.initializer)
    for node in outer.graph.node:
        if node.domain == PLACEHOLDER_DOMAIN:
            node.CopyFrom(_build_scan_node(node, *loops[node.op_type]))
    outer.opset_import.remove(next(opset for opset in outer.opset_import if opset.domain == PLACEHOLDER_DOMAIN))
    return outer


def _add_placeholder(
    name: str, inputs: list[Tensor], dtypes: list[torch.dtype], shape: Sequence[int]
) -> Sequence[Tensor]:
    operator = f"{PLACEHOLDER_DOMAIN}::{name}"
    return torch.onnx.ops.symbolic_multi_out(operator, inputs, dtypes=dtypes, shapes=[shape] * len(dtypes), version=1)


def _build_scan_node(node: onnx.NodeProto, body: onnx.GraphProto, scan_count: int) -> onnx.NodeProto:
    """Run `body` on each row of `node`'s first `scan_count` inputs, with the others whole, and stack its outputs."""
    pairs = zip(node.input[scan_count:], body.input[scan_count:], strict=True)
    shared = [onnx.helper.make_node("Identity", [outer], [inner.name]) for outer, inner in pairs]
    graph = onnx.helper.make_graph([*shared, *body.node], node.op_type, body.input[:scan_count], body.output)
    return onnx.helper.make_node("Scan", node.input[:scan_count], node.output, body=graph, num_scan_inputs=scan_count)


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., object], network: nn.Module | None) -> None:
        super().__init__()
        self.function = function
        self.network = network

    def forward(self, inputs: list[Tensor]) -> object:
        return self.function(*inputs)


def export_function(
    function: Callable[..., object], inputs: Inputs, output_names: list[str], network: nn.Module | None = None
) -> onnx.ModelProto:
    """Trace `function` of `inputs` to a graph with `output_names`. `network` holds the weights that it uses."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's notes on its own deprecations
        program = torch.onnx.export(
            _FunctionModule(function, network).eval(),
            ([example for example, _ in inputs.values()],),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=([dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values()],),
            verbose=False,
            optimize=False,
        )
    assert program is not None
    _simplify_graph(program.model)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with local paths
    return program.model_proto


def _simplify_graph(model: onnx_ir.Model) -> None:
    """Run the exporter's optimizer without its pattern rewrites, which take most of its time. Runtimes do their own."""
    passes.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    onnx_ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.NameFixPass(),
    )(model)
