import base64
import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from pycocotools import mask as coco_masks

from csslib.data.dataset import IGNORE

CATEGORIES = [{"id": 0, "name": "pets"}, {"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}, {"id": 3, "name": "cow"}]


def make_corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def make_blocks(i):
    """The shapes of `DirectoryBuilder.make_mask`."""
    return [(1, make_corners(i, 2, i + 8, 10)), (2, make_corners(10 + i, 14, 26, 20))]


def write_coco(directory, file="labels.json", location="images", numbers=range(5), shapes=make_blocks, area=None):
    images = [{"id": i, "file_name": f"C:\\shots\\p{i}.jpg", "width": 32, "height": 24} for i in numbers]
    annotations = [
        {"image_id": i, "category_id": id_, "bbox": [*points[0], *np.ptp(points, 0).tolist()]}
        | {"segmentation": area(directory.make_mask(i) == id_) if area else [np.ravel(points).tolist()]}
        for i in numbers
        for id_, points in shapes(i)
    ]
    for i in numbers:
        directory.save(f"{location}/p{i}.jpg", directory.make_image(i))
    return directory.save(file, json.dumps({"images": images, "annotations": annotations, "categories": CATEGORIES}))


def write_labelme(directory, location="", images="", shapes=make_blocks, extra=()):
    for i in range(5):
        drawn = [
            {"label": directory.names[id_], "points": points, "shape_type": "polygon"} for id_, points in shapes(i)
        ]
        document = {"shapes": [*drawn, *extra], "imagePath": f"..\\p{i}.jpg", "imageWidth": 32, "imageHeight": 24}
        directory.save(f"{images}p{i}.jpg", directory.make_image(i))
        file = directory.save(f"{location}p{i}.json", json.dumps(document))
    return file


def write_yolo(directory, location="labels/", images="images/", numbers=range(5), shapes=make_blocks):
    for i in numbers:
        lines = (f"{id_ - 1} {' '.join(map(str, np.divide(points, (32, 24)).ravel()))}" for id_, points in shapes(i))
        directory.save(f"{images}p{i}.jpg", directory.make_image(i))
        file = directory.save(f"{location}p{i}.txt", "\r\n".join(lines))
    directory.write_classes("names: [cat, dog]", "data.yaml")
    return file


every_format = pytest.mark.parametrize("write", [write_coco, write_labelme, write_yolo])


@every_format
def test_shapes_give_the_masks_that_they_outline(directory, write, snapshot):
    write(directory)
    before = snapshot(directory.root)
    directory.assert_matches_reference()
    assert (
        snapshot(directory.root) == before
        and pickle.loads(pickle.dumps(directory.list_samples())) == directory.list_samples()
    )
    assert directory.count_pixels(ignore="dog")[None] == 420
    assert directory.count_pixels(background="none") == {"cat": 320, "dog": 420, None: 3100}


@pytest.mark.parametrize(
    "write",
    [
        lambda directory, split, numbers: write_coco(directory, f"{split}/_annotations.coco.json", split, numbers),
        lambda directory, split, numbers: write_coco(
            directory, f"annotations/instances_{split}17.json", f"{split}17", numbers
        ),
        lambda directory, split, numbers: write_coco(directory, f"{split}.json", "images", numbers),
        lambda directory, split, numbers: write_yolo(directory, f"{split}/labels/", f"{split}/images/", numbers),
        lambda directory, split, numbers: write_yolo(directory, f"labels/{split}/", f"images/{split}/", numbers),
        lambda directory, split, numbers: write_yolo(directory, f"{split}/", f"{split}/", numbers),
    ],
)
def test_splits(directory, write):
    for split, numbers in (("train", [0, 1, 2]), ("valid", [3, 4]), ("test", [5])):
        write(directory, split, numbers)
    directory.assert_matches_reference()
    assert [sample.name for sample in directory.open().val] == ["p3", "p4"]


@pytest.mark.parametrize("write", [write_coco, write_yolo])
@pytest.mark.parametrize("order", [1, -1])
def test_the_smaller_shape_lies_on_top(directory, write, order):
    write(directory, shapes=lambda i: [(1, make_corners(4, 4, 8, 8)), (2, make_corners(-2, -1, 20, 20))][::order])
    assert directory.count_pixels() == {"cat": 5 * 16, "dog": 5 * 384, "background": 5 * 368}


def test_polygons_are_pycocotools_own(directory):
    points = np.random.default_rng(0).uniform(-1, 24, (5, 9, 2)).round(2) + (7, 0)
    write_coco(directory, shapes=lambda i: [(1, points[i].tolist())])
    for sample, polygon in zip(directory.list_samples(), points, strict=True):
        whole = coco_masks.decode(coco_masks.frPyObjects([polygon.ravel().tolist()], 24, 32))
        assert (sample.mask() != whole[..., 0]).sum() <= 3 < whole.sum()  # ties on an edge may fall either way


def encode_compressed_rle(pixels):
    return {"size": [24, 32], "counts": coco_masks.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()}


def encode_plain_rle(pixels):
    changes = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=False))
    return {"size": [24, 32], "counts": np.diff([0, *changes, pixels.size]).tolist()}


