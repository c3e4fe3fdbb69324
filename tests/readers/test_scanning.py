import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from csslib.errors import UserError
from csslib.readers import samples


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def test_every_invalid_file_is_listed_at_once(directory):
    directory.write_pairs(numbers=range(7)).write_classes()
    (directory.root / "masks/p0.png").unlink()
    (directory.root / "images/p1.jpg").unlink()
    for name in ("images/p2.jpg", "masks/p2.png"):
        directory.save(name, (directory.root / name).read_bytes()[:-40])
    directory.save("masks/p3.png", directory.make_mask()[:20])
    directory.save("images/p4.jpg", b"")
    directory.save("masks/p5.png", directory.make_mask() * 2)
    message = directory.assert_rejected(
        "7 problems",
        "mask is missing:\n    images/p0.jpg",
        "image is missing:\n    masks/p1.png",
        "truncated or damaged:\n    images/p2.jpg\n    masks/p2.png",
        "masks/p3.png (32×20, its image 32×24)",
        "images/p4.jpg",
        "id 4 has no class name",
    )
    assert "p6" not in message


def test_invalid_files_are_listed_even_without_class_names(directory):
    directory.write_pairs().save("images/p4.jpg", b"")
    directory.assert_rejected("No class names", "images/p4.jpg")


@pytest.mark.parametrize("name", ["p0.jpg", "p0.png"])
def test_jpeg_masks(directory, name):
    (directory.write_pairs().write_classes().root / "masks/p0.png").unlink()
    directory.save(f"masks/{name}", directory.make_mask(), format="JPEG")
    directory.assert_rejected(name, "JPEG compression")


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_smooth_resizing_is_noticed_though_every_id_is_a_class(directory, mode):
    names, mask = [f"c{i}" for i in range(21)], Image.fromarray(directory.make_mask() * 10).convert(mode)
    directory.write_pairs().save("images/p0.jpg", Image.new("RGB", (96, 72)))
    directory.save("masks/p0.png", mask.resize((96, 72), Image.Resampling.NEAREST))
    directory.open(class_names=names)
    directory.save("masks/p0.png", mask.resize((96, 72), Image.Resampling.BILINEAR))
    directory.assert_rejected("masks/p0.png", "smooth resizing", class_names=names)


def test_an_image_instead_of_a_mask(directory):
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    directory.write_pairs().write_classes().save("masks/p0.png", noise)
    directory.assert_rejected("masks/p0.png", "over 1,000 colors")


@pytest.mark.parametrize("mask_as", ["shown", "stored", "tagged"])
def test_masks_of_images_with_exif_orientation(directory, mask_as):
    directory.write_pairs().write_classes().save("images/p0.jpg", np.rot90(directory.make_image()), exif=make_exif(6))
    if mask_as != "shown":
        directory.save("masks/p0.png", np.rot90(directory.make_mask()), exif=make_exif(6 if mask_as == "tagged" else 1))
    directory.assert_matches_reference()
    assert any("EXIF" in note for note in directory.open().notes)


def test_a_mask_that_fits_neither_way(directory):
    directory.write_pairs().write_classes().save("images/p0.jpg", directory.make_image()[:20], exif=make_exif(6))
    directory.assert_rejected("masks/p0.png (32×24, its image 20×32)")


def test_the_fingerprint_follows_contents_and_meaning_but_not_location(directory, tmp_path):
    first = directory.write_pairs().write_classes().open().fingerprint
    directory.root = shutil.copytree(directory.root, tmp_path / "moved")
    assert directory.open().fingerprint == directory.open(class_names=directory.names, ignore=255).fingerprint == first
    options = [{"background": "none"}, {"ignore": 2}, {"class_names": ["background", "dog", "cat"]}]
    others = [directory.open(**option).fingerprint for option in options]
    for name, content in (("images/p0.jpg", directory.make_image(9)), ("masks/p0.png", directory.make_mask(9))):
        directory.save(name, content)
        others.append(directory.open().fingerprint)
    others.append(directory.write_pairs(numbers=[5]).open().fingerprint)
    assert len({first, *others}) == 7


def test_unchanged_files_are_read_once_and_changed_ones_again(directory, monkeypatch):
    directory.write_pairs().write_classes()
    for path in directory.root.rglob("*"):
        os.utime(path, (1e9, 1e9))
    directory.open()
    opened, read = [], samples.load_mask
    monkeypatch.setattr(samples, "load_mask", lambda pair: opened.append(pair.mask.name) or read(pair))
    directory.open()
    assert opened == []
    directory.save("masks/p1.png", directory.make_mask() % 2)
    assert set(directory.list_samples()[1].pixels) == {0, 1}
    assert opened == ["p1.png"]


def test_a_mask_that_gains_a_value_during_training_is_noticed(directory):
    sample = directory.write_pairs().write_classes().list_samples()[0]
    directory.save("masks/p0.png", directory.make_mask() * 9)
    with pytest.raises(UserError, match="p0.png: changed"):
        sample.mask()


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(("orientation", "width"), [(2, 32), (3, 32), (4, 32), (5, 24), (6, 24), (7, 24), (8, 24)])
def test_a_mask_that_fits_both_ways_follows_those_whose_size_tells(directory, orientation, width, is_stored):
    expected = []
    for i, (tag, columns) in enumerate([(6, 32), (8, 32), (orientation, width)]):
        stored = Image.fromarray(directory.make_mask(i)[:, :columns])
        stored.getexif()[0x0112] = tag
        expected.append(np.asarray(ImageOps.exif_transpose(stored)))
        directory.save(f"images/p{i}.jpg", directory.make_image(i)[:, :columns], exif=make_exif(tag))
        directory.save(f"masks/p{i}.png", np.asarray(stored) if is_stored else expected[-1])
    for sample, mask in zip(directory.write_classes().list_samples(), expected, strict=True):
        np.testing.assert_array_equal(sample.mask(), mask)
