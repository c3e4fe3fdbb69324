import shutil
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import csslib
from csslib.cli import main
from csslib.config import Config
from csslib.data import tiles
from csslib.data.loader import load_training_batches
from csslib.data.scenario import StepDataset
from csslib.data.shapes import SyntheticSample, build_shapes_dataset
from csslib.data.tile_size import choose_tile_size, measure_regions
from csslib.data.tiles import compute_tile_starts, count_images, list_tile_boxes, split_into_tiles
from csslib.data.transforms import image_to_tensor, resize_images
from csslib.errors import UserError
from csslib.inference import sliding_window
from csslib.runs.serialization import load_step
from csslib.runtime.hardware import DeviceContext


@dataclass(frozen=True)
class Stripes:
    """A sample with vertical stripes of class 1 and this `width`, between pixels of the `other` label."""

    size: int
    width: int
    other: int = 0
    photo_digest, pixels = b"", (1,)

    def mask(self):
        return np.tile(np.where(np.arange(self.size) // self.width % 2, 1, self.other), (self.size, 1))


@pytest.fixture(scope="module")
def mosaics(write_dataset):
    """Write a directory whose images are mosaics of 2×3 samples."""

    def write(classes, count, seed="a"):
        root = write_dataset(classes, 6 * count, seed=seed)
        for part in ("images", "masks"):
            files = sorted((root / part).iterdir())
            arrays = [np.array(Image.open(file)) for file in files]
            shutil.rmtree(root / part)
            (root / part).mkdir()
            for first in range(0, len(files), 6):
                rows = [np.hstack(arrays[start : start + 3]) for start in (first, first + 3)]
                Image.fromarray(np.vstack(rows)).save(root / part / files[first].name)
        return root

    return write


@pytest.fixture(scope="module")
def tiled(mosaics, tmp_path_factory):
    data = mosaics({1: (1, "disc"), 6: (2, "stripes")}, 8)
    settings = {"data": data, "method": "ridge", "preset": "demo", "size": 32, "precision": "float32"}
    return csslib.train(**settings, tile=48, out=tmp_path_factory.mktemp("tiled") / "run")


@given(st.integers(1, 9000), st.integers(32, 2000))
def test_tiles_cover_an_image_and_at_most_two_overlap(length, tile_size):
    starts, extent = compute_tile_starts(length, tile_size)
    assert starts[0] == 0 and starts[-1] + extent == length and (starts.diff() <= extent).all()
    assert (starts[2:] - starts[:-2] >= extent).all()
    assert extent <= 1.5 * tile_size + 1 and (len(starts) == 1 or extent >= 0.7 * tile_size)


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([40, None]), st.data())
def test_blending_keeps_scores_aligned_with_pixels_in_any_region(height, width, tile_size, data):
    image = image_to_tensor(
        Image.fromarray(np.dstack([*np.mgrid[:height, :width]] + [np.ones((height, width))]).astype("u1"))
    )
    scored = []

    def score_boxes(boxes):
        scored.extend(boxes)
        return [resize_images(image.float(), (256, 256), box)[0] for box in boxes]

    window = sliding_window.SlidingWindow((height, width), tile_size, score_boxes)
    rows, columns = (torch.arange(data.draw(st.integers(0, length - 1)), length) for length in (height, width))
    blended = torch.cat([window.blend(part, columns) for part in rows.split(17)], 1)
    torch.testing.assert_close(blended, image[0][:, rows][:, :, columns].float(), atol=0.5, rtol=0)
    boxes = list_tile_boxes((height, width), tile_size)
    assert sorted(scored) == [box for box in boxes if box[0] + box[2] > rows[0] and box[1] + box[3] > columns[0]]


def test_differing_tiles_blend_smoothly():
    torch.manual_seed(0)
    window = sliding_window.SlidingWindow((700, 900), 160, lambda boxes: torch.rand(len(boxes), 1, 1, 1))
    scores = window.blend(torch.arange(700), torch.arange(900))[0]
    assert scores.max() - scores.min() > 0.5 and max(scores.diff(dim=axis).abs().max() for axis in (0, 1)) < 0.07


def test_training_tiles_are_the_prediction_tiles():
    dataset = build_shapes_dataset()
    whole = StepDataset(dataset, dataset.train[:3], {1: 1})
    data = split_into_tiles(whole, 48)
    assert len(data) == 12 and count_images(data) == count_images(whole) == 3 and split_into_tiles(whole, None) is whole
    assert list(split_into_tiles(data, None).samples) == list(whole.samples)
    first = whole.samples[0]
    for tile, (top, left, height, width) in zip(data.samples, list_tile_boxes((96, 96), 48), strict=False):
        region = np.s_[top : top + height, left : left + width]
        assert tile.photo_digest == first.photo_digest and np.array_equal(tile.mask(), first.mask()[region])
        assert np.array_equal(tile.photo(), np.asarray(first.photo())[region])
        assert tile.pixels == dict(zip(*np.unique(tile.mask(), return_counts=True), strict=True))


def test_an_epoch_of_tiles_decodes_each_image_once(monkeypatch):
    dataset = build_shapes_dataset()
    data = split_into_tiles(StepDataset(dataset, dataset.train[:40], {1: 1}), 48)
    decoded = []
    decode = tiles._decode_sample.__wrapped__
    cached = lru_cache(tiles.IMAGES_PER_SHUFFLE)(lambda sample: decoded.append(sample) or decode(sample))
    monkeypatch.setattr(tiles, "_decode_sample", cached)
    config = Config(size=32, crop=32, batch_size=4)
    batches = load_training_batches(data, config, DeviceContext(torch.device("cpu"), False), 0, range(40))
    indices = torch.cat([batch.ids for batch in batches]).tolist()
    assert sorted(indices) == list(range(160)) != indices and len(decoded) == 40


def test_tiles_with_no_label_are_dropped():
    assert len(split_into_tiles(StepDataset(build_shapes_dataset(), [Stripes(96, 56, -1)], {}), 48)) == 2


def draw_squares(size, side, other=0):
    """A mask with four squares of class 2, and a band of class 1 along its top."""
    mask = np.full((size, size), other)
    mask[: size // 4] = 1
    for start in range(size // 3, size - side, size // 6):
        mask[start : start + side, start : start + side] = 2
    return mask


@pytest.mark.parametrize(
    ("mask", "tile_size"),
    [
        (Stripes(1200, 10).mask(), 336),
        (Stripes(3000, 10).mask(), 672),  # at most 36 tiles
        (Stripes(2000, 500).mask(), None),  # a large image of large objects
        (Stripes(420, 3).mask(), 238),  # poles in a small image
        (Stripes(320, 3).mask(), None),
        (draw_squares(2000, 5), 336),  # the narrowest class decides
        (draw_squares(2000, 10, other=-1), 336),  # short strokes
        (draw_squares(2000, 150, other=-1), None),
    ],
)
def test_auto_resolves_the_narrowest_class(mask, tile_size):
    assert choose_tile_size([measure_regions(mask)], [1, 2], 336).size == tile_size


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("data", "settings", "is_tiled"),
    [("aerial", {}, True), ("aerial", {"preset": "paper"}, False), ("voc-subset", {"size": 112}, False)],
)
def test_auto_on_real_images(real_data, data, settings, is_tiled):
    assert bool(csslib.plan(data=real_data / data, **settings).config.tile) == is_tiled


def test_training_scoring_and_prediction_agree(tiled, tmp_path):
    (step,) = tiled.steps
    data = tiled.settings["data"]
    assert step["train_images"] + step["val_images"] == 8
    assert csslib.evaluate(tiled, data, precision="float32")["iou"] == step["iou"]
    model = csslib.load(tiled.get_model_file(), precision="float32")
    val = csslib.plan(data=data).dataset.val
    masks = np.array(model.predict([sample.photo() for sample in val]))
    truths = np.array([sample.mask() for sample in val])
    assert 100 * ((masks == 2) & (truths == 2)).sum() / ((masks == 2) | (truths == 2)).sum() == pytest.approx(
        step["iou"]["stripes"]
    )
    assert model.tile == 48 and np.array_equal(model.probabilities(val[0].photo()).argmax(0), masks[0])
    whole = csslib.train(**tiled.settings | {"tile": False, "out": tmp_path / "whole"})
    assert step["all"] > whole.steps[0]["all"] + 5


def test_extend_keeps_the_tiles(tiled, mosaics, tmp_path):
    extended = csslib.extend(tiled, mosaics({7: (1, "new")}, 6, seed="b"), tmp_path / "extended")
    assert extended.settings["tile"] == extended.model().tile == 48 and extended.steps[-1]["train_images"] <= 6


@pytest.fixture(scope="module")
def specks(tmp_path_factory):
    """Enlarged scenes with white 10×10 specks, the only labeled class."""
    root = tmp_path_factory.mktemp("specks")
    generator = np.random.default_rng(0)
    for part in ("images", "masks"):
        (root / part).mkdir()
    for index in range(3):
        image = np.array(SyntheticSample(f"s{index}").photo().resize((480, 480))) // 2
        mask = np.zeros((480, 480), np.uint8)
        for top, left in generator.integers(470, size=(12, 2)):
            image[top : top + 10, left : left + 10] = 255
            mask[top : top + 10, left : left + 10] = 1
        Image.fromarray(image).save(root / "images" / f"{index}.png")
        Image.fromarray(mask).save(root / "masks" / f"{index}.png")
    (root / "classes.txt").write_text("background\nspeck\n")
    return root


@pytest.fixture(scope="module")
def whole(tiny_for, tmp_path_factory):
    return csslib.train(**tiny_for("ridge", task=None, size=128), out=tmp_path_factory.mktemp("whole") / "run")


@pytest.fixture(scope="module")
def two_scales(whole, specks, tmp_path_factory):
    return csslib.extend(whole, specks, tmp_path_factory.mktemp("two_scales") / "run", precision="float32")


def test_extend_adds_a_narrow_class_at_its_own_scale_and_keeps_the_old_masks(whole, two_scales, specks, tmp_path):
    before, after = (csslib.load(run, precision="float32") for run in (whole, two_scales))
    assert after.tile is None and after.outputs.class_tiles == ((5, 256),)
    assert "tiles of about 256 pixels (the narrowest class, speck," in str(two_scales.record["data"]["notes"])
    image = specks / "images" / "0.png"
    is_speck = np.array(Image.open(specks / "masks" / "0.png")) == 1
    mask = after.predict(image)
    assert np.array_equal(mask[mask != 5], before.predict(image)[mask != 5])
    assert np.array_equal(mask, np.array(list(after.classes))[after.probabilities(image).argmax(0)])
    coarse = csslib.load(csslib.extend(whole, specks, tmp_path / "coarse", tile=False)).predict(image)
    iou, coarse_iou = ((is_speck & (ids == 5)).sum() / (is_speck | (ids == 5)).sum() for ids in (mask, coarse))
    assert iou > coarse_iou + 0.1
    assert csslib.extend(whole, specks, two_scales.path, precision="float32").steps == two_scales.steps


def test_a_class_with_its_own_scale_can_be_corrected_and_removed_but_not_merged(whole, two_scales, specks, tmp_path):
    shutil.copytree(specks, tmp_path / "mirrored")
    for file in (tmp_path / "mirrored").glob("*/*.png"):
        Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(file)
    corrected = csslib.extend(two_scales, tmp_path / "mirrored", tmp_path / "corrected")
    assert corrected.model().outputs.class_tiles == ((5, 256),) and not corrected.steps[-1]["extension"]["missed"]
    for index, run in enumerate((two_scales, corrected)):
        removed = csslib.edit(run, remove=["speck"], out=tmp_path / str(index)).model()
        assert not removed.is_tiled and removed.classes == whole.model().classes
    with pytest.raises(UserError, match="different tile sizes"):
        csslib.edit(two_scales, merge={"both": ["disc", "speck"]}, out=tmp_path / "merged")


def test_background_strokes_remove_a_class_that_has_its_own_scale(two_scales, specks, tmp_path):
    painter = csslib.teach(specks / "images", two_scales, tmp_path)
    rows, columns = np.nonzero(two_scales.model().predict(specks / "images" / "0.png") == 5)
    row, column = rows[len(rows) // 2], columns[len(rows) // 2]
    painter.paint("0", "background", [(column, row)], 30)
    assert painter.predictions.compute_scores("0", (1, 1), (row, column, 1, 1))[0].argmax() == 0
    assert painter.save().model().predict(specks / "images" / "0.png")[row, column] == 0


def test_only_imprint_adds_a_class_at_another_scale_to_a_trained_network(trained, specks, tmp_path, caplog):
    assert csslib.extend(trained, specks, tmp_path / "default").model().outputs.class_tiles == ((5, 256),)
    with pytest.raises(UserError, match="tile=64"):
        csslib.extend(trained, specks, tmp_path / "refused", tile=64, later_iterations=1)
    assert not csslib.extend(trained, specks, tmp_path / "gradient", later_iterations=1).model().is_tiled
    assert "may be missed" in caplog.text


@pytest.mark.slow
def test_an_exported_model_predicts_each_class_at_its_scale(two_scales, specks, tmp_path):
    session = onnxruntime.InferenceSession(csslib.export(two_scales, tmp_path / "model.onnx"))
    image = np.array(Image.open(specks / "images" / "1.png"))[:400]
    (mask,) = session.run(["mask"], {"photo": image[None]})
    assert 5 in mask and (mask[0] == csslib.load(two_scales, precision="float32").predict(image)).mean() >= 0.9999


def test_a_gradient_method_trains_on_tiles_and_inherits_them_from_its_base(tiny, tmp_path):
    class Counts(csslib.Method):
        def remember(self, step):
            step.memory["samples"] = torch.tensor(len(step.data))

    first = csslib.train(**tiny, tile=48, method=Counts, last_step=0, out=tmp_path / "first")
    run = csslib.train(**tiny, method=Counts, base=first.path, last_step=1, out=tmp_path / "run")
    assert [load_step(run.path, i)[2]["samples"] for i in (0, 1)] == [4 * step["train_images"] for step in run.steps]


def test_predict_accepts_another_tile_size(tiled, tmp_path):
    image = SyntheticSample("z").photo()
    model = csslib.load(tiled)
    image.save(file := tmp_path / "z.png")
    for text, tile_size in (("false", None), ("32", 32)):
        assert main(["predict", str(tiled.path), str(file), "--out", str(tmp_path / text), "--tile", text]) == 0
        model.tile = tile_size
        assert np.array_equal(Image.open(tmp_path / text / "z.png"), model.predict(image))


@pytest.mark.slow
def test_an_exported_model_tiles_as_predict_does(tiled, tmp_path):
    session = onnxruntime.InferenceSession(file := csslib.export(tiled, tmp_path / "model.onnx", confidence=True))
    model = csslib.load(tiled, precision="float32")
    assert b"csslib/" not in file.read_bytes()
    mosaic = np.vstack([np.hstack([SyntheticSample(f"a{i}{j}").photo() for i in range(4)]) for j in range(4)])
    matches = []
    for height, width in ((1, 1), (50, 40), (45, 300), (333, 60), (201, 384), (384, 384)):
        image = np.ascontiguousarray(mosaic[:height, :width])
        mask, confidence = session.run(["mask", "confidence"], {"photo": image[None]})
        assert mask.shape == (1, height, width)
        matches += [(mask == model.predict(image)).ravel()]
        np.testing.assert_allclose(confidence[0], model.probabilities(image).max(0), atol=2e-3)
    assert len(np.unique(mask)) > 1 and np.concatenate(matches).mean() >= 0.99999
