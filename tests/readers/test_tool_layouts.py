"""Mask exports whose tool has its own rule for the stored values or the directory names."""

import json

import numpy as np
import pytest


@pytest.mark.parametrize("ignored", ["ignore_label", "255", "null", ""])
@pytest.mark.parametrize("values", [(0, 2, 1, 3), (7, 26, 24, 0), (255, 0, 1, 9)])
def test_ultralytics_label_mapping_is_applied(directory, values, ignored):
    def encode(ids):
        ids[0] = 3
        return np.array(values, np.uint8)[ids]

    mapping = "".join(f"  {value}: {target}\n" for value, target in zip(values, (0, 1, 2, ignored), strict=True))
    directory.write_pairs("images/train/{}.jpg", "truth/train/{}.png", encode).write_classes()
    directory.save("data.yaml", f"masks_dir: truth\nnames: [background, cat, dog]\nlabel_mapping:\n{mapping}")
    assert directory.count_pixels() == {"cat": 320, "dog": 420, "background": 2940, None: 160}
    directory.save("data.yaml", "masks_dir: truth\nnames: [background, cat, dog]\nlabel_mapping: {1: cat}")
    directory.assert_rejected("data.yaml", "label_mapping")


@pytest.mark.parametrize(("suffix", "values"), [("labelIds", (1, 7, 33)), ("labelTrainIds", (255, 0, 18))])
def test_cityscapes_gives_its_19_classes(directory, suffix, values):
    masks = f"gtFine/train/ulm/{{}}_gtFine_{suffix}.png"
    directory.write_pairs("leftImg8bit/train/ulm/{}_leftImg8bit.png", masks, lambda ids: np.uint8(values)[ids])
    assert (len(directory.open().classes), directory.open().background) == (19, None)
    assert directory.count_pixels() == {"road": 320, "bicycle": 420, None: 3100}
    assert directory.count_pixels(class_names=[f"c{i}" for i in range(19)]) == {"c0": 320, "c18": 420, None: 3100}


@pytest.mark.parametrize(
    "document",
    [
        {"channel_names": {"0": "R"}, "labels": {"background": 0, "cat": 1, "dog": 2}},
        {"modality": {"0": "R"}, "labels": {"0": "background", "1": "cat", "2": "dog"}},
    ],
)
def test_nnunet(directory, document):
    directory.write_pairs("imagesTr/{}_0000.png", "labelsTr/{}.png").save("dataset.json", json.dumps(document))
    directory.save("imagesTs/p9_0000.png", directory.make_image())
    directory.assert_matches_reference()
    directory.save("dataset.json", json.dumps(document).replace("dog", "ignore"))
    assert directory.count_pixels()[None] == 420
    directory.write_pairs("imagesTr/{}_0001.png", "labelsTr/{}.png").assert_rejected("a file for each channel")


@pytest.mark.parametrize("has_machine_masks", [True, False])
def test_supervisely_semantic_rgb_masks(directory, has_machine_masks):
    colors = np.uint8([(0, 0, 0), (200, 0, 0), (0, 50, 200)])
    directory.write_pairs("ds/img/{}.jpg", "ds/masks_semantic_rgb/{}.png", lambda ids: colors[ids])
    directory.save("obj_class_to_semantic_color.json", '{"cat": [200, 0, 0], "dog": [0, 50, 200]}')
    directory.save("obj_class_to_machine_color.json", '{"cat": [1, 1, 1], "dog": [2, 2, 2]}')
    if has_machine_masks:
        directory.write_pairs("ds/img/{}.jpg", "ds/masks_machine/{}.png")
    directory.assert_matches_reference()
    directory.assert_matches_reference(masks="masks_semantic_rgb")


@pytest.mark.parametrize("entries", ["train: ../train/images\nval: ../valid/images", "train: train", "val: absent.txt"])
def test_data_yaml_keeps_the_directory_splits_that_it_does_not_contradict(directory, entries):
    directory.write_pairs("train/images/{}.jpg", "train/masks/{}.png", numbers=[0, 1, 2])
    directory.write_pairs("valid/images/{}.jpg", "valid/masks/{}.png", numbers=[3, 4])
    directory.write_classes(f"{entries}\nnames: [background, cat, dog]", "data.yaml")
    assert [sample.name for sample in directory.open().val] == ["p3", "p4"]
