import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from csslib.errors import UserError
from csslib.readers.images import read_image
from csslib.readers.tiff import list_pages


def write_16_bit_png(path, values):
    """Pillow cannot write 16-bit color."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_images(directory, make_values, suffix="tif", **options):
    for i in range(directory.count):
        directory.save(f"masks/p{i}.png", directory.make_mask(i))
        (write_16_bit_png if suffix == "png" else tifffile.imwrite)(
            directory.save(f"images/p{i}.{suffix}", b""), make_values(i), **options
        )
    return directory.write_classes()


@pytest.mark.parametrize(
    ("dtype", "gain", "offset", "suffix", "gray"),
    [
        ("uint16", 16, 0, "tif", True),
        ("uint16", 16, 0, "tif", False),
        ("uint16", 16, 0, "png", False),
        ("uint16", 4, 29000, "tif", True),
        ("int16", 8, -1024, "tif", True),
        ("uint32", 1000, 0, "tif", True),
        ("float32", 1, 0, "tif", True),
        ("float32", 0.0005, 0, "tif", False),
        ("float64", 0.1, -30, "tif", True),
    ],
)
def test_images_are_scaled_by_the_directories_own_range(directory, dtype, gain, offset, suffix, gray):
    def make_reference(i):
        values = directory.make_image(i) // (1 + i)  # a darker image stays darker
        return values[..., 0] if gray else values

    options = {} if gray or suffix == "png" else {"photometric": "rgb"}
    write_images(directory, lambda i: (make_reference(i) * float(gain) + offset).astype(dtype), suffix, **options)
    assert directory.open().photo_options == {"photo_range": pytest.approx([offset, offset + 255 * gain])}
    for i, sample in enumerate(directory.list_samples()):
        np.testing.assert_array_equal(sample.photo(), Image.fromarray(make_reference(i)).convert("RGB"))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_16_bit_color_is_lossless_without_tifffile_s_codecs(directory, monkeypatch, order, compression):
    monkeypatch.setattr("csslib.readers.tiff._can_decode", lambda page: False)
    path = directory.save("a.tif", b"")
    tifffile.imwrite(
        path, directory.make_image() * np.uint16(16), photometric="rgb", byteorder=order, compression=compression
    )
    np.testing.assert_array_equal(read_image(path), directory.make_image())


@pytest.mark.parametrize(("dtype", "stray"), [("uint16", 65535), ("float32", -9999), ("float32", np.nan)])
def test_hot_pixels_and_missing_data_do_not_set_the_range(directory, dtype, stray):
    def make_values(i):
        values = directory.make_image(i)[..., 0].astype(dtype) * 4
        values[0] = stray
        return values

    assert write_images(directory, make_values).open().photo_options == {"photo_range": [0, 1020]}


def test_a_models_range_is_not_forced_on_another_data_type(directory):
    image = directory.make_image()
    for array, trained_on in ((image / 255, [0, 4095]), (image * np.uint16(257), [0, 1]), (image * 2.0, [0, 510])):
        np.testing.assert_array_equal(read_image(array, photo_range=trained_on), image)


def test_a_range_is_in_the_fingerprint_unless_it_is_the_data_types(directory):
    full = write_images(directory, lambda i: directory.make_image(i)[..., 0] * np.uint16(257)).open()
    assert full.photo_options == {"photo_range": [0, 65535]}
    assert directory.open(photo_range="0,65535").fingerprint == full.fingerprint
    assert directory.open(photo_range="0,4095").fingerprint != full.fingerprint
    assert write_images(directory, directory.make_image).open().photo_options == {}


@pytest.mark.parametrize(
    ("order", "options"),
    [
        ((0, 1, 2), {"photometric": "minisblack", "planarconfig": "contig"}),
        ((2, 0, 1), {"photometric": "minisblack", "planarconfig": "separate"}),
        ((0, 1, 2), {"photometric": "rgb"}),
        ((2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_three_of_four_bands_are_used_and_can_be_chosen(directory, order, options):
    bands = [np.dstack([directory.make_image(i), directory.make_image(i + 9)[..., 0]]) for i in range(directory.count)]
    write_images(directory, lambda i: bands[i].transpose(order), **options)
    np.testing.assert_array_equal(directory.list_samples()[1].photo(), directory.make_image(1))
    (chosen,) = directory.parse_options(directory.get_notes())
    image = directory.list_samples(**chosen)[1].photo()
    np.testing.assert_array_equal(image, bands[1][..., [3, 0, 1]])
    np.testing.assert_array_equal(read_image(image, bands=[4, 1, 2]), image)
    np.testing.assert_array_equal(directory.list_samples(bands=4)[1].photo(), bands[1][..., [3, 3, 3]])
    assert directory.open(**chosen).photo_options == {"bands": [4, 1, 2]}
    assert directory.open(**chosen).fingerprint != directory.open().fingerprint
    directory.assert_rejected("band 5", "it has 4", bands="5,1,2")


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_every_page_of_a_stack_is_an_image(directory, dtype):
    for stack in range(4):
        pages = np.array([directory.make_image(5 * stack + i)[..., 0] for i in range(5)])
        tifffile.imwrite(directory.save(f"images/s{stack}.tif", b""), pages)
        tifffile.imwrite(
            directory.save(f"masks/s{stack}.tif", b""), np.array(list(map(directory.make_mask, range(5))), dtype)
        )
    samples = directory.write_classes().list_samples()
    assert len({sample.photo_digest for sample in samples}) == 20 and len(directory.open().val) % 5 == 0
    for i, sample in enumerate(samples):
        np.testing.assert_array_equal(sample.photo().getchannel(0), directory.make_image(i)[..., 0])
        np.testing.assert_array_equal(sample.mask(), directory.make_mask(i % 5))
    with pytest.raises(UserError, match="a stack of 5 pages"):
        read_image(directory.root / "images/s0.tif")
    directory.save("masks/s1.tif", directory.make_mask())
    directory.assert_rejected("masks/s1.tif (1 pages, its image 5)")


def test_a_thumbnail_is_no_page(directory):
    write_images(directory, directory.make_image)
    tifffile.imwrite(directory.root / "images/p0.tif", directory.make_image()[::2, ::2], append=True, subfiletype=1)
    directory.assert_matches_reference()


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("axes", ["ZYX", "ZCYX", "ZYXS"])
def test_every_slice_of_a_single_ifd_imagej_stack_is_read(directory, axes, byte_order):
    slices = np.array([directory.make_image(i) for i in range(4)])
    stored = {"ZYX": slices[..., 0] * np.uint16(257), "ZCYX": slices.transpose(0, 3, 1, 2), "ZYXS": slices}[axes]
    path = directory.save("a.tif", b"")
    tifffile.imwrite(path, stored, imagej=True, truncate=True, byteorder=byte_order, metadata={"axes": axes})
    images = np.array([read_image(path, page) for page in list_pages(path)])
    np.testing.assert_array_equal(images, slices[..., [0, 0, 0]] if axes == "ZYX" else slices)


def test_every_series_of_an_ome_tiff_is_read(directory):
    expected = [directory.make_image(0), directory.make_image(1)[:10], directory.make_image(2)]
    path = directory.save("a.ome.tif", b"")
    with tifffile.TiffWriter(path, ome=True) as writer:
        for image in expected:
            writer.write(image.transpose(2, 0, 1), photometric="minisblack", metadata={"axes": "CYX"})
    for page, image in zip(list_pages(path), expected, strict=True):
        np.testing.assert_array_equal(read_image(path, page), image)


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("int16", -9999), ("uint16", 0), ("uint16", 65535), ("float32", -3.4028235e38)]
)
def test_gdal_nodata_does_not_set_the_range(directory, dtype, nodata):
    def make_values(i):
        values = np.where(directory.make_mask(i), 4000, 800).astype(dtype)
        values[: 24 if i == 4 else 6] = nodata
        return values

    write_images(directory, make_values, extratags=[(42113, "s", 0, str(nodata), False)])
    assert directory.open().photo_options == {"photo_range": [800, 4000]}
    np.testing.assert_array_equal(np.unique(np.asarray(read_image(directory.root / "images/p0.tif"))[6:]), [0, 255])
