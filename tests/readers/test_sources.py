import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from csslib.data.sources import open_dataset
from csslib.errors import UserError
from csslib.tools.check import check

VOC = "VOCdevkit/VOC2012"
ADE = "ADEChallengeData2016"


def get_names(samples):
    return [sample.name for sample in samples]


@pytest.fixture
def voc(directory):
    for i in range(3):
        directory.save(f"{VOC}/JPEGImages/2007_00000{i}.jpg", directory.make_image(i))
        directory.save(f"{VOC}/SegmentationClass/2007_00000{i}.png", directory.make_mask(i))
    directory.save(f"{VOC}/JPEGImages/2007_000003.jpg", directory.make_image())
    directory.save(f"{VOC}/ImageSets/Segmentation/train.txt", "2007_000000\r\n2007_000001\r\n")
    directory.save(f"{VOC}/ImageSets/Segmentation/val.txt", "2007_000002\n")
    directory.save("VOCdevkit/VOC2007/readme.txt", "")
    return directory


def test_voc_from_any_level_says_that_sbd_is_missing(voc):
    datasets = [voc.open(level) for level in ("", "VOCdevkit", VOC)]
    assert len({dataset.fingerprint for dataset in datasets}) == 1
    dataset = datasets[0]
    assert (dataset.kind, len(dataset.classes), dataset.classes[15]) == ("voc", 21, "person")
    assert (get_names(dataset.train), get_names(dataset.val), dataset.held_out) == (
        ["2007_000000", "2007_000001"],
        ["2007_000002"],
        False,
    )
    assert any("10,582" in note for note in dataset.notes)
    assert voc.open(class_names=voc.names).kind == "folder"


@pytest.mark.parametrize("location", [VOC + "/SegmentationClassAug/{}.png", "benchmark_RELEASE/dataset/cls/{}.mat"])
def test_sbd_adds_training_images_but_never_validation_ones(voc, location):
    for stem in ("2007_000001", "2007_000002", "2007_000003"):
        if location.endswith(".mat"):
            savemat(voc.save(location.format(stem), b""), {"GTcls": {"Segmentation": voc.make_mask() * 5}})
        else:
            voc.save(location.format(stem), voc.make_mask() * 5)
    for level in ("", VOC):
        dataset = voc.open(level)
        assert (get_names(dataset.train), get_names(dataset.val)) == (
            ["2007_000000", "2007_000001", "2007_000003"],
            ["2007_000002"],
        )
    np.testing.assert_array_equal(dataset.train[2].mask(), voc.make_mask() * 5)
    np.testing.assert_array_equal(dataset.val[0].mask(), voc.make_mask(2))
    voc.save(
        f"{VOC}/ImageSets/Segmentation/train_aug.txt",
        "/JPEGImages/2007_000009.jpg /SegmentationClassAug/2007_000009.png\n",
    )
    voc.save(location.format("2007_000003"), b"cut")
    voc.assert_rejected("2007_000009", "missing", location.format("2007_000003").rsplit("/", 1)[1])


def test_voc_already_in_the_cache_is_used(voc, monkeypatch):
    voc.save(VOC + "/SegmentationClassAug/2007_000003.png", voc.make_mask())
    monkeypatch.setenv("CSSLIB_CACHE", str(voc.root))
    monkeypatch.setattr("pooch.retrieve", lambda *_: pytest.fail("tried to download"))
    assert open_dataset("voc").fingerprint == voc.open().fingerprint


@pytest.mark.parametrize("root", [".", VOC, "VOCdevkit/VOC2007"])
def test_other_images_in_the_voc_layout_do_not_get_voc_names(directory, root):
    directory.write_pairs(root + "/JPEGImages/{}.jpg", root + "/SegmentationClass/{}.png")
    directory.assert_rejected("No class names", "ids 0, 1, 2")
    directory.assert_matches_reference(class_names=directory.names)
    assert "SBD" not in directory.get_notes(class_names=directory.names)


@pytest.mark.parametrize("name", ["shapes", "underwater", "voc"])
def test_a_path_is_a_directory_and_never_a_built_in_name(directory, monkeypatch, name):
    monkeypatch.chdir(directory.write_pairs().write_classes().root.rename(directory.root.with_name(name)).parent)
    monkeypatch.setattr("pooch.retrieve", lambda *_: pytest.fail("tried to download"))
    for dataset in (open_dataset(Path(name)), check(Path(name)).dataset):
        assert list(dataset.classes.values()) == directory.names


