"""`extend` changes what it is told to, says what it changed, and can be undone. The images are colored squares."""

import itertools

import numpy as np
import pytest
from PIL import Image

import csslib
from csslib.tools.teach.predictions import Predictions
from csslib.tools.teach.session import PaintingSession

COLORS = {
    "gray": (120, 120, 120),
    "red": (230, 30, 30),
    "green": (30, 230, 30),
    "blue": (30, 30, 230),
    "pink": (230, 30, 130),
    "crimson": (230, 30, 70),
    "teal": (30, 200, 150),
}
KNOWN = ["gray", "red", "green", "blue"]
UNLABELED = 255
SEEDS = itertools.count()
FLOAT32 = {"precision": "float32"}


def draw_squares(colors, seed=None):
    """A noisy 64×64 image of four squares in these colors, and the name of each pixel's color."""
    random = np.random.default_rng(next(SEEDS) if seed is None else seed)
    indices = np.arange(4).reshape(2, 2).repeat(32, 0).repeat(32, 1)
    pixels = np.array([COLORS[name] for name in colors])[indices] + random.integers(-20, 20, (64, 64, 3))
    return Image.fromarray(pixels.astype(np.uint8)), np.array(colors)[indices]


def draw_scenes(colors, count, seed=0):
    random = np.random.default_rng(seed)
    return [draw_squares(random.choice(colors, 4), (seed, index)) for index in range(count)]


def label_colors(scenes, *colors):
    """Each image with a mask that has 1, 2, ... for `colors`, and 0 for the others."""
    return [(image, sum((truth == color) * i for i, color in enumerate(colors, 1))) for image, truth in scenes]


def paint_stroke(label):
    """A mask with one stroke, across the top left square."""
    mask = np.full((64, 64), UNLABELED)
    mask[12:20, 4:28] = label
    return mask


def predict_names(run, image):
    model = csslib.load(run, **FLOAT32)
    return np.vectorize(model.classes.get)(model.predict(image))


def compute_ious(run):
    scenes = draw_scenes(KNOWN, 12, seed=99)
    model = csslib.load(run, **FLOAT32)
    predicted = np.vectorize(model.classes.get)(model.predict([image for image, _ in scenes]))
    truth = np.array([names for _, names in scenes])
    pairs = [(predicted == name, truth == name) for name in KNOWN[1:]]
    return np.array([100 * (first & second).sum() / (first | second).sum() for first, second in pairs])


@pytest.fixture(scope="module")
def write_directory(tmp_path_factory):
    def write(pairs, *names):
        root = tmp_path_factory.mktemp("data")
        for part in ("images", "masks"):
            (root / part).mkdir()
        for index, (image, mask) in enumerate(pairs):
            image.save(root / "images" / f"{index}.png")
            Image.fromarray(mask.astype(np.uint8)).save(root / "masks" / f"{index}.png")
        (root / "classes.csv").write_text("".join(f"{index},{name}\n" for index, name in enumerate(names)))
        return root

    return write


@pytest.fixture(scope="module")
def old_data(write_directory):
    return write_directory(label_colors(draw_scenes(KNOWN, 30), *KNOWN[1:]), "background", *KNOWN[1:])


@pytest.fixture(scope="module", params=["ridge", "finetune"])
def parent(request, tiny_for, old_data, tmp_path_factory):
    settings = tiny_for(request.param, data=old_data, task=None, iterations=60)
    return csslib.train(**settings, out=tmp_path_factory.mktemp("parent"))


def test_a_stroke_is_fixed_and_costs_no_class(parent, write_directory, tmp_path):
    image, _ = draw_squares(["pink", "gray", "green", "gray"], 1)
    assert (predict_names(parent, image)[paint_stroke(1) == 1] != "blue").all()
    run = csslib.extend(parent, write_directory([(image, paint_stroke(1))], "background", "blue"), tmp_path, **FLOAT32)
    assert (predict_names(run, image)[paint_stroke(1) == 1] == "blue").mean() > 0.9
    assert (compute_ious(run) > compute_ious(parent) - 3).all()