@pytest.mark.parametrize("area", [encode_compressed_rle, encode_plain_rle])
def test_rle(directory, area):
    write_coco(directory, area=area)
    directory.assert_matches_reference()


def test_rle_of_any_shape(directory):
    pixels = np.random.default_rng(0).random((24, 32)) < np.linspace(-0.5, 1.5, 32)
    write_coco(directory, shapes=lambda i: make_blocks(i)[:1], area=lambda _: encode_compressed_rle(pixels))
    np.testing.assert_array_equal(directory.list_samples()[0].mask(), pixels)


@pytest.mark.parametrize("counts", [[5, 5], "55", "zzzzzzzz0", "\x7f"])
def test_rle_that_do_not_fill_their_image(directory, counts):
    write_coco(directory, area=lambda pixels: {"size": [24, 32], "counts": counts})
    directory.assert_rejected("labels.json", "export it again")


def test_labelmes_area_shapes(directory):
    patch = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=bool)).save(patch, "PNG")
    shapes = [
        ("box", "rectangle", [[6, 4], [1, 1]]),
        ("disc", "circle", [[32, 24], [32, 12]]),
        ("brush", "mask", [[10, 2], [12, 4]]),
        ("tilted", "oriented_rectangle", make_corners(14, 0, 18, 2)),
        ("__ignore__", "polygon", make_corners(0, 20, 2, 24)),
        ("_background_", "polygon", make_corners(2, 2, 3, 3)),
    ]
    mask = base64.b64encode(patch.getvalue()).decode()
    extra = [{"label": label, "shape_type": kind, "points": points, "mask": mask} for label, kind, points in shapes]
    write_labelme(directory, "ann/", "shots/", lambda i: [], extra)
    pixels = {name: count / 5 for name, count in directory.count_pixels().items() if name != "background"}
    assert pixels == {"box": 14, "disc": pytest.approx(np.pi * 36, abs=3), "brush": 3, "tilted": 8, None: 8}
    assert "rectangles are filled" in directory.get_notes()


def test_labelmes_class_file_gives_the_ids(directory):
    write_labelme(directory)
    assert directory.write_classes("__ignore__\n_background_\nDog\ncat", "labels.txt").open().classes[1] == "Dog"
    directory.write_classes("_background_\ncat", "labels.txt").assert_rejected("'dog' is not among the class names")


def test_yolo_needs_names_and_takes_an_image_with_no_file_as_empty(directory):
    write_yolo(directory).unlink()
    assert directory.list_samples()[4].pixels == {0: 768} and "1 images have no shapes" in directory.get_notes()
    (directory.root / "data.yaml").unlink()
    (options,) = directory.parse_options(directory.assert_rejected("YOLO's classes 0, 1"))
    assert directory.count_pixels(**options)["cat"] == 4 * 64
    directory.save("labels/p1.txt", "0 .1 .1 .5 .5 .2 .9\n1 .1 .1 .5 .5 .2 .9 .3")
    directory.assert_rejected("p1.txt (line 2)", **options)


def test_yolo_rejects_two_images_for_one_file(directory):
    write_yolo(directory)
    directory.save("images/p1.png", directory.make_image())
    directory.assert_rejected("p1.jpg and p1.png", "one stem")


def test_boxes_alone_are_rejected_and_among_outlines_are_ignored(directory):
    write_coco(directory, area=lambda pixels: [])
    directory.assert_rejected("labels.json holds only bounding boxes")
    (directory.root / "labels.json").unlink()
    write_yolo(directory).write_text("0 0.25 0.5 0.5 1")
    assert (
        directory.list_samples()[4].mask()[:, :16] == IGNORE
    ).all() and "have a box and no outline" in directory.get_notes()
    for i in range(4):
        directory.save(f"labels/p{i}.txt", "0 0.25 0.5 0.5 1")
    directory.assert_rejected("labels holds only bounding boxes")


