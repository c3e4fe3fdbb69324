"""8-bit quantization of a transformer's linear layers for export, and its validation against the float model."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from csslib.data.sources import UNDERWATER
from csslib.data.transforms import image_to_tensor, resize_images
from csslib.errors import UserError
from csslib.inference.segmenter import Segmenter, find_image_files
from csslib.model.network import is_transformer
from csslib.readers.images import read_image
from csslib.readers.tiff import list_pages
from csslib.runtime.progress import log
from csslib.tools.onnx_graphs import build_onnx_model

MAX_WEIGHT = 64  # AVX2 adds two products of a byte and a weight in 16 bits, which larger weights would saturate
CALIBRATION_IMAGES = 4
VALIDATION_IMAGES = 16
MAX_SEARCHED_IMAGES = 128  # for the classes that the first VALIDATION_IMAGES lack
MIN_CLASS_PIXELS = 256  # a class with fewer predicted pixels has no reliable IoU
MIN_PIXEL_AGREEMENT = 0.95
MIN_CLASS_IOU = 0.8  # between the 8-bit and the float model's masks


class Int8Linear(nn.Module):
    """An 8-bit replacement for `linear`, which runs only in ONNX.

    Inputs are rounded to 256 levels that span them all, so outliers would leave few levels for the rest. After a norm,
    the outliers are in some channels, whose range moves into the weights (SmoothQuant, Xiao et al., ICML 2023). After
    the MLP's activation they are in some tokens, so there each token has its own scale.

    Args:
        linear: The float layer.
        mean: The mean of each input channel.
        max_deviation: The largest distance of each input channel from `mean`.
    """

    def __init__(self, linear: nn.Linear, mean: Tensor, max_deviation: Tensor) -> None:
        super().__init__()
        weight = linear.weight
        self.is_per_token = linear.in_features > linear.out_features
        self.mean = nn.Buffer(mean)
        self.gain = nn.Buffer((weight.norm(dim=0).clamp(min=1e-5) / max_deviation.clamp(min=1e-3)).sqrt())
        scaled = weight if self.is_per_token else weight / self.gain
        self.scale = nn.Buffer(scaled.abs().amax(1).clamp(min=1e-12) / MAX_WEIGHT)
        self.quantized = nn.Buffer((scaled.T / self.scale).round().to(torch.int8).contiguous())
        correction = mean @ (weight.T - self.quantized * self.scale if self.is_per_token else weight.T)
        self.bias = nn.Buffer(correction if linear.bias is None else correction + linear.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map …×in_features `tokens` to …×out_features."""
        if not self.is_per_token:
            return self._multiply_int8((tokens - self.mean) * self.gain) + self.bias
        peak = tokens.amax(-1, keepdim=True).maximum(-tokens.amin(-1, keepdim=True)).clamp(min=1e-6)
        return self._multiply_int8(tokens * (1 / peak)) * peak + self.bias

    def _multiply_int8(self, tokens: Tensor) -> Tensor:
        """Use standard operators, which onnxruntime fuses into one."""
        quantized, scale, zero_point = torch.onnx.ops.symbolic_multi_out(
            "DynamicQuantizeLinear",
            [tokens],
            dtypes=[torch.uint8, torch.float32, torch.uint8],
            shapes=[tokens.shape, (), ()],
        )
        inputs = [quantized, self.quantized, zero_point]
        shape = (*tokens.shape[:-1], len(self.scale))
        sums = torch.onnx.ops.symbolic("MatMulInteger", inputs, dtype=torch.int32, shape=shape)
        return sums.float() * (scale * self.scale)


def build_int8_model(model: Segmenter, source: str | Path | None, confidence: bool) -> onnx.ModelProto:
    """Quantize `model` in place, convert it, and raise a UserError unless it agrees with the float model.

    Args:
        model: A float32 transformer model on the CPU.
        source: The image or directory to compare them on. Without one, the packaged images must show every class.
        confidence: As in `build_onnx_model`.

    Returns:
        The 8-bit graph.
    """
    if not is_transformer(backbone := model.network.architecture.backbone):
        raise UserError(f"int8 needs a vit_ backbone, and this model has {backbone}. Export it without int8.")
    images, masks, unchecked = _predict_reference_masks(model, source)
    if unchecked and source is None:
        raise UserError(
            f"Nothing was written: the packaged underwater images show no {', '.join(unchecked)}, so the 8-bit model "
            "cannot be validated. Give `photos`, a directory of images that show every class; they need no labels."
        )
    float_size = sum(tensor.nbytes for tensor in model.network.state_dict().values())
    quantize_linear_layers(model)
    graph = build_onnx_model(model, confidence)
    agreement, ious = compare_masks(masks, predict_with_graph(graph, images))
    summary = (
        f"agrees with the float one on {agreement:.1%} of the pixels of {len(images)} images from "
        f"{source or 'the packaged underwater data'}. IoU between their masks: "
        + ", ".join(f"{model.classes[class_id]} {iou:.1%}" for class_id, iou in ious.items())
    )
    if agreement < MIN_PIXEL_AGREEMENT or min(ious.values(), default=0) < MIN_CLASS_IOU:
        raise UserError(
            f"Nothing was written: the 8-bit model {summary}. It needs {MIN_PIXEL_AGREEMENT:.0%} of the pixels, and "
            f"{MIN_CLASS_IOU:.0%} IoU for each class. Export it without int8."
        )
    log.info(f"The 8-bit model takes {graph.ByteSize() / 1e6:.1f} MB instead of {float_size / 1e6:.1f}. It {summary}.")
    if unchecked:
        log.warning(f"Not validated, since the float model finds none in these images: {', '.join(unchecked)}.")
    return graph


