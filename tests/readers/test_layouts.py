import pytest


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Images/{}.JPG", "Labels/{}.PNG"),
        ("images/{}.v1.2.jpeg", "annotations/{}.v1.2_mask.png"),
        ("images/{}.png", "masks/{}_L.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("images/{}_L.jpg", "masks/{}_L.png"),
        ("images/city/{}.jpg", "masks/city/{}.png"),
        ("{}.jpg", "{}_mask.png"),
        ("{}.jpg", "masks/{}.png"),
        ("unzipped/export/images/{}.jpg", "unzipped/export/masks/{}.png"),
        ("images/val/{}.jpg", "masks/val/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
    ],
)
def test_layouts_without_splits(directory, images, masks):
    directory.write_pairs(images, masks).write_classes().assert_matches_reference()
    dataset = directory.open()
    assert (dataset.kind, dataset.held_out, len(dataset.val)) == ("folder", True, 1)
    assert any("held out" in note for note in dataset.notes)


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("@/images/{}.jpg", "@/masks/{}.png"),
        ("images/@/{}.jpg", "labels/@/{}.png"),
        ("@/{}.jpg", "@annot/{}.png"),
        ("@_images/{}.jpg", "@_masks/{}.png"),
        ("@/{}.jpg", "@/{}_mask.png"),
    ],
)
def test_layouts_with_splits(directory, images, masks, val):
    for split, numbers in (("train", [0, 1, 2]), (val, [3, 4]), ("test", [5])):
        directory.write_pairs(images.replace("@", split), masks.replace("@", split), numbers=numbers)
    directory.write_classes().assert_matches_reference()
    dataset = directory.open()
    assert ([sample.name for sample in dataset.val], dataset.held_out) == (["p3", "p4"], False)
    assert any("not read" in note and "test" in note for note in dataset.notes)


def test_any_other_layout_is_named(directory):
    directory.write_pairs("raw/day/{}.jpg", "Truth/{}.png").write_classes()
    directory.assert_rejected("raw", "Truth", "options images and masks")
    directory.assert_rejected("typo/", images="raw/day", masks="typo")
    directory.assert_matches_reference(images="raw/day", masks="Truth")
    directory.assert_matches_reference(images=str(directory.root / "raw/day"), masks=str(directory.root / "Truth"))


def test_named_directories_may_have_splits(directory):
    directory.write_pairs("train/rgb/{}.jpg", "train/seg/{}.png", numbers=[0, 1, 2]).write_classes()
    directory.write_pairs("val/rgb/{}.jpg", "val/seg/{}.png", numbers=[3, 4])
    assert len(directory.open(images="rgb", masks="seg").val) == 2


def test_hidden_files_are_skipped_and_counted(directory):
    clean = directory.write_pairs().write_classes().open()
    for name in (".DS_Store", "._p0.jpg", "Thumbs.db", ".ipynb_checkpoints/p0-checkpoint.jpg"):
        directory.save(f"images/{name}", b"clutter")
    directory.save("__MACOSX/images/._p0.jpg", b"clutter")
    directory.save("annotations/p0.xml", b"clutter")
    assert directory.open().fingerprint == clean.fingerprint
    assert "images: read 5 image files, skipped 4 other entries." in directory.open().notes


def test_two_files_with_one_stem(directory):
    directory.write_pairs().write_classes().save("images/p0.png", directory.make_image())
    directory.save("masks/p1_mask.png", directory.make_mask())
    directory.assert_rejected("one stem", "images/p0.jpg and p0.png", "masks/p1.png and p1_mask.png")


def test_a_split_without_masks_is_not_dropped_silently(directory):
    directory.write_pairs("train/images/{}.jpg", "train/masks/{}.png").write_classes().save(
        "val/images/a.jpg", directory.make_image()
    )
    directory.assert_rejected("val/images", "no mask directory")


def test_class_files_must_agree(directory):
    directory.write_pairs("train/{}.jpg", "train/{}_mask.png", numbers=[0, 1, 2]).write_classes(
        name="train/_classes.csv"
    )
    directory.write_pairs("valid/{}.jpg", "valid/{}_mask.png", numbers=[3, 4]).write_classes(
        name="valid/_classes.csv"
    ).assert_matches_reference()
    directory.write_classes("background\ndog\ncat", "valid/_classes.csv").assert_rejected(
        "train/_classes.csv", "valid/_classes.csv"
    )


def test_no_directory_and_an_empty_directory(directory):
    directory.assert_rejected("is not a directory")
    directory.root.mkdir()
    directory.assert_rejected("Found no images")


@pytest.mark.parametrize(("image", "mask"), [("jpg", "png"), ("JPEG", "tif"), ("tif", "png"), ("png", "tif")])
@pytest.mark.parametrize("prefix", ["", "images/", "train/"])
def test_an_image_and_its_mask_may_differ_only_in_format(directory, prefix, image, mask):
    directory.write_pairs(f"{prefix}{{}}.{image}", f"{prefix}{{}}.{mask}").write_classes().assert_matches_reference()


def test_mirrored_subdirectories_are_read_and_prediction_overlays_are_not(directory):
    directory.write_pairs(numbers=[0, 1]).write_pairs("images/z/y/{}.jpg", "masks/z/y/{}.png", numbers=[2, 3, 4])
    directory.write_pairs("masks/overlays/z/{}.jpg", "masks/confidence/z/{}.png")
    directory.write_classes("names: [background, cat, dog]", "masks/classes.yaml").assert_matches_reference()
    for options in ({"below": "images", "masks": "../masks"}, {"below": "masks", "images": "../images", "masks": "."}):
        directory.assert_matches_reference(**options)
