import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from csslib.data.sources import open_dataset
from csslib.errors import UserError
from csslib.tools.check import build_report, check
from csslib.viz.colors import get_class_color
from csslib.viz.contact_sheet import write_contact_sheet

NAMES = ["background", "$x^$", "dog"]
STEPS = [{"train_images": 2, "val_images": 1}]


@pytest.fixture
def dataset(tmp_path):
    for split, stem, class_id in (("train", "$a^$", 1), ("train", "b", 2), ("val", "c", 1)):
        mask = np.zeros((40, 50), np.uint8)
        mask[:10], mask[-1] = class_id, 255
        (tmp_path / split).mkdir(exist_ok=True)
        Image.new("RGB", (50, 40), (20 * len(split), 20 * class_id, 0)).save(tmp_path / split / f"{stem}.jpg")
        Image.fromarray(mask).save(tmp_path / split / f"{stem}_mask.png")
    return open_dataset(tmp_path, class_names=NAMES)


def test_the_json_report(dataset):
    assert json.loads(json.dumps(build_report(dataset, STEPS).as_json())) == {
        "classes": NAMES,
        "splits": {
            "train": {"images": 2, "pixels": {"background": 2900, "$x^$": 500, "dog": 500}},
            "val": {"images": 1, "pixels": {"background": 1450, "$x^$": 500, "dog": 0}},
        },
        "steps": STEPS,
        "notes": ["In no validation image: dog."],
    }


def test_the_text_report(dataset):
    lines = [" ".join(line.split()) for line in str(build_report(dataset, STEPS)).splitlines()]
    assert lines[0].startswith("2 training and 1 validation images, 3 classes")
    assert {"0 background 2 2,900 1 1,450", "2 dog 1 500 0 0", "0 2 1", "- In no validation image: dog."} <= set(lines)


def test_the_contact_sheet_takes_names_as_text_and_has_a_legend(dataset, tmp_path):
    write_contact_sheet(dataset, tmp_path / "new" / "sheet.png")
    with Image.open(tmp_path / "new" / "sheet.png") as sheet:
        colors = {color for _, color in sheet.convert("RGB").getcolors(1 << 20)}
    assert {get_class_color(1), get_class_color(2)} <= colors


def test_a_contact_sheet_that_cannot_be_written(dataset, tmp_path):
    with pytest.raises(UserError, match="Cannot write"):
        write_contact_sheet(dataset, tmp_path / "train" / "b.jpg" / "sheet.png")


def test_copies_across_given_splits_are_named(dataset, tmp_path):
    assert build_report(dataset, STEPS).duplicates == []
    (tmp_path / "val" / "c.jpg").write_bytes((tmp_path / "train" / "b.jpg").read_bytes())
    report = build_report(open_dataset(tmp_path, class_names=NAMES), STEPS)
    assert report.duplicates == [("c", "b")] and "c is b" in str(report)


def test_a_sheet_replaces_only_an_untouched_sheet_of_the_same_data(dataset, tmp_path, monkeypatch, snapshot):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))  # Windows reads this one
    sheet = write_contact_sheet(dataset, "~/out/sheet")
    assert sheet == write_contact_sheet(dataset, sheet) == tmp_path / "out" / "sheet.png"
    Image.new("L", (4, 4)).save(tmp_path / "out" / "mine.png")
    before = snapshot(tmp_path)
    for data, path, cause in (
        (dataset, "out/mine", "--overwrite"),
        (replace(dataset, fingerprint="other"), "out/sheet.png", "another input"),
        (dataset, "train/b_mask", "among the data's"),
        (dataset, "train/new.png", "among the data's"),
    ):
        with pytest.raises(UserError, match=cause):
            write_contact_sheet(data, tmp_path / path)
    assert snapshot(tmp_path) == before
    assert write_contact_sheet(dataset, tmp_path / "out" / "mine", overwrite=True).read_bytes() == sheet.read_bytes()


@pytest.mark.parametrize("size", [(5, 4000), (4000, 5), (1, 1)])
def test_an_extreme_aspect_ratio_gets_a_report_and_a_sheet(directory, tmp_path, size):
    directory.save("images/a.png", Image.new("RGB", size))
    directory.save("masks/a.png", Image.new("L", size, 1))
    report = check(directory.write_classes().root)
    assert report.pixels["train"] == {1: size[0] * size[1]}
    assert write_contact_sheet(report.dataset, tmp_path / "sheet.png").is_file()