def quantize_linear_layers(model: Segmenter) -> None:
    """Replace `model`'s linear layers, after which it can only be exported. The head and attention stay in float."""
    linears = {name: layer for name, layer in model.network.named_modules() if isinstance(layer, nn.Linear)}
    statistics: dict[nn.Module, list[Tensor]] = {}

    def record_inputs(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        tokens = inputs[0].flatten(0, -2)
        statistics.setdefault(layer, []).append(torch.stack([tokens.amin(0), tokens.mean(0), tokens.amax(0)]))

    for layer in linears.values():
        layer.register_forward_pre_hook(record_inputs)
    size = model.network.architecture.size
    for file in _interleave_files(UNDERWATER / "train" / "images", CALIBRATION_IMAGES)[:CALIBRATION_IMAGES]:
        model.compute_scores(resize_images(image_to_tensor(read_image(file)), (size, size)))
    for name, layer in linears.items():
        if layer in statistics:
            minima, means, maxima = torch.stack(statistics[layer], 1)
            mean = means.mean(0)
            max_deviation = (maxima.amax(0) - mean).maximum(mean - minima.amin(0))
            model.network.set_submodule(name, Int8Linear(layer.requires_grad_(False), mean, max_deviation))


def predict_with_graph(graph: onnx.ModelProto, images: list[np.ndarray]) -> list[np.ndarray]:
    """Return the H×W mask that onnxruntime computes with `graph` for each of the H×W×C `images`."""
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    return [session.run(["mask"], {"photo": image[None]})[0][0] for image in images]


def compare_masks(expected: list[np.ndarray], actual: list[np.ndarray]) -> tuple[float, dict[int, float]]:
    """Return the fraction of equal pixels, and {class id: IoU} for classes with MIN_CLASS_PIXELS in either."""
    intersections: Counter[int] = Counter()
    unions: Counter[int] = Counter()
    for first, second in zip(expected, actual, strict=True):
        intersections += _count_pixels(first[first == second])
        unions += _count_pixels(first) + _count_pixels(second[first != second])
    ious = {i: intersections[i] / union for i, union in sorted(unions.items()) if union >= MIN_CLASS_PIXELS}
    return intersections.total() / sum(mask.size for mask in expected), ious


def to_stored_values(
    image: Image.Image, bands: Sequence[int] | None = None, photo_range: Sequence[float] | None = None
) -> np.ndarray:
    """Return H×W×C values that a model with `bands` and `photo_range` reads as RGB `image`; with one band, its red."""
    values = np.asarray(image)
    if bands:
        values = values[..., [list(bands).index(band) if band in bands else 0 for band in range(1, max(bands) + 1)]]
    if photo_range:
        low, high = photo_range
        values = (low + values * ((high - low) / 255)).astype(np.float32)
    return np.ascontiguousarray(values)


def _predict_reference_masks(
    model: Segmenter, source: str | Path | None
) -> tuple[list[np.ndarray], list[np.ndarray], list[str]]:
    """Return images as the graph takes them, the float model's masks, and the names of the classes that those lack."""
    images: list[np.ndarray] = []
    masks = []
    counts: Counter[int] = Counter()
    missing = set(model.classes)
    files = _interleave_files(Path(source or UNDERWATER / "val" / "images").expanduser(), VALIDATION_IMAGES)
    for file in files[:MAX_SEARCHED_IMAGES]:
        image = model.read_image(file, list_pages(file)[0]) if source else read_image(file)
        values = to_stored_values(image, **model.network.architecture.photo_options)
        mask = model.predict(values)
        pixels = _count_pixels(mask)
        if len(images) < VALIDATION_IMAGES or missing & pixels.keys():
            images.append(values)
            masks.append(mask)
            counts += pixels
            missing = {class_id for class_id in missing if counts[class_id] < MIN_CLASS_PIXELS}
        if len(images) >= VALIDATION_IMAGES and not missing:
            break
    return images, masks, [repr(model.classes[class_id]) for class_id in sorted(missing)]


def _count_pixels(mask: np.ndarray) -> Counter[int]:
    return +Counter(dict(enumerate(np.bincount(mask.ravel()).tolist())))


def _interleave_files(source: Path, count: int) -> list[Path]:
    """Return the images under `source`, ordered so that the first `count` are evenly spaced."""
    files = list(find_image_files(source).values())
    stride = max(1, len(files) // count)
    return [file for offset in range(stride) for file in files[offset::stride]]
