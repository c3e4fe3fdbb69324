"""`extend` from one image, from strokes, and with more images of known classes."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import csslib
from csslib.runs.files import read_tensors
from csslib.tools.teach.predictions import Predictions
from csslib.tools.teach.session import PaintingSession

CROSS = {5: (1, "cross")}


@pytest.fixture(scope="module", params=["ridge", "ridge in tiles", "imprint"])
def parent(request, tiny_for, trained, tmp_path_factory):
    if request.param == "imprint":
        return trained
    tile = 48 if "tiles" in request.param else False
    return csslib.train(**tiny_for("ridge", task=None, tile=tile), out=tmp_path_factory.mktemp("ridge"))


def read_weights(run):
    return read_tensors(run.get_model_file())[0]


def find_changed_tensors(first, second):
    return {name for name, values in read_weights(first).items() if not torch.equal(values, read_weights(second)[name])}


@pytest.mark.parametrize(("count", "trained_on"), [(1, 1), (5, 5), (10, 10), (11, 10)])
def test_the_first_ten_images_are_all_trained_on(parent, write_dataset, tmp_path, count, trained_on):
    run = csslib.extend(parent, write_dataset(CROSS, count, seed="b"), tmp_path)
    step = run.steps[-1]
    assert (step["classes"], step["train_images"], step["val_images"]) == (["cross"], trained_on, count - trained_on)
    assert ("there is no score" in repr(run)) == (count == trained_on) == (step["iou"]["cross"] is None)
    assert find_changed_tensors(parent, run) <= {"weight", "classifier.weight", "classifier.bias"}


def test_gradient_descent_is_kept_for_many_images_and_for_its_own_settings(trained, write_dataset, tmp_path):
    few, many = (write_dataset(CROSS, count, seed="b") for count in (3, 20))
    assert csslib.extend(trained, few, tmp_path / "a").settings["method"] == "imprint"
    assert csslib.extend(trained, few, tmp_path / "b", epochs=1).settings["method"] == "sgd_kdd_plus"
    assert csslib.extend(trained, many, tmp_path / "c").settings["method"] == "sgd_kdd_plus"
    with pytest.raises(csslib.UserError, match="does not take 'epochs'"):
        csslib.extend(trained, few, tmp_path / "d", method="imprint", epochs=1)


def test_known_classes_are_improved_once_by_each_labeled_image(parent, write_dataset, tmp_path, caplog):
    data = write_dataset({1: (1, "disc")}, 20, seed="b")
    once = csslib.extend(parent, data, tmp_path / "once")
    assert csslib.load(once).classes == csslib.load(parent).classes and find_changed_tensors(parent, once)
    assert "disc: from " in once.extension_report() and once.steps[-1]["classes"] == []

    for _ in range(2):
        twice = csslib.extend(once, data, tmp_path / "twice")
        assert twice.steps == once.steps and twice.finished and not find_changed_tensors(once, twice)
    assert "are skipped" in caplog.text

    corrected = shutil.copytree(data, tmp_path / "corrected")
    for file in corrected.glob("masks/*.png"):
        Image.fromarray(np.roll(Image.open(file), 1, 0)).save(file)
    assert find_changed_tensors(once, csslib.extend(once, corrected, tmp_path / "again"))


def test_a_copy_of_an_image_counts_once(parent, write_dataset, tmp_path):
    plain, doubled = (write_dataset(CROSS, 2, seed="b") for _ in range(2))
    for file in list(doubled.glob("*/*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    assert not find_changed_tensors(*(csslib.extend(parent, data, tmp_path / data.name) for data in (plain, doubled)))


def test_one_image_starts_a_model(tiny_for, write_dataset, tmp_path):
    run = csslib.train(**tiny_for("ridge", data=write_dataset(CROSS, 1), task=None), out=tmp_path)
    assert run.steps[0]["all"] is None and list(csslib.load(run).classes.values()) == ["background", "cross"]


def test_the_preview_shows_what_extend_makes_of_strokes(parent, write_dataset, tmp_path):
    data = write_dataset(CROSS, 2, seed="b")
    painting = PaintingSession(data / "images", parent, tmp_path)
    painting.add_class("cross")
    table = np.uint8([0, painting.classes()["cross"]])
    for stem, file in painting.files.items():
        mask = table[np.array(Image.open(data / "masks" / file.name))]
        painting.folder.write_mask(stem, file, np.where(np.arange(len(mask))[:, None] % 8 < 3, mask, 255))
    model = csslib.load(painting.save(precision="float32"), precision="float32")
    for stem, file in painting.files.items():
        scores, names = Predictions(painting).compute_scores(stem, painting.get_size(stem))
        assert names == list(model.outputs.names)
        assert (np.array(model.outputs.ids)[scores.argmax(0)] == model.predict(file)).mean() > 0.999


def test_a_sigmoid_model_is_extended_by_its_own_method_alone(tiny_for, write_dataset, tmp_path):
    star, data = csslib.train(**tiny_for("star", task="3-1"), last_step=0), write_dataset(CROSS, 2, seed="b")
    with pytest.raises(csslib.UserError, match="sigmoid outputs"):
        csslib.extend(star, data, tmp_path / "more", method="mib")
    with pytest.raises(csslib.UserError, match="sigmoid outputs"):
        csslib.train(**tiny_for("mib", task="3-1"), base=star.path, out=tmp_path / "more")
    assert not (tmp_path / "more").exists()
    assert csslib.extend(star, data, tmp_path / "more", later_warmup=2, epochs=1).settings["method"] == "star"


def test_strokes_of_one_class_extend_a_model_but_start_none(parent, tiny_for, write_dataset, tmp_path):
    data = write_dataset(CROSS, 2, seed="b")
    for file in data.glob("masks/*.png"):
        Image.fromarray(np.where(np.array(Image.open(file)), 1, 255).astype(np.uint8)).save(file)
    assert csslib.extend(parent, data, tmp_path).steps[-1]["classes"] == ["cross"]
    with pytest.raises(csslib.UserError, match="label only cross"):
        csslib.train(**tiny_for("ridge", data=data, task=None))
