import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from csslib.errors import UserError
from csslib.readers.images import find_images, list_images, read_image

GRAY = np.arange(240, dtype=np.uint8).reshape(12, 20)
RGB = np.dstack([GRAY] * 3)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK", "P"])
def test_every_mode_reads_as_rgb(directory, mode):
    image = Image.fromarray(GRAY).convert(mode)
    for source in (image, directory.save("a.tif", image), str(directory.root / "a.tif")):
        np.testing.assert_array_equal(read_image(source), RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_sixteen_bits_are_scaled_and_not_clipped(directory, name):
    np.testing.assert_array_equal(read_image(directory.save(name, GRAY.astype(np.uint16) * 257)), RGB)


@pytest.mark.parametrize(
    "array",
    [GRAY, GRAY[..., None], RGB, np.dstack([RGB, GRAY]), RGB / 255, RGB.astype(int), RGB.astype(np.uint16) * 257],
)
def test_arrays(array):
    np.testing.assert_array_equal(read_image(array), RGB)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (RGB.astype(float), "0..1"),
        (RGB * np.nan, "0..1"),
        (RGB.astype(int) - 9, "0..255"),
        (RGB.transpose(2, 0, 1), "channels last"),
        (RGB[:0], "no pixels"),
        (np.broadcast_to(np.uint8(0), (9000, 9000)), "64,000,000"),
        (None, "not NoneType"),
        ("absent.jpg", "absent.jpg: No such file"),
    ],
)
def test_what_is_no_image_is_rejected(source, cause):
    with pytest.raises(UserError, match=cause):
        read_image(source)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_get_their_exif_orientation_once(directory, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = directory.save(f"a.{suffix}", RGB, exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(read_image(path)), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("side", [9000, 60000])
def test_the_pixel_limit_is_checked_from_the_header(directory, side):
    png = directory.save("big.png", GRAY).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path = directory.save("big.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(UserError, match="big.png.*64,000,000"):
        read_image(path)


def test_finding_images_skips_hidden_files_and_rejects_duplicate_stems(directory):
    for name in ("b.1.JPG", "a.jpeg", "._a.jpeg", ".DS_Store", "notes.txt", "__MACOSX/c.jpg"):
        directory.save(name, b"")
    assert [path.name for path in find_images(directory.root)] == ["a.jpeg", "b.1.JPG"]
    directory.save("a.png", b"")
    with pytest.raises(UserError, match="a.jpeg and a.png.*one stem"):
        find_images(directory.root)


def test_a_directory_without_images_is_rejected(tmp_path):
    with pytest.raises(UserError, match="no images"):
        find_images(tmp_path)


def test_listing_is_recursive_and_gives_a_reason_for_each_skipped_file(directory):
    for name in ("a.jpg", "b/c/d.AVIF", "b/e.heic", "b/notes.txt", "b/.DS_Store", "out/a.png"):
        directory.save(name, b"")
    (directory.root / "b/loop").symlink_to(directory.root)
    listing = list_images(directory.root, exclude=[directory.root / "out"])
    assert listing.images == [directory.root / name for name in ("a.jpg", "b/c/d.AVIF", "b/e.heic")]
    assert "suffix" in listing.skipped.pop(directory.root / "b/notes.txt")
    assert "link" in listing.skipped.pop(directory.root / "b/loop")
    assert not listing.skipped


@pytest.mark.parametrize("suffix", ["avif", "heic"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_avif_and_heic_are_read_upright(directory, suffix, orientation):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    image = Image.fromarray(RGB)
    image.getexif()[0x0112] = orientation
    path = directory.save(f"a.{suffix}", image, quality=95, exif=image.getexif().tobytes())
    np.testing.assert_allclose(np.asarray(read_image(path), int), ImageOps.exif_transpose(image), atol=8)


def test_heic_without_its_plugin_names_the_package(directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="a.HEIC.*pip install pillow-heif"):
        read_image(directory.save("a.HEIC", b"\0"))


def test_a_heic_original_beside_its_converted_copy_is_not_a_second_image(directory):
    directory.write_pairs().write_classes().save("images/p0.HEIC", b"")
    directory.assert_matches_reference()


@pytest.mark.parametrize("pattern", ["images/*", "masks/*", "classes.txt"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_git_lfs_pointers_are_named_as_the_only_cause(directory, pattern, suffix):
    directory.write_pairs("images/{}." + suffix, "masks/{}." + suffix).write_classes()
    for path in directory.root.glob(pattern):
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")
    assert "class" not in directory.assert_rejected("git lfs pull").replace("classes.txt", "").rsplit("/data")[-1]
