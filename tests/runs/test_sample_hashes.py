"""No score includes an image that the run trained on, a near-duplicate of one, or an uncorrected prediction."""

import shutil
import tracemalloc

import pytest
from PIL import Image

import csslib
from csslib.errors import UserError
from csslib.inference import evaluation
from csslib.tools.predict import write_predictions
from csslib.tools.step_planning import limit_holdout

TWO_CLASSES = {1: (1, "disc"), 2: (2, "square")}


@pytest.fixture
def train(tiny_for, tmp_path):
    return lambda data, **more: csslib.train(**tiny_for("ridge", data=data, task=None, **more), out=tmp_path / "run")


def copy_pair(source, name, target, new_name):
    for part in ("images", "masks"):
        (target / part).mkdir(parents=True, exist_ok=True)
        shutil.copy(source / part / f"{name}.png", target / part / f"{new_name}.png")


def test_renaming_a_file_or_a_class_or_adding_an_image_scores_no_training_image(train, write_dataset):
    data = write_dataset(TWO_CLASSES)
    run = train(data)
    (step,) = run.steps
    first = next((data / "images").iterdir()).stem
    for part in ("images", "masks"):
        (data / part / f"{first}.png").rename(data / part / "renamed.png")
    (data / "classes.csv").write_text("0,background\n1,DISC\n2,square\n")
    again = csslib.evaluate(run, data, precision="float32")
    assert again["iou"] == step["iou"] and again["left_out"] == step["train_images"]
    other = write_dataset(TWO_CLASSES, 1, seed="b")
    copy_pair(other, next((other / "images").iterdir()).stem, data, "added")
    more = csslib.evaluate(run, data)
    assert more["val_images"] == step["val_images"] + 1 and "may_include_training_photos" not in more


def test_copies_across_a_given_split_are_left_out_in_training(train, write_dataset, tmp_path, caplog):
    data, first, second = tmp_path / "data", write_dataset(TWO_CLASSES, 6), write_dataset(TWO_CLASSES, 3, seed="b")
    shutil.copytree(first, data / "train")
    shutil.copytree(first, data / "val")
    shutil.copy(first / "classes.csv", data)
    with pytest.raises(UserError, match="Every validation image is a copy"):
        train(data)
    shutil.copytree(second, data / "val", dirs_exist_ok=True)
    run = train(data)
    assert (run.steps[0]["val_images"], run.steps[0]["left_out"]) == (3, 6)
    assert "6 of 9 images are left out" in caplog.text
    assert run.steps[0]["iou"] == csslib.evaluate(run, second, precision="float32")["iou"]
    with pytest.raises(UserError, match="trained on every image"):
        csslib.evaluate(run, first)


def test_training_images_are_recorded_through_every_extend(train, write_dataset, tmp_path):
    first = write_dataset(TWO_CLASSES)
    run, trained = train(first), {sample.name for sample in csslib.plan(data=first).dataset.train}
    everything = write_dataset({shape: (shape, "disc" if shape == 1 else str(shape)) for shape in range(1, 9)}, 60)
    for shape in (5, 8):  # the same scenes, labelled anew
        data = write_dataset({shape: (1, str(shape))}, 16)
        dataset = limit_holdout(csslib.plan(data=data).dataset)
        trained |= {sample.name for sample in dataset.train}
        run = csslib.extend(run, data, tmp_path / str(shape), old_data=everything)
        assert run.steps[-1]["val_images"] == sum(sample.name not in trained for sample in dataset.val)
        assert run.steps[-1]["extension"]["forgetting"]["left_out"] == len(trained)
    assert csslib.evaluate(run, everything)["left_out"] == len(trained)


def test_directory_options_are_recorded_through_every_extend(train, write_dataset, tmp_path):
    first, test = (write_dataset({1: (1, "disc"), 2: (7, "edge")}, 50, seed=seed) for seed in "ab")
    run = train(first, ignore=7)
    for shape in (5, 8):
        run = csslib.extend(run, write_dataset({shape: (7, str(shape))}, 6, seed="c"), tmp_path / str(shape))
    for data in (first, shutil.copytree(first, tmp_path / "moved"), test):
        scores = [csslib.evaluate(run, data, ignore=ignore)["iou"] for ignore in (None, 7, 255)]
        assert scores[0] == scores[1] != scores[2]


