import numpy as np
import pytest


def write_named_pairs(directory, images, masks, numbers=range(5)):
    for i in numbers:
        directory.save(images.format(i), directory.make_image(i))
        directory.save(masks.format(i), directory.make_mask(i))
    return directory.write_classes()


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/image_00{}.png", "masks/mask_00{}.png"),
        ("images/img{}.jpg", "masks/Label-00{}.png"),
        ("images/SKIN_{}.jpg", "masks/SKIN_{}_segmentation.png"),
        ("images/2{}_training.tif", "masks/2{}_manual1.gif"),
        ("images/a{0}_rgb_{0}.jpg", "masks/a{0}_truth_{0}.png"),
        ("images/cat_{}.jpg", "annotations/trimaps/cat_{}.png"),
        ("image_{}.png", "mask_{}.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("tile {}/images/piece.jpg", "tile {}/masks/piece.png"),
        ("town/tile {}/img/a.jpg", "town/tile {}/masks_machine/a.png"),
    ],
)
def test_files_pair_on_the_part_that_varies(directory, images, masks):
    write_named_pairs(directory, images, masks).assert_matches_reference()


def test_one_missing_mask_is_named_under_any_rule(directory):
    (write_named_pairs(directory, "images/image_{}.png", "masks/mask_{}.png").root / "masks/mask_2.png").unlink()
    directory.assert_rejected("1 problem", "mask is missing:\n    images/image_2.png")


def test_names_with_nothing_in_common_get_the_rule_and_an_example_of_each(directory):
    message = write_named_pairs(directory, "images/a{}.jpg", "masks/b1{}.png").assert_rejected(
        "varies", "images/a0.jpg", "masks/b10.png"
    )
    assert "\n" not in message


def test_several_label_files_for_each_image(directory):
    for split, numbers in (("train", [0, 1, 2]), ("val", [3, 4])):
        for kind in ("color", "instanceIds", "labelIds"):
            images, masks = f"leftImg8bit/{split}/ulm/ulm_{{}}_19_leftImg8bit.png", f"gtFine/{split}/ulm/ulm_{{}}_19"
            write_named_pairs(directory, images, f"{masks}_gtFine_{kind}.png", numbers)
    directory.assert_matches_reference()
    assert all(sample.pair.mask.stem.endswith("labelIds") for sample in directory.list_samples())


def test_two_annotators_masks_are_a_choice(directory):
    write_named_pairs(
        write_named_pairs(directory, "images/{}.jpg", "truth/{}_1stHO.png"), "images/{}.jpg", "truth/{}_2ndHO.png"
    )
    first, second = directory.parse_options(directory.assert_rejected("several masks", masks="truth"))
    directory.assert_matches_reference(**first)
    assert directory.list_samples(**second)[0].pair.mask.name == "0_2ndHO.png"


@pytest.mark.parametrize("location", ["{}", "training/{}", "{}/train", "train_{}", "tile/a/{}"])
@pytest.mark.parametrize("labels", ["labels", "1st_manual"])
def test_two_directories_that_could_be_the_masks_are_a_choice(directory, location, labels):
    images = location.format("images") + "/{}.jpg"
    directory.write_pairs(images, location.format("masks") + "/{}.png", encode=np.ones_like)
    directory.write_pairs(images, location.format(labels) + "/{}.png").write_classes()
    region, truth = directory.parse_options(directory.assert_rejected("could both be the labels"))
    directory.assert_matches_reference(**truth)
    assert directory.count_pixels(**region) == {"cat": 3840}


def test_previews_and_other_images_are_not_mask_candidates(directory):
    directory.write_pairs().write_pairs(masks="masks_human/{}.png").write_pairs(
        "thumbnails/{}.jpg"
    ).write_classes().assert_matches_reference()


@pytest.mark.parametrize("with_images", [True, False])
def test_a_brush_export_is_named(directory, with_images):
    for i in range(5):
        directory.save(f"masks/task-{i}-annotation-{i}-by-1-tag-tree-0.png", directory.make_mask())
        if with_images:
            directory.save(f"images/yard{i}.jpg", directory.make_image())
    assert "\n" not in directory.assert_rejected("Label Studio", "which image", "COCO")


@pytest.mark.parametrize("location", ["{group}/{kind}", "{kind}/{group}", "train/{group}/{kind}"])
def test_a_held_out_split_keeps_groups_and_copies_together(directory, location):
    def add_group(group, numbers):
        images, masks = (location.format(group=group, kind=kind) for kind in ("images", "masks"))
        for slot, i in enumerate(numbers):
            directory.save(f"{images}/{slot}.jpg", directory.make_image(i))
            directory.save(f"{masks}/{slot}.png", directory.make_mask())

    for group in range(8):
        add_group(f"g{group}", range(3 * group, 3 * group + 3))
    before = directory.write_classes().open()
    train, val = ({sample.name.split("/")[0] for sample in side} for side in (before.train, before.val))
    assert val and train.isdisjoint(val) and len(train | val) == 8 and "whole groups" in directory.get_notes()
    add_group(min(train), [*range(3 * int(min(train)[1]), 3 * int(min(train)[1]) + 3), 99, 3 * int(min(val)[1])])
    after = directory.open()
    assert {sample.photo_digest for sample in after.train}.isdisjoint(sample.photo_digest for sample in after.val)


def test_groups_under_given_splits(directory):
    for location, numbers in (("train/a", [0, 1]), ("train/b", [2]), ("val/c", [3, 4]), ("test/d", [5])):
        directory.write_pairs(location + "/images/{}.jpg", location + "/masks/{}.png", numbers=numbers)
    directory.write_classes().assert_matches_reference()
    assert [sample.name for sample in directory.open().val] == ["c/p3", "c/p4"]


def test_directories_that_sort_images_by_class_are_no_groups(directory):
    for id_ in (1, 2, 3):
        images, masks = f"images/{id_}/{{}}.jpg", f"masks/{id_}/{{}}.png"
        directory.write_pairs(images, masks, lambda ids, id_=id_: ids % 2 * id_, range(5 * id_, 5 * id_ + 5))
    assert {id_ for sample in directory.open(class_names="background,a,b,c").val for id_ in sample.pixels} == {
        0,
        1,
        2,
        3,
    }


def test_home_is_expanded_in_every_option(directory, monkeypatch):
    monkeypatch.setenv("HOME", str(directory.write_pairs("a/{}.jpg", "b/{}.png").write_classes(name="names.txt").root))
    monkeypatch.setenv("USERPROFILE", str(directory.root))  # Windows reads this one
    directory.assert_matches_reference(images="~/a", masks="~/b", class_names="~/names.txt")
