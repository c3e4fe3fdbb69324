from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import csslib
from csslib.cli import main
from csslib.data.shapes import SyntheticSample
from csslib.inference.calibration import PixelSample
from csslib.inference.segmenter import Segmenter
from csslib.inference.sliding_window import RowBlock
from csslib.runs.serialization import load_network
from csslib.runtime.hardware import CPU


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("temperature", [1.0, 1e9])  # the second leaves every class level, but for rounding
def test_probabilities_follow_the_classes_and_agree_with_predict(trained, closed, temperature):
    network, outputs = load_network(trained.get_model_file())
    model = Segmenter(network, replace(outputs, ids=(9, 7, 1, 300, 4), closed=closed), CPU)
    model.temperature, image = temperature, SyntheticSample("a1").photo().resize((120, 70))
    probabilities = model.probabilities(image)
    assert (
        probabilities.shape == (5 - closed, 70, 120) and probabilities.dtype == np.float32 and probabilities.min() >= 0
    )
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    assert np.array_equal(np.array(list(model.classes))[probabilities.argmax(0)], model.predict(image))


def sample_pixels(true_temperature, images, output_labels=(0, 1, 2, 3)):
    """Of a model whose labels are drawn from its own logits, at this temperature."""
    torch.manual_seed(0)
    model = SimpleNamespace(compute_logits=lambda scores: scores, temperature=1.0, hardware=CPU)
    pixels = PixelSample(model, images, torch.tensor(output_labels))
    for index in range(images):
        logits = 2 * true_temperature * torch.randn(30, 40, 4)
        truth = torch.distributions.Categorical(logits=logits / true_temperature).sample()
        pixels.add(index, RowBlock(logits.permute(2, 0, 1), (30, 40)), pixels.output_labels[truth])
    return pixels


@pytest.mark.parametrize("output_labels", [(0, 1, 2, 3), (0, 0, 0, 3)], ids=["all labeled", "only the new class"])
@pytest.mark.parametrize("temperature", [0.3, 1, 3])
def test_the_fitted_temperature_makes_confidence_true(temperature, output_labels):
    pixels = sample_pixels(temperature, 60, output_labels)
    assert (fitted := pixels.fit_temperature()) == pytest.approx(temperature, rel=0.2)
    confidence, right = pixels.compute_outcomes(fitted)
    assert right[(confidence - 0.9).abs() < 0.05].float().mean() == pytest.approx(0.9, abs=0.04)


def test_few_images_move_the_temperature_little_and_none_not_at_all():
    assert sample_pixels(4, 0).fit_temperature() == 1 < sample_pixels(4, 1).fit_temperature() < 2


def test_strokes_and_images_with_no_class_say_little_of_the_temperature():
    strokes = sample_pixels(4, 5)
    for labels in strokes.labels:
        labels[len(labels) // 50 :] = -1
    assert strokes.fit_temperature() < 1.2 and sample_pixels(4, 20, (0, 0, 0, 0)).fit_temperature() == 1


def test_a_model_file_keeps_its_temperature(trained):
    network, _ = load_network(trained.get_model_file(0))
    assert csslib.load(trained.get_model_file(0)).temperature == network.architecture.temperature is not None


def test_predict_writes_confidence_and_keeps_it_fresh(trained, tmp_path):
    (images := tmp_path / "images").mkdir()
    pages, out = [SyntheticSample(name).photo() for name in "abc"], tmp_path / "masks"
    pages[0].save(images / "a.png")
    pages[1].save(images / "stack.tif", save_all=True, append_images=pages[2:])
    command = ["predict", str(trained.path), str(images), "--out", str(out), "--precision", "float32"]
    for step, flags in ((2, ["--confidence"]), (0, [])):
        assert main([*command, "--step", str(step), *flags]) == 0
        model = trained.model(step, precision="float32")
        written = [np.asarray(Image.open(out / "confidence/a.png")), *tifffile.imread(out / "confidence/stack.tif")]
        np.testing.assert_allclose(written, [255 * model.probabilities(page).max(0) for page in pages], atol=0.6)
    assert "3 of 3 masks" in str(csslib.check(tmp_path, class_names=model.classes))
    Image.new("L", (4, 4)).save(out / "confidence/a.png")
    assert main([*command, "--confidence"]) == 2


def test_evaluate_names_the_worst_images_and_the_commonest_confusions(trained, tmp_path, capsys):
    model = trained.model(precision="float32")
    for part in ("images", "masks"):
        (tmp_path / part).mkdir()
    for name, wrong_rows in (("fine", 0), ("poor", 24), ("bad", 48)):
        mask = model.predict(image := SyntheticSample(name).photo())
        mask[:wrong_rows][mask[:wrong_rows] == 0] = 3
        image.save(tmp_path / "images" / f"{name}.png")
        Image.fromarray(mask).save(tmp_path / "masks" / f"{name}.png")
    names = list(model.classes.values())
    result = csslib.evaluate(trained, tmp_path, class_names=names, precision="float32")
    assert [one["photo"] for one in result["worst"][:2]] == ["bad", "poor"]
    assert result["worst"][0]["wrong"] == pytest.approx(100 * (mask != model.predict(image)).mean(), abs=0.1)
    assert (result["confusions"][0]["true"], result["confusions"][0]["predicted"]) == ("triangle", "background")
    assert sum(one["pixels"] for one in result["reliability"]) == pytest.approx(100)
    assert main(["evaluate", str(trained.path), "--data", str(tmp_path), "--class-names", ",".join(names)]) == 0
    assert "triangle taken for background" in capsys.readouterr().out