def test_strokes_that_are_already_right_change_no_pixel(parent, write_directory, tmp_path):
    image, _ = draw_squares(["red", "gray", "green", "blue"], 2)
    run = csslib.extend(parent, write_directory([(image, paint_stroke(1))], "background", "red"), tmp_path, **FLOAT32)
    assert np.array_equal(predict_names(run, image), predict_names(parent, image))


def test_two_stray_pixels_do_not_relabel_their_surroundings(parent, write_directory, tmp_path):
    image, truth = draw_squares(["red", "gray", "gray", "gray"], 1)
    mask = np.full((64, 64), UNLABELED)
    mask[15:17, 41] = 1
    run = csslib.extend(parent, write_directory([(image, mask)], "background", "red"), tmp_path, **FLOAT32)
    assert (predict_names(run, image) != predict_names(parent, image))[truth == "gray"].mean() < 0.01


def test_repeated_corrections_cost_no_class(parent, write_directory, tmp_path):
    run = parent
    for index in range(6):
        scene = draw_squares(np.roll(["red", "gray", "green", "blue"], index), index)
        data = write_directory(label_colors([scene], "red"), "background", "red")
        run = csslib.extend(run, data, tmp_path / str(index), **FLOAT32)
    assert (compute_ious(run) > compute_ious(parent) - 2).all()


def test_a_background_stroke_removes_a_wrong_class(parent, tmp_path):
    image, _ = draw_squares(["crimson", "gray", "green", "gray"], 1)
    (tmp_path / "images").mkdir()
    image.save(tmp_path / "images" / "a.png")
    painting = PaintingSession(tmp_path / "images", parent)
    painting.paint("a", "background", [(8, 16), (24, 16)], 8)
    is_painted = painting.mask("a") == 0
    assert (predict_names(parent, image)[is_painted] == "red").mean() > 0.9
    assert (Predictions(painting).compute_scores("a", image.size)[0].argmax(0).numpy()[is_painted] == 0).mean() > 0.9
    assert (predict_names(painting.save(), image)[is_painted] == "background").mean() > 0.9


def test_the_report_gives_each_old_class_s_moved_pixels(parent, write_directory, tmp_path):
    scene = draw_squares(["red", "gray", "green", "gray"], 3)
    run = csslib.extend(parent, write_directory(label_colors([scene], "red"), "background", "cherry"), tmp_path)
    moved = run.steps[-1]["extension"]["moved_by_class"]
    assert list(moved) == ["background", *KNOWN[1:]]
    assert moved["red"]["images"] > 80 and moved["red"]["statistics"] > 40
    assert moved["green"]["images"] < 10 and moved["green"]["statistics"] < 10
    assert f"{moved['red']['statistics']:.1f}%" in run.extension_report()
    assert run.steps[-1]["extension"]["missed"] == []


def test_a_class_that_is_never_predicted_is_not_called_learned(parent, write_directory, tmp_path, caplog):
    pairs = label_colors(draw_scenes(["gray"], 4))
    pairs = [(image, np.zeros((64, 64))) for image, _ in pairs]
    for index, (_, mask) in enumerate(pairs):
        mask[8 + 12 * index, 30] = 1
    run = csslib.extend(parent, write_directory(pairs, "background", "speck"), tmp_path)
    assert run.steps[-1]["extension"]["missed"] == ["speck"]
    assert "Not learned: speck" in caplog.text and "Learned" not in run.extension_report()


def test_removing_an_added_class_restores_the_masks(parent, write_directory, tmp_path):
    image, _ = scene = draw_squares(["pink", "teal", "red", "gray"], 4)
    pink, teal = (write_directory(label_colors([scene], name), "background", name) for name in ("pink", "teal"))
    with_pink = csslib.extend(parent, pink, tmp_path / "pink")
    removed = csslib.edit(with_pink, remove=["pink"], out=tmp_path / "removed")
    assert np.array_equal(predict_names(removed, image), predict_names(parent, image))

    both = csslib.extend(with_pink, teal, tmp_path / "both")
    renamed = csslib.edit(both, rename={"pink": "rose"}, out=tmp_path / "renamed")
    without_pink = csslib.edit(renamed, remove=["rose"], out=tmp_path / "without")
    assert (predict_names(with_pink, image)[4:28, 4:28] == "pink").mean() > 0.9
    assert (predict_names(without_pink, image) == predict_names(parent, image))[4:28, 4:28].mean() > 0.95


