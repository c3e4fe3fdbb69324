"""Input past a stated limit gets a short error. tests/benchmarks/limits.py measures the time and memory."""

import json

import numpy as np
import pytest

ALIASES = "a0: &a0 [x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
CLASS_FILES = {
    "nested JSON": ("classes.json", '{"cat": ' + "[" * 1000 + "]" * 1000 + "}", "32 levels"),
    "JSON too deep to parse": ("classes.json", "[" * 900_000, "32 levels"),
    "nested YAML": ("data.yaml", "names: " + "[" * 1000 + "]" * 1000, "32 levels"),
    "YAML aliases": ("data.yaml", ALIASES + "names: {cat: *a12}", "50,000 values"),
    "YAML aliases of text": ("data.yaml", f"a: &a {'x' * 9000}\nnames: [{'*a, ' * 900}]", "1,000,000 characters"),
    "long id in text": ("classes.txt", "9" * 5000 + ",cat", "256 characters"),
    "long id in YAML": ("data.yaml", "names: {cat: " + "9" * 5000 + "}", "256 characters"),
    "long id in JSON": ("classes.json", '{"cat": ' + "9" * 5000 + "}", "digits"),
    "many cells": ("classes.txt", "a," * 400_000, "50,000 values"),
    "large file": ("classes.txt", "a\n" * 600_000, "1,000,000 bytes"),
}


@pytest.mark.parametrize("case", CLASS_FILES)
def test_class_file_limits(directory, case):
    name, text, limit = CLASS_FILES[case]
    assert len(directory.write_pairs().write_classes(text, name).assert_rejected(name, limit)) < 500


@pytest.mark.parametrize("format_name", ["coco", "labelme", "yolo"])
@pytest.mark.parametrize(("point_count", "limit"), [(100_002, "100,000 points"), (40_000, "1,000,000 pixels")])
def test_polygon_limits(directory, format_name, point_count, limit):
    points = np.tile([[0, 0], [32, 24]], (point_count // 2, 1))
    directory.write_classes("cat").save("a.jpg", directory.make_image())
    if format_name == "yolo":
        directory.save("a.txt", "0" + " 0 0 1 1" * (point_count // 2))
    elif format_name == "labelme":
        directory.save(
            "a.json", json.dumps({"imagePath": "a.jpg", "shapes": [{"label": "cat", "points": points.tolist()}]})
        )
    else:
        document = {
            "images": [{"id": 0, "file_name": "a.jpg"}],
            "categories": [{"id": 1, "name": "cat"}],
            "annotations": [{"image_id": 0, "category_id": 1, "segmentation": [points.ravel().tolist()]}],
        }
        directory.save("a.json", json.dumps(document))
    directory.assert_rejected(limit)


def test_a_huge_array_is_rejected_before_parsing(directory):
    directory.save("a.json", "[" + "1.5," * 4_000_000)
    directory.assert_rejected("a.json", "100,000 points")


def test_an_annotation_file_is_rejected_by_its_size(directory, monkeypatch):
    monkeypatch.setattr("csslib.readers.files.MAX_JSON_BYTES", 10)
    directory.save("a.json", "[" + " " * 10 + "]")
    directory.assert_rejected("a.json", "limit of 10 bytes")
