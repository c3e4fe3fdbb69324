import json

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import csslib
from csslib.cli import main
from csslib.data.shapes import SyntheticSample
from csslib.data.transforms import image_to_tensor, resize_images
from csslib.runs.files import MODEL, get_step_directory
from csslib.runs.serialization import load_step, save_step
from csslib.tools.onnx_graphs import resize_fixed_point


def write_balanced_model(run, directory):
    """Write a model file whose outputs have equal mean scores, so that it predicts several classes untrained."""
    network, classes, memory = load_step(run.path, 0)
    images = torch.cat([resize_images(image_to_tensor(SyntheticSample(f"a{i}").photo()), (32, 32)) for i in range(4)])
    with torch.no_grad():
        bias = network.weight[-1] if network.architecture.head == "ridge" else network.classifier.bias
        bias -= network.score(network.encode(images).float(), images).mean((0, 2, 3))
    save_step(directory, 0, network, classes, memory)
    return get_step_directory(directory, 0) / MODEL


@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from([16, 32, 224, 336]))
@example(3024, 40, 224)
@example(480, 640, 336)
@example(224, 448, 224)
def test_fixed_point_resizing_equals_predict(height, width, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    inputs = image_to_tensor(image)
    actual = resize_fixed_point(inputs.permute(0, 2, 3, 1), size).permute(0, 3, 1, 2)
    assert torch.equal(actual, resize_images(inputs, (size, size)))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rcil", "ridge"])  # every other method builds rcil's network without RC modules
def test_onnxruntime_agrees_with_predict_at_any_batch_size(tiny_for, tmp_path, method):
    run = csslib.train(**tiny_for(method), order="4,2,3,1", last_step=0, out=tmp_path / "run")
    source = write_balanced_model(run, tmp_path)
    file = tmp_path / "model.onnx"
    assert main(["export", str(source), "--out", str(file), "--confidence"]) == 0
    model = csslib.load(source, precision="float32")
    session = onnxruntime.InferenceSession(file)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == {"0": "background", "2": "square", "4": "stripes"}
    assert b"csslib/" not in file.read_bytes()
    matches = []
    for size, batch_size in (((27, 20), 4), ((32, 32), 1), ((500, 375), 5), ((333, 1100), 2)):
        images = [SyntheticSample(f"a{i}").photo().resize(size, Image.Resampling.BICUBIC) for i in range(batch_size)]
        masks, confidence = session.run(None, {"photo": np.stack(images)})
        assert len(np.unique(masks)) > 1
        matches += [(masks == model.predict(images)).ravel()]
        np.testing.assert_allclose(confidence[-1], model.probabilities(images[-1]).max(0), atol=2e-3)
    assert np.concatenate(matches).mean() >= 0.99999


@pytest.mark.slow
def test_only_an_unmodified_export_of_the_same_model_is_replaced(trained, tmp_path):
    file = tmp_path / "model.onnx"
    file.write_bytes(b"someone's model")
    with pytest.raises(csslib.UserError, match="--overwrite"):
        csslib.export(trained, file)
    assert file.read_bytes() == b"someone's model"
    csslib.export(trained, file, overwrite=True)
    written = csslib.export(trained, file).read_bytes()
    with pytest.raises(csslib.UserError, match="another input"):
        csslib.export(trained, file, step=0)
    file.write_bytes(written.replace(b"square", b"SQUARE"))
    with pytest.raises(csslib.UserError, match="has been changed"):
        csslib.export(trained, file)
