import re
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import csslib
from csslib.cli import main
from csslib.data.shapes import SyntheticSample
from csslib.inference.segmenter import Segmenter
from csslib.readers.images import read_image
from csslib.tools import int8
from csslib.tools.onnx_graphs import export_function

SMALL = {"backbone": "vit_tiny_patch16_224", "pretrained": False, "size": 64}


@pytest.fixture(scope="module")
def transformer(tiny_for, tmp_path_factory):
    """In tiles, so that its 8-bit layers lie in a loop's body."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", partial(timm.create_model, depth=4))  # tracing takes seconds per block
        yield csslib.train(**tiny_for("ridge", task=None, **SMALL), tile=64, out=tmp_path_factory.mktemp("vit") / "run")


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index in range(3):
        SyntheticSample(f"a{index}").photo().save(directory / f"{index}.png")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [256, 32])
def test_outliers_leave_a_layer_accurate(outputs):
    torch.manual_seed(0)
    linear = nn.Linear(64, outputs).requires_grad_(False)
    tokens = torch.randn(1, 50, 64)
    if outputs > 64:
        tokens[..., 3] = 200 + 10 * tokens[..., 3]  # a channel, as after DINOv2's norms
    else:
        tokens[:, 0] *= 200  # a token, as after its activations
    mean = tokens[0, 1:].mean(0)
    layer = int8.Int8Linear(linear, mean, (tokens[0] - mean).abs().amax(0))
    graph = export_function(layer, {"tokens": (tokens, [])}, ["outputs"], layer)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    error = torch.from_numpy(session.run(None, {"tokens": tokens.numpy()})[0]) - linear(tokens)
    assert error[0, 1:].square().mean().sqrt() < 0.05 * linear(tokens)[0, 1:].std(0).mean()
    assert 2 * 255 * layer.quantized.int().abs().max() < 2**15


@given(st.sampled_from([None, [2], [4, 3, 1], [2, 1, 5]]), st.sampled_from([None, (-3.0, 900.0)]))
def test_a_validation_image_is_stored_as_the_model_reads_it(bands, photo_range):
    image = np.random.default_rng(0).integers(0, 256, (7, 6, 3), np.uint8)
    read = read_image(int8.to_stored_values(Image.fromarray(image), bands, photo_range), None, bands, photo_range)
    assert np.array_equal(read, image[..., [0, 0, 0]] if bands == [2] else image)


@pytest.mark.slow
def test_a_tiled_transformer_is_smaller_and_agrees_as_printed(transformer, image_directory, tmp_path, caplog):
    images = [read_image(file) for file in image_directory.iterdir()]
    file = tmp_path / "model.onnx"
    assert not main(["export", str(transformer.path), f"--out={file}", "--int8", f"--photos={image_directory}"])
    session = onnxruntime.InferenceSession(file)
    model = csslib.load(transformer, precision="float32")
    exported = np.concatenate([session.run(None, {"photo": np.asarray(image)[None]})[0] for image in images])
    size, percentage = map(
        float, re.search(r"takes ([\d.]+) MB.* on ([\d.]+)% of the pixels of 3 images", caplog.text).groups()
    )
    assert len(np.unique(exported)) > 1 and percentage > 95
    assert percentage == pytest.approx(100 * (exported == model.predict(images)).mean(), abs=0.1)
    assert size == pytest.approx(file.stat().st_size / 1e6, abs=0.1)
    assert file.stat().st_size < transformer.get_model_file().stat().st_size / 2 and b"csslib/" not in file.read_bytes()


@pytest.mark.parametrize(
    ("changed_rows", "message"),
    [(slice(0, 4), "on 99.0% of the pixels.*disc 0.0%"), (slice(376, 400), "on 94.0% of the pixels")],
    ids=["a small class vanishes", "too many pixels change"],
)
def test_a_model_that_disagrees_is_not_written(
    transformer, image_directory, tmp_path, monkeypatch, changed_rows, message
):
    expected = np.zeros((400, 100), np.uint8)
    expected[:4] = 1
    expected[200:] = 2
    actual = expected.copy()
    actual[changed_rows] = 0
    monkeypatch.setattr(Segmenter, "predict", lambda *_: expected)
    monkeypatch.setattr(int8, "quantize_linear_layers", lambda *_: None)
    monkeypatch.setattr(int8, "build_onnx_model", lambda *_: onnx.ModelProto())
    monkeypatch.setattr(int8, "predict_with_graph", lambda _, images: [actual] * len(images))
    with pytest.raises(csslib.UserError, match=message):
        csslib.export(transformer, tmp_path / "model.onnx", int8=True, photos=image_directory)
    assert not list(tmp_path.iterdir())


def test_packaged_images_that_lack_a_class_do_not_validate_a_model(transformer, tmp_path, monkeypatch):
    monkeypatch.setattr(Segmenter, "predict", lambda *_: np.zeros((32, 32), np.uint8))
    with pytest.raises(csslib.UserError, match="show no 'disc', 'square'.*Give `photos`"):
        csslib.export(transformer, tmp_path / "model.onnx", int8=True)
    assert not list(tmp_path.iterdir())


def test_invalid_options_are_refused_before_export(transformer, trained, tmp_path):
    for run, options, message in (
        (trained, {"int8": True}, "this model has tiny"),
        (transformer, {"photos": tmp_path}, "Give int8 too"),
        (transformer, {"int8": True, "photos": tmp_path}, "hold no images"),
        (transformer, {"int8": True, "photos": tmp_path / "absent.jpg"}, "absent.jpg"),
    ):
        with pytest.raises(csslib.UserError, match=message):
            csslib.export(run, tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())
