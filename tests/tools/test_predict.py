import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, PngImagePlugin
from pycocotools.coco import COCO
from scipy import ndimage

import csslib
from csslib.cli import main
from csslib.data.shapes import SyntheticSample
from csslib.errors import UserError
from csslib.readers.images import read_image
from csslib.tools import polygons
from csslib.tools.predict import write_predictions

FORMATS = ("masks", "coco", "labelme")
CLASS_TABLES = [  # ({id: name}, the background's id)
    ({0: "background", 1: "cat", 2: "dog"}, 0),
    ({0: "background", 255: "crack"}, 0),
    ({0: "background", 3: '=1+1, "a": b', 7: "no", 300: "café 2"}, 0),
    ({0: "sheep", 1: "goat", 2: "background"}, 2),
    ({0: "land", 1: "water", 2: "road"}, None),
]


class ThresholdModel:
    """A test double for Segmenter, which predicts each pixel's class from its brightness."""

    def __init__(self, classes, background=0):
        self.classes = classes
        self.background = background

    read_image = staticmethod(read_image)

    def predict_layers(self, images, confidence):
        ids = np.array(list(self.classes), np.uint8 if max(self.classes) < 256 else np.uint16)
        for image in images:
            values = np.asarray(image)[..., 0]
            yield [ids[values.astype(int) * len(ids) // 256], values][: 1 + confidence]


@pytest.fixture(scope="module")
def model(trained):
    return csslib.load(trained, precision="float32")


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "abc":
        SyntheticSample(name).photo().save(tmp_path / "images" / f"{name}.jpg")
    return tmp_path / "images"


def make_noise(seed, height=48, width=64, sigma=3):
    """Return smooth uint8 noise with a flat histogram, whose level sets have holes, islands and diagonal contacts."""
    values = ndimage.gaussian_filter(np.random.default_rng(seed).random((height, width)), sigma)
    return (values.argsort(None).argsort().reshape(height, width) * 256 // values.size).astype(np.uint8)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def edit_pixels(path):
    """Modify an image as an editor does, which keeps the comment."""
    with Image.open(path) as image:
        image.paste(1, (0, 0, 9, 9))
        info = PngImagePlugin.PngInfo()
        info.add_text("comment", image.info["comment"])
        image.save(path, pnginfo=info, comment=image.info["comment"])


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


def run_documented_onnx_example(directory):
    page = (Path(__file__).parents[2] / "docs" / "predicting.md").read_text(encoding="utf-8")
    (code,) = (block for block in re.findall(r"(?s)```python\n(.*?)```", page) if "InferenceSession" in block)
    with contextlib.chdir(directory):
        exec(code.replace("photo.jpg", "image.jpg"), variables := {})
    return variables["masks"][0]


@pytest.mark.parametrize("output_format", FORMATS)
@given(seed=st.integers(0, 999), table=st.sampled_from(CLASS_TABLES), orientation=st.sampled_from([1, 3, 6]))
@example(seed=0, table=CLASS_TABLES[2], orientation=8)
def test_check_reads_predictions_back(tmp_path_factory, output_format, seed, table, orientation):
    root = tmp_path_factory.mktemp("data")
    model = ThresholdModel(*table)
    names = ["a", "north/a", "north/2024/b.c"][seed % 2 :]
    for index, name in enumerate(names):
        (path := root / "images" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_noise(seed + index)).save(path, exif=make_exif(orientation))
    write_predictions(model, root / "images", root / "labels", confidence=True, output_format=output_format)
    dataset = csslib.check(root).dataset
    assert len(dataset.train) + len(dataset.val) == len(names)
    assert output_format != "masks" or dataset.classes == model.classes
    for sample in (*dataset.train, *dataset.val):
        ((expected,),) = model.predict_layers([sample.photo()], False)
        for class_id, name in model.classes.items():
            actual = np.isin(sample.mask(), [i for i, other in dataset.classes.items() if other == name])
            limit = 0 if output_format == "masks" else 0.01 * (expected.size if name == "background" else actual.sum())
            assert (actual != (expected == class_id)).sum() <= limit


@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 30), st.sampled_from([0, 0.7, 2]))
def test_unsimplified_polygons_are_exact_in_coco_and_labelme(tmp_path_factory, seed, height, width, sigma):
    root = tmp_path_factory.mktemp("polygons")
    values = make_noise(seed, height, width, sigma)
    Image.fromarray(values).save(root / "a.png")
    model = ThresholdModel({0: "background", 1: "cat"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(polygons, "MAX_AREA_ERROR", 0)
        files = {
            name: write_predictions(model, root / "a.png", root / name, output_format=name) for name in FORMATS[1:]
        }
    coco = COCO(files["coco"][0])
    regions = [coco.annToMask(annotation) for annotation in coco.anns.values()]
    assert np.array_equal(sum(regions, np.zeros_like(values)), values >= 128)
    assert [annotation["area"] for annotation in coco.anns.values()] == [region.sum() for region in regions]
    document = json.loads(files["labelme"][0].read_text())
    canvas = Image.new("1", (document["imageWidth"], document["imageHeight"]))
    for shape in document["shapes"]:
        ImageDraw.Draw(canvas).polygon([tuple(point) for point in shape["points"]], outline=1, fill=1)
    assert np.array_equal(canvas, values >= 128) and document["imagePath"] == "../a.png"


def test_a_large_region_gets_few_vertices_and_lies_under_small_ones():
    mask = 2 * (np.hypot(*np.mgrid[-500:500, -500:500]) < 450).astype(np.uint8)
    mask[49:53, 500:503] = 1
    (first_id, vertices), (second_id, _) = polygons.trace_polygons(mask, [1, 2])
    assert (first_id, second_id) == (2, 1) and len(vertices) <= 64


@pytest.mark.parametrize(
    ("output_format", "modify", "cause"),
    [
        ("masks", lambda images, out: edit_pixels(out / "c.png"), "c.png has been changed"),
        ("masks", lambda images, out: edit_pixels(out / "overlays" / "c.jpg"), "c.jpg has been changed"),
        (
            "masks",
            lambda images, out: SyntheticSample("z").photo().save(images / "c.jpg"),
            "c.png was made from another",
        ),
        ("masks", lambda images, out: Image.new("L", (4, 4)).save(out / "c.png"), "c.png exists"),
        ("masks", lambda images, out: Image.new("L", (4, 4)).save(out / "c.bmp"), "c.bmp has the stem"),
        ("masks", lambda images, out: (out / "c.json").write_text("{}"), "c.json has the stem"),
        ("masks", lambda images, out: replace_text(out / "classes.yaml", "disc", "coin"), "yaml has been changed"),
        ("labelme", lambda images, out: replace_text(out / "c.json", "{}", '{"a": true}'), "c.json has been changed"),
        ("coco", lambda images, out: replace_text(out / "annotations.json", "disc", "coin"), "json has been changed"),
    ],
)
def test_only_unmodified_predictions_of_the_same_image_are_replaced(
    trained, images, tmp_path, snapshot, capsys, output_format, modify, cause
):
    out = tmp_path / "out"
    command = ["predict", str(trained.path), str(images), "--out", str(out), "--format", output_format]
    assert main(command) == main(command) == 0
    modify(images, out)
    (out / "overlays" / "a.jpg").unlink()
    before = snapshot(out)
    assert main(command) == 2 and snapshot(out) == before
    message = capsys.readouterr().err
    assert cause in message and "--overwrite" in message
    assert main([*command, "--overwrite"]) == 0
    if output_format == "masks":
        assert np.array_equal(Image.open(out / "c.png"), csslib.load(trained).predict(images / "c.jpg"))


def test_the_class_file_stays_true_for_every_mask_beside_it(images, tmp_path):
    class_file = tmp_path / "out" / "classes.yaml"
    write_predictions(ThresholdModel({0: "background", 1: "cat"}), images, class_file.parent)
    renamed = ThresholdModel({0: "background", 1: "lynx"})
    with pytest.raises(UserError, match="uses the classes in .*classes.yaml"):
        write_predictions(renamed, images / "a.jpg", class_file.parent)
    write_predictions(renamed, images, class_file.parent)
    replace_text(class_file, "1: lynx", "1: lynx\n  2: sheep")
    write_predictions(renamed, images, class_file.parent)
    assert "1: lynx\n  2: sheep" in class_file.read_text()


def test_nothing_is_written_among_the_images(model, images, snapshot):
    before = snapshot(images)
    for source in (images, images / "a.jpg"):
        with pytest.raises(UserError, match="holds the input images"):
            write_predictions(model, source, images / ".." / "images", overwrite=True)
    assert snapshot(images) == before


def test_subdirectories_are_mirrored_and_every_skipped_file_is_named(model, images, caplog):
    (images / "site" / "day").mkdir(parents=True)
    SyntheticSample("d").photo().save(images / "site" / "day" / "a.avif")
    (images / "site" / "clip.mp4").write_bytes(b"video")
    expected = model.predict(images)
    assert list(expected) == ["a", "b", "c", "site/day/a"] and "site/clip.mp4" in caplog.text
    for _ in range(2):  # the second run must not take the first one's output for images
        files = write_predictions(model, images, images / "out")
    assert files == [images / "out" / f"{name}.png" for name in expected]
    assert np.array_equal(Image.open(files[-1]), expected["site/day/a"])
    assert (images / "out" / "overlays" / "site" / "day" / "a.jpg").exists()
    (images / "site" / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(UserError, match=r"(?s)1 of 5 images.*phone.heic"):
        write_predictions(model, images, images / "out")


def test_a_geotiff_keeps_its_georeference(model, tmp_path):
    geokeys = (1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 8, 0, 3072, 0, 1, 32640)
    tags = [(33550, 12, 3, (0.5, 0.5, 0)), (33922, 12, 6, (0, 0, 0, 3.2e5, 2.8e6, 0)), (34735, 3, 16, geokeys)]
    tags += [(34737, 2, 0, "UTM 40N|"), (42113, 2, 0, "0")]  # the last is GDAL's no-data, which a mask must not inherit
    (source := tmp_path / "images" / "scene.tif").parent.mkdir()
    tifffile.imwrite(source, np.asarray(SyntheticSample("a").photo()), extratags=tags, byteorder=">")
    for _ in range(2):
        (mask,) = write_predictions(model, source, tmp_path / "masks", confidence=True)
    assert np.array_equal(tifffile.imread(mask), model.predict(source))
    for path in (mask, tmp_path / "masks" / "confidence" / "scene.tif"):
        with tifffile.TiffFile(path) as actual, tifffile.TiffFile(source) as expected:
            assert actual.geotiff_metadata == expected.geotiff_metadata and 42113 not in actual.pages.first.tags
            assert actual.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32640


def test_home_is_expanded(model, images, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))  # Windows reads this one
    assert write_predictions(model, "~/images", "~/out")[0] == tmp_path / "out" / "a.png"
    assert np.array_equal(model.predict("~/images")["a"], model.predict("~/images/a.jpg"))


def test_check_reports_uncorrected_predictions(model, images, tmp_path):
    edit_pixels(write_predictions(model, images, tmp_path / "masks")[0])
    assert "2 of 3 masks, such as b.png, are uncorrected" in str(csslib.check(tmp_path))


def test_every_page_of_a_stack_is_predicted(model, images, tmp_path):
    pages = [SyntheticSample(name).photo() for name in "defgh"]
    pages[0].save(images / "b2.tif", save_all=True, append_images=pages[1:])
    expected = np.array(model.predict(pages))
    assert np.array_equal(model.predict(images)["b2"], expected)
    for _ in range(2):
        write_predictions(model, images, tmp_path / "masks")
    assert np.array_equal(tifffile.imread(tmp_path / "masks" / "b2.tif"), expected)
    assert len(list((tmp_path / "masks" / "overlays" / "b2").iterdir())) == 5
    assert "8 of 8 masks" in str(csslib.check(tmp_path))
    with pytest.raises(UserError, match="b2.tif: a stack of 5 pages"):
        write_predictions(model, images, tmp_path / "coco", output_format="coco")
    assert len(COCO(tmp_path / "coco" / "annotations.json").imgs) == 3


@pytest.mark.slow
@pytest.mark.parametrize("bands", [None, [4, 3, 2]])
def test_a_run_keeps_its_bands_and_range(tiny_for, write_dataset, tmp_path, bands):
    def convert_to_uint16(directory, gain):
        for file in list((directory / "images").iterdir()):
            values = np.asarray(Image.open(file)).astype(np.uint16) * gain
            stored = np.dstack([values[..., :1] * 0, values[..., ::-1]]) if bands else values
            tifffile.imwrite(file.with_suffix(".tif"), stored, photometric="minisblack", planarconfig="contig")
            file.unlink()
        return directory

    settings = tiny_for(iterations=60)
    data = convert_to_uint16(Path(shutil.copytree(settings["data"], tmp_path / "data")), 8)
    run = csslib.train(**settings | {"data": data}, bands=bands, last_step=0, out=tmp_path / "run")
    model = csslib.load(run, precision="float32")
    darker = convert_to_uint16(write_dataset({5: (1, "cross")}, 5), 5)
    options = model.network.architecture.photo_options
    file = min((darker / "images").iterdir())
    low, high = options["photo_range"]
    assert high == max(tifffile.imread(path).max() for path in (data / "images").iterdir())
    expected = (np.asarray(SyntheticSample(file.stem).photo()) * 5.0 - low).clip(0) * 255 / (high - low)
    np.testing.assert_allclose(model.read_image(file), expected, atol=0.51)
    extended = csslib.extend(run, darker, tmp_path / "extended", epochs=1)
    assert csslib.load(extended).network.architecture.photo_options == options
    session = onnxruntime.InferenceSession(csslib.export(run, tmp_path / "model.onnx"))
    assert json.loads(session.get_modelmeta().custom_metadata_map["photo_options"]) == options
    stored = tifffile.imread(min((data / "images").iterdir()))
    for values in (stored,) if bands else (stored, stored[..., :1]):
        (exported,) = session.run(["mask"], {"photo": values[None].astype(np.float32)})
        assert (exported[0] == model.predict(values)).mean() >= 0.99999
    assert len(np.unique(model.predict(stored))) > 1
    if not bands:
        SyntheticSample("a1").photo().save(tmp_path / "image.jpg", exif=make_exif(6))
        assert np.array_equal(run_documented_onnx_example(tmp_path), model.predict(tmp_path / "image.jpg"))