def test_holdout_takes_its_fraction_of_a_directory_with_no_validation_split(write_dataset):
    dataset = csslib.plan(data=write_dataset(TWO_CLASSES, 100), holdout=0.2).dataset
    assert (len(dataset.train), len(dataset.val)) == (64, 16)


def test_large_masks_are_scored_one_at_a_time_with_the_same_result(trained, write_dataset, monkeypatch):
    data, peaks, scores = write_dataset(TWO_CLASSES, 4, seed="b"), [], []
    for file in data.glob("*/*.png"):
        Image.open(file).resize((600, 600), Image.Resampling.NEAREST).save(file)
    dataset = csslib.plan(data=data).dataset
    images = evaluation.StepDataset(dataset, [*dataset.train, *dataset.val] * 3, {1: 1, 2: 2})
    for limit in (evaluation.MAX_CACHED_MASK_PIXELS, 100):
        monkeypatch.setattr(evaluation, "MAX_CACHED_MASK_PIXELS", limit)
        model = trained.model()
        tracemalloc.start()
        scores.append(evaluation.score_model(model, images, csslib.Config(batch_size=12)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert scores[0] == scores[1] and peaks[1] < 0.6 * peaks[0]


def test_another_directory_is_never_read_through_the_recorded_paths(train, write_dataset):
    first = write_dataset(TWO_CLASSES)
    run = train(first, images=first / "images", masks=first / "masks")
    assert csslib.evaluate(run, write_dataset(TWO_CLASSES, 2, seed="b"))["val_images"] == 2


def copy_transformed(source, name, target, new_name, transform):
    for part in ("images", "masks"):
        (target / part).mkdir(parents=True, exist_ok=True)
        transform(Image.open(source / part / f"{name}.png")).save(target / part / f"{new_name}.png")


def upsample(image):
    return image.resize((192, 192), Image.Resampling.NEAREST)


def test_variants_across_a_given_split_are_named_and_left_out(train, write_dataset, tmp_path, caplog):
    data, source, unrelated = tmp_path / "data", write_dataset(TWO_CLASSES, 6), write_dataset(TWO_CLASSES, 3, seed="b")
    names = sorted(path.stem for path in (source / "images").iterdir())
    for name in names:
        copy_pair(source, name, data / "train", f"{name}_jpg.rf.0a1b")
    copy_transformed(source, names[0], data / "valid", f"{names[0]}_jpg.rf.2c3d", lambda image: image.rotate(90))
    copy_transformed(source, names[1], data / "valid", "larger", upsample)
    shutil.copy(source / "classes.csv", data)
    with pytest.raises(UserError, match="Every validation image"):
        train(data)
    shutil.copytree(unrelated, data / "valid", dirs_exist_ok=True)
    run = train(data)
    assert (run.steps[0]["val_images"], run.steps[0]["left_out"]) == (3, 2)
    assert f"larger (of {names[1]}_jpg.rf.0a1b)" in caplog.text and f"{names[0]}_jpg.rf.2c3d" in caplog.text
    assert run.steps[0]["iou"] == csslib.evaluate(run, unrelated, precision="float32")["iou"]

    shutil.rmtree(data)  # the run's own signatures suffice
    copy_transformed(source, names[2], unrelated, "larger", upsample)
    result = csslib.evaluate(run, unrelated)
    assert (result["val_images"], result["left_out"]) == (3, 1)


def test_uncorrected_predictions_are_not_scored(trained, write_dataset, tmp_path):
    classes = {1: (1, "disc"), 2: (2, "square"), 3: (3, "triangle"), 6: (4, "stripes")}
    data, unlabeled = write_dataset(classes, 3, seed="b"), write_dataset(classes, 4, seed="c")
    expected = csslib.evaluate(trained, data)
    write_predictions(trained.model(), unlabeled / "images", tmp_path / "predictions")
    for image in (unlabeled / "images").iterdir():
        shutil.copy(image, data / "images")
        shutil.copy(tmp_path / "predictions" / image.name, data / "masks")
    result = csslib.evaluate(trained, data)
    assert (result["val_images"], result["left_out"], result["iou"]) == (3, 4, expected["iou"])