@every_format
@pytest.mark.parametrize(
    "far", [make_corners(33, 2, 36, 9), make_corners(2, 2, 1e9, 9), make_corners(2, 2, float("nan"), 9)]
)
def test_a_shape_outside_its_image(directory, write, far):
    write(directory, shapes=lambda i: make_blocks(i) if i != 3 else [(1, far)])
    directory.assert_rejected("1 problem", "outside its image", "p3.jpg")


@every_format
def test_a_missing_image(directory, write):
    write(directory)
    next(directory.root.rglob("p2.jpg")).unlink()
    directory.assert_rejected("1 problem", "image that it labels is missing", "p2")


@pytest.mark.parametrize("write", [write_coco, write_labelme])
def test_damaged_json_and_resized_images(directory, write):
    file = write(directory)
    text = file.read_text()
    file.write_text(text[:-20])
    assert "\n" not in directory.assert_rejected(file.name, "truncated")
    file.write_text(text.replace('"label"', '"x"').replace('"category_id"', '"x"'))
    directory.assert_rejected(file.name, "an entry lacks")
    file.write_text(text)
    Image.new("RGB", (16, 12)).save(next(directory.root.rglob("p2.jpg")))
    directory.assert_rejected("1 problem", "labeled at another size", "p2.jpg")


def test_two_formats_are_a_choice(directory):
    write_coco(directory), write_yolo(directory)
    choices = directory.parse_options(directory.assert_rejected("2 formats"))
    assert len(choices) == 2
    for options in (*choices, {"masks": "labels.json"}, {"masks": "labels", "images": "images"}):
        directory.assert_matches_reference(**options)


def test_two_files_for_one_image_are_a_choice(directory):
    write_coco(directory), write_coco(directory, "older.json")
    (options,) = directory.parse_options(directory.assert_rejected("two files label one image"))
    directory.assert_matches_reference(**options)


@every_format
def test_a_moved_point_changes_the_fingerprint(directory, write):
    write(directory)
    first = directory.open().fingerprint
    write(directory, shapes=lambda i: make_blocks(i + 1))
    assert directory.open().fingerprint != first


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("order", "cat_count"), [(1, 0), (-1, 5 * 16)])
def test_labelme_draws_later_shapes_on_top(directory, order, cat_count):
    write_labelme(directory, shapes=lambda i: [(1, make_corners(4, 4, 8, 8)), (2, make_corners(0, 0, 20, 20))][::order])
    assert directory.count_pixels()["cat"] == cat_count


@pytest.mark.parametrize(
    ("shape_type", "points"),
    [("line", [(2, 3), (30, 20)]), ("linestrip", [(14, 12.5), (28, 13), (25, 23)]), ("point", [(20, 12)])],
)
def test_labelme_lines_and_points_are_ten_pixels_wide(directory, shape_type, points):
    write_labelme(directory, shapes=lambda i: [], extra=[{"label": "a", "shape_type": shape_type, "points": points}])
    expected = Image.new("L", (32, 24))
    if shape_type == "point":
        ImageDraw.Draw(expected).ellipse((15, 7, 25, 17), 1)
    else:
        ImageDraw.Draw(expected).line(points, 1, width=10, joint="curve")
    np.testing.assert_array_equal(directory.list_samples()[0].mask(), expected)


def test_labelme_images_are_read_from_image_data_if_their_files_are_absent(directory):
    write_labelme(directory)
    before = directory.list_samples()
    expected = np.asarray(before[0].photo())
    for path in sorted(directory.root.glob("*.jpg")):
        edit_json(path.with_suffix(".json"), imageData=base64.b64encode(path.read_bytes()).decode())
        path.unlink()
    directory.assert_matches_reference()
    assert [sample.digest for sample in directory.list_samples()] == [sample.digest for sample in before]
    np.testing.assert_array_equal(directory.list_samples()[0].photo(), expected)


@pytest.mark.parametrize("shape_type", ["rectangle", "oriented_rectangle", "yolo"])
def test_rectangles_alone_are_boxes_unless_declared_to_be_the_objects(directory, shape_type):
    rotated = [[10, 2], [18, 8], [12, 16], [4, 10]]
    if shape_type == "yolo":
        write_yolo(directory, shapes=lambda i: [(1, rotated), (1, make_corners(20, 2, 24, 6))])
    else:
        write_labelme(
            directory, shapes=lambda i: [], extra=[{"label": "cat", "shape_type": shape_type, "points": rotated}]
        )
    (options,) = directory.parse_options(directory.assert_rejected("bounding boxes"))
    assert directory.count_pixels(**options)["cat"] >= 5 * 95