def test_a_removed_class_s_images_are_learned_again(parent, write_directory, tmp_path):
    first, second = (
        write_directory(label_colors([draw_squares(["pink", *KNOWN[:3]], seed)], "pink"), "background", "pink")
        for seed in (5, 6)
    )
    removed = csslib.edit(csslib.extend(parent, first, tmp_path / "a"), remove=["pink"], out=tmp_path / "b")
    added = csslib.extend(removed, second, tmp_path / "c")
    assert len(csslib.extend(added, first, tmp_path / "d").steps) == len(added.steps) + 1


def test_the_same_images_twice_give_a_true_report(parent, write_directory, old_data, tmp_path, caplog):
    data = write_directory(label_colors([draw_squares(["pink", *KNOWN[:3]], 7)], "pink"), "background", "pink")
    twice = csslib.extend(csslib.extend(parent, data, tmp_path / "a"), data, tmp_path / "b", old_data=old_data)
    assert twice.extension_report().startswith("Nothing was learned") and "On the old data" in caplog.text
    assert csslib.edit(twice, rename={"pink": "rose"}, out=tmp_path / "c").extension_report() == ""


def test_a_background_word_is_the_background_even_if_the_model_knows_it(tiny_for, write_directory, tmp_path):
    data = write_directory(label_colors(draw_scenes(KNOWN, 20), *KNOWN[1:]), "other", *KNOWN[1:])
    parent = csslib.train(**tiny_for("ridge", data=data, task=None), background="none", out=tmp_path / "parent")
    scenes = [draw_squares(["pink", "green", "blue", "gray"], seed) for seed in range(3)]
    run = csslib.extend(parent, write_directory(label_colors(scenes, "pink"), "other", "pink"), tmp_path / "run")
    assert run.steps[-1]["extension"]["improved"] == {}
    assert (compute_ious(run)[1:] > compute_ious(parent)[1:] - 3).all()


def test_an_imprinted_class_is_less_confident_and_no_mask_changes(trained, write_dataset, tmp_path):
    data = write_dataset({5: (1, "cross")}, 1, seed="b")
    model = csslib.load(csslib.extend(trained, data, tmp_path), **FLOAT32)
    (image,) = data.glob("images/*")
    scaled = model.probabilities(image)
    model.outputs = type(model.outputs)(**vars(model.outputs) | {"temperature_scales": ()})
    unscaled = model.probabilities(image)
    is_new = scaled.argmax(0) == len(scaled) - 1
    assert np.array_equal(scaled.argmax(0), unscaled.argmax(0)) and is_new.any()
    assert (scaled[-1] < unscaled[-1])[is_new].all() and np.array_equal(scaled[:, ~is_new], unscaled[:, ~is_new])


def test_a_run_without_statistics_takes_new_classes(tiny_for, old_data, write_directory, tmp_path):
    class WithoutPlugins(csslib.Method):
        plugins = ()

    parent = csslib.train(**tiny_for(WithoutPlugins, data=old_data, task=None), out=tmp_path / "parent")
    scenes = [draw_squares(["pink", "red", "blue", "gray"], seed) for seed in range(4)]
    run = csslib.extend(parent, write_directory(label_colors(scenes, "pink"), "background", "pink"), tmp_path / "a")
    assert (predict_names(run, scenes[0][0])[4:28, 4:28] == "pink").mean() > 0.5
    with pytest.raises(csslib.UserError, match="no class statistics"):
        csslib.extend(parent, write_directory(label_colors(scenes, "red"), "background", "red"), tmp_path / "b")