def test_cvat_writes_no_mask_for_an_unlabeled_image(directory):
    directory.write_pairs("JPEGImages/{}.jpg", "SegmentationClass/{}.png").save(
        "JPEGImages/p5.jpg", directory.make_image(5)
    )
    directory.save("ImageSets/Segmentation/default.txt", "".join(f"p{i}\n" for i in range(6)))
    directory.write_classes().assert_rejected("p5.jpg", "mask is missing")
    directory.write_classes(name="labelmap.txt").assert_matches_reference()
    assert "Skipped 1 listed images with no mask" in directory.get_notes()


def test_older_labelme_keeps_its_masks_in_another_directory(directory):
    directory.write_pairs("JPEGImages/{}.jpg", "SegmentationClassPNG/{}.png").save("SegmentationClass/p0.npy", b"")
    directory.write_classes().assert_matches_reference()


def test_ade_has_short_unique_names(directory):
    directory.write_pairs(ADE + "/images/training/{}.jpg", ADE + "/annotations/training/{}.png", numbers=range(3))
    directory.write_pairs(ADE + "/images/validation/{}.jpg", ADE + "/annotations/validation/{}.png", numbers=[3])
    directory.save(
        ADE + "/objectInfo150.txt", "Idx\tRatio\tName\n1\t.1\tscreen, blind\n2 \t.1\tscreen, silver screen\n"
    )
    dataset = directory.open()
    assert (dataset.kind, dataset.background, len(dataset.train), len(dataset.val)) == ("ade", 0, 3, 1)
    assert dataset.classes == {0: "background", 1: "screen", 2: "silver screen"}


def test_holding_out_puts_rare_classes_on_both_sides(directory):
    directory.write_pairs(encode=lambda ids: ids % 2, numbers=range(20))
    for stem, class_id in (("p3", 2), ("p4", 2), ("p7", 3), ("p9", 3), ("p11", 4)):
        directory.save(f"masks/{stem}.png", directory.make_mask() % 2 * class_id)
    dataset = directory.open(class_names=["background", *"abcd"])
    assert len(dataset.train) + len(dataset.val) == 20 and 2 <= len(dataset.val) <= 8
    assert {id_ for sample in dataset.train for id_ in sample.pixels} == {0, 1, 2, 3, 4}
    assert {id_ for sample in dataset.val for id_ in sample.pixels} == {0, 1, 2, 3}


@pytest.mark.parametrize("count", [1, 4])
def test_a_few_pairs_are_all_trained_on(directory, count):
    dataset = open_dataset(directory.write_pairs(numbers=range(count)).write_classes().root)
    assert (len(dataset.train), dataset.val) == (count, []) and "there is no score" in " ".join(dataset.notes)


def test_samples_pickle_and_nothing_is_written(directory):
    before = sorted(directory.write_pairs().write_classes().root.rglob("*"))
    samples = directory.list_samples()
    assert set(pickle.loads(pickle.dumps(samples))) == set(samples)
    assert sorted(directory.root.rglob("*")) == before


def test_shapes_takes_no_directory_options():
    with pytest.raises(UserError, match="not for shapes"):
        open_dataset("shapes", ignore=3)


CAMVID = ["sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist"]
CAMVID_RGB = {"images": "701_StillsRaw_full", "masks": "LabeledApproved_full", "ignore": "Void"}


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("path", "options", "kind", "sizes", "classes", "background", "seen"),
    [
        ("exports/labelme", {}, "folder", (3, 0), 21, 0, "person"),
        ("exports/roboflow", {}, "folder", (10, 5), 12, 0, "Road"),
        ("exports/cvat-sheep", {}, "folder", (23, 6), 2, 1, "Sheep"),
        ("exports/camvid-rgb", CAMVID_RGB, "folder", (4, 0), 32, None, "Sky"),
        ("camvid", {"class_names": CAMVID, "background": "none", "ignore": 11}, "folder", (367, 101), 11, None, "sky"),
        ("voc-subset", {}, "voc", (796, 725), 21, 0, "tvmonitor"),
        ("ade-sample", {}, "ade", (78, 25), 151, 0, "building"),
    ],
)
def test_real_directories(real_data, path, options, kind, sizes, classes, background, seen):
    dataset = open_dataset(real_data / path, **options)
    assert (dataset.kind, len(dataset.classes), dataset.background) == (kind, classes, background)
    assert (len(dataset.train), len(dataset.val)) == sizes
    assert seen in {dataset.classes[id_] for sample in dataset.train for id_ in sample.pixels}
    for sample in dataset.val[:3]:
        mask = sample.mask()
        assert mask.shape[::-1] == sample.photo().size
        assert sample.pixels == dict(zip(*np.unique(mask[mask >= 0], return_counts=True), strict=True))