def test_yolo_quadrilaterals_are_not_oriented_boxes(directory):
    write_yolo(directory, shapes=lambda i: [(1, [[10, 2], [19, 8], [12, 16], [4, 10]])])
    assert directory.count_pixels()["cat"] > 5 * 95


@pytest.mark.parametrize(("keypoints", "yaml"), [(".4 .4 .6 .5", "kpt_shape: [2, 2]\n"), (".4 .4 2 .6 .5 1", "")])
def test_yolo_pose_labels_are_rejected(directory, keypoints, yaml):
    write_yolo(directory).write_text(f"0 .5 .5 .4 .6 {keypoints}")
    directory.write_classes(yaml + "names: [cat, dog]", "data.yaml").assert_rejected("pose", "keypoints")


@pytest.mark.parametrize("name", ["null", '""', '" "', "[]"])
@pytest.mark.parametrize("write", [write_coco, write_labelme])
def test_a_null_or_empty_class_name_is_an_error(directory, write, name):
    path = write(directory)
    path.write_text(path.read_text().replace('"cat"', name))
    directory.assert_rejected(path.name, "class name is")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_label_studio_scales_the_upright_view_by_the_stored_size(directory, orientation):
    path = write_coco(directory, shapes=lambda i: [(1, make_corners(0, 0, 8, 12))])
    edit_json(path, info={"contributor": "Label Studio"})
    image = Image.fromarray(directory.make_image())
    image.getexif()[0x0112] = orientation
    directory.save("images/p0.jpg", image, exif=image.getexif())
    expected = np.zeros(ImageOps.exif_transpose(image).size[::-1])
    expected[: len(expected) // 2, : expected.shape[1] // 4] = 1
    np.testing.assert_array_equal(directory.list_samples()[0].mask(), expected)


def test_label_studio_tasks_without_annotations_are_skipped_or_need_an_option(directory):
    path = write_coco(directory, numbers=range(6), shapes=lambda i: make_blocks(i) if i < 5 else [])
    edit_json(path, info={"contributor": "Label Studio"})
    skip, keep = directory.parse_options(directory.assert_rejected("no annotation", "p5.jpg"))
    directory.assert_matches_reference(**skip)
    assert directory.list_samples(**keep)[5].pixels == {0: 768}
    images = json.loads(path.read_text())["images"]
    edit_json(path, images=[*images[:5], images[5] | {"width": None, "height": None}])
    directory.assert_matches_reference()


@pytest.mark.parametrize(
    ("names", "train_count", "val_count"),
    [
        (["crash_test", "test tubes", "line"], 6, 0),
        (["train_station", "crash-test", "park"], 6, 0),
        (["valid_parts", "broken_parts", "other"], 6, 0),
        (["train/crash_test", "train/line", "val/test_tubes"], 4, 2),
        (["sheep_train", "sheep_val", "sheep_test"], 2, 2),
        (["train_v2", "val_final", "test_hard"], 2, 2),
        (["line", "other", "test_images"], 4, 0),
    ],
)
def test_a_split_word_inside_a_name_is_not_always_a_split(directory, names, train_count, val_count):
    for i, name in enumerate(names):
        write_coco(directory, f"{name}/labels.json", name, [2 * i, 2 * i + 1])
    dataset = directory.open()
    counts = (len(dataset.unsplit), 0) if dataset.held_out else (len(dataset.train), len(dataset.val))
    assert counts == (train_count, val_count)


@pytest.mark.parametrize("line", ["./images/p{}.jpg", "/home/me/set/images/p{}.jpg", "C:\\set\\images\\p{}.jpg"])
@pytest.mark.parametrize("has_masks", [True, False])
def test_data_yaml_lists_give_the_splits(directory, line, has_masks):
    if has_masks:
        (directory.write_pairs(numbers=range(7)).root / "masks/p5.png").unlink()
    else:
        write_yolo(directory, numbers=range(7))
    for name, numbers in (("a", [0, 2]), ("b", [4]), ("c", [1, 3]), ("d", [5])):
        directory.save(f"{name}.txt", "\r\n".join(map(line.format, numbers)))
    names = "background, cat, dog" if has_masks else "cat, dog"
    directory.save("data.yaml", f"path: ../set\ntrain: [a.txt, b.txt]\nval: /set/c.txt\ntest: d.txt\nnames: [{names}]")
    directory.assert_matches_reference()
    assert [sample.name for sample in directory.open().val] == ["p1", "p3"]
    assert "2 images in neither" in directory.get_notes() or has_masks
