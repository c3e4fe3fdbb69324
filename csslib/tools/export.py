"""`export`: one ONNX file from images of any size to masks of class ids."""

import hashlib
import json
from importlib.util import find_spec
from pathlib import Path

from csslib.errors import UserError
from csslib.inference.segmenter import Segmenter
from csslib.readers import output_provenance
from csslib.runs.files import write_atomically
from csslib.runs.run import Run, load


def export(
    run: str | Path | Run,
    out: str | Path,
    step: int | None = None,
    overwrite: bool = False,
    int8: bool = False,
    photos: str | Path | None = None,
    confidence: bool = False,
) -> Path:
    """Write a run's model as an ONNX file that includes its resizing, normalization and tiling.

    The input `photo` is B×H×W×3 uint8 RGB, and the output `mask` is B×H×W int32. A tiled model takes B = 1. A model
    with `bands` or a `photo_range` takes B×H×W×C values as its training files store them, as float32 if it has a range.
    The metadata has `classes`, `photo_options`, `tile` and `class_tiles`, as JSON.

    Args:
        run: The run, its directory or a model file.
        out: The path to write, which ends in .onnx.
        step: The step whose model is exported; the last by default.
        overwrite: Whether to replace a file other than an unmodified export of the same model.
        int8: Whether to quantize a transformer's linear layers. Nothing is written unless the result agrees with the
            float model on each class.
        photos: The image or directory on which `int8` is validated; by default the packaged underwater images.
        confidence: Whether to add the output `confidence`: B×H×W float32 probabilities of the predicted classes.

    Returns:
        The path of the file.

    Example:
        >>> session = onnxruntime.InferenceSession(csslib.export("runs/mine", "model.onnx"))
    """
    if missing := [name for name in ("onnx", "onnxscript", *["onnxruntime"] * int8) if not find_spec(name)]:
        raise UserError(f"Export needs more packages: pip install {' '.join(missing)}")
    from onnx.helper import set_model_props

    from csslib.tools.onnx_graphs import build_onnx_model

    path = Path(out).expanduser()
    if path.suffix != ".onnx":
        raise UserError(f"`out` must end in .onnx, not be {path}.")
    if photos is not None and not int8:
        raise UserError("`photos` only validates an 8-bit export. Give int8 too, or omit `photos`.")
    model = load(run, step, device="cpu", precision="float32")
    origin = output_provenance.format_origin(output_provenance.MODEL, _compute_digest(model, int8))
    if not overwrite:
        output_provenance.validate_replaceable({path: origin})
    if int8:
        from csslib.tools.int8 import build_int8_model

        graph = build_int8_model(model, photos, confidence)
    else:
        graph = build_onnx_model(model, confidence)
    metadata = {"classes": model.classes, "photo_options": model.network.architecture.photo_options, "tile": model.tile}
    metadata["class_tiles"] = dict(model.outputs.class_tiles)
    properties = {name: json.dumps(value) for name, value in metadata.items()}
    set_model_props(graph, properties | {"stamp": output_provenance.format_stamp(origin)})
    with write_atomically(path) as temporary:
        temporary.write_bytes(output_provenance.seal_content(graph.SerializeToString()))
    return path


def _compute_digest(model: Segmenter, int8: bool) -> bytes:
    digest = hashlib.sha256(json.dumps(model.classes).encode() + b"int8" * int8)
    for tensor in model.network.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.digest()
