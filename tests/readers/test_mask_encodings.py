import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter


def to_binary(ids):
    return np.uint8(255) * (ids > 0)


@pytest.mark.parametrize("names", ["spot", "background,spot", "255,spot"])
@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("{}.jpg", to_binary),
        ("{}.jpg", lambda ids: np.dstack([to_binary(ids)] * 3)),
        ("{}.png", lambda ids: Image.fromarray(to_binary(ids)).filter(ImageFilter.GaussianBlur(0.7))),
        ("{}.png", lambda ids: Image.fromarray(to_binary(ids)).filter(ImageFilter.GaussianBlur(0.7)).convert("RGB")),
    ],
)
def test_soft_masks_of_one_class_are_thresholded(directory, name, encode, names):
    directory.write_pairs(masks="masks/" + name, encode=encode)
    for i, sample in enumerate(directory.list_samples(class_names=names)):
        assert (sample.mask() == to_binary(directory.make_mask(i))).mean() > 0.985
    assert "thresholded" in directory.get_notes(class_names=names)
    directory.assert_rejected("masks/p0", class_names=directory.names)


@pytest.mark.parametrize(
    "values", [(0, 1, 1), (0, 128, 255), ((0, 0, 0), (255, 0, 0), (255, 255, 255))], ids=["ids", "grays", "colors"]
)
def test_other_jpeg_masks_are_not_thresholded(directory, values):
    directory.write_pairs(masks="masks/{}.jpg", encode=lambda ids: np.array(values, np.uint8)[ids])
    directory.assert_rejected("JPEG compression", class_names="spot")


def make_instances(count, first=1, side=4):
    """Squares in rows, numbered from `first`."""
    numbers = np.arange(24 * 32 // side**2)
    grid = np.where(numbers < count, numbers + first, 0).reshape(24 // side, -1)
    return grid.repeat(side, 0).repeat(side, 1).astype(np.uint16)


@pytest.mark.parametrize("names", ["cell", "background,cell"])
@pytest.mark.parametrize(("step", "side", "most"), [(0, 4, 9), (50, 4, 9), (0, 1, 300)])
def test_numbered_objects_are_one_class(directory, names, step, side, most):
    for i in range(directory.write_pairs().count):
        directory.save(f"masks/p{i}.png", make_instances(most - i, 1 + step * i, side))
    assert directory.count_pixels(class_names=names)["cell"] == (5 * most - 10) * side**2
    assert "number objects" in directory.get_notes(class_names=names)


def test_a_few_values_may_be_classes_so_objects_must_be_declared(directory):
    (options,) = directory.parse_options(
        directory.write_pairs().assert_rejected("id 2 has no class name", class_names="background,cell")
    )
    assert directory.count_pixels(class_names="background,cell", **options)["cell"] == 740
    (names,) = directory.parse_options(
        directory.assert_rejected("of one class", class_names=directory.names, **options)
    )
    assert directory.count_pixels(**names, **options)["cell"] == 740


def test_scattered_classes_are_not_taken_for_objects(directory):
    for i in range(directory.write_pairs().count):
        directory.save(f"masks/p{i}.png", make_instances(48) % (6 + i))
    directory.assert_rejected("masks/p0.png", class_names="background,cell")


def write_tiff_masks(directory, encode, **options):
    for i in range(directory.count):
        directory.save(f"images/p{i}.jpg", directory.make_image(i))
        tifffile.imwrite(directory.save(f"masks/p{i}.tif", b""), encode(directory.make_mask(i)), **options)
    return directory


@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack"])
@pytest.mark.parametrize("encode", [lambda ids: ids > 0, to_binary, lambda ids: (ids > 0).astype(np.uint16)])
def test_tiff_masks_are_read_by_stored_value_under_any_photometric_tag(directory, encode, photometric):
    write_tiff_masks(directory, encode, photometric=photometric)
    assert directory.count_pixels(class_names="cell") == {"cell": 740, "background": 3100}


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("uint8", 0), ("uint8", 9), ("int16", -9999), ("uint32", 2**32 - 1), ("float32", np.nan), ("float32", -3.4e38)],
)
def test_a_masks_nodata_value_is_ignored(directory, dtype, nodata):
    def encode(ids):
        values = ids.astype(dtype) + 1
        values[0] = nodata
        return values

    write_tiff_masks(directory, encode, extratags=[(42113, "s", 0, str(nodata), False)])
    directory.write_classes("1,background\n2,cat\n3,dog")
    assert directory.count_pixels() == {"cat": 320, "dog": 420, "background": 2940, None: 160}


def test_a_nodata_value_that_is_the_background_can_be_kept(directory):
    write_tiff_masks(directory, lambda ids: ids, extratags=[(42113, "s", 0, "0", False)]).write_classes()
    assert directory.count_pixels()[None] == 3100
    directory.assert_matches_reference(**directory.parse_options(directory.get_notes())[0])


@pytest.mark.parametrize(
    ("values", "names", "stray"),
    [
        ((0, 1, 2), "background\ncat\ndog", 7),
        ((0, 128, 255), "background\ncat\ndog", 127),
        ((0, 255, 0), "background\ncat", 40),
        ((0, 255, 0), "background\ncat", 254),
        (((0, 0, 0), (255, 255, 255), (0, 0, 0)), "background\ncat", (255, 0, 0)),
        (((0, 0, 0), (9, 0, 0), (0, 9, 0)), "background,0,0,0\ncat,9,0,0\ndog,0,9,0", (8, 1, 0)),
    ],
)
def test_a_few_stray_pixels_are_ignored_and_their_file_is_named(directory, values, names, stray):
    values = np.array(values, np.uint8)
    directory.write_pairs(encode=lambda ids: values[ids]).write_classes(names)
    mask = values[directory.make_mask(1)]
    mask[0, :3] = stray
    directory.save("masks/p1.png", mask)
    pixels = directory.count_pixels()
    assert (pixels["cat"], pixels[None]) == (320, 3) and "p1.png (3 pixels)" in directory.get_notes()


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 128, 255), (1, 2, 3), (0, 100, 200)])
def test_a_class_of_a_few_pixels_is_not_a_stray(directory, values):
    def encode(ids):
        ids = ids * (ids == 2)
        ids[0, :2] = 1
        return np.array(values, np.uint8)[ids]

    assert directory.write_pairs(encode=encode).write_classes().count_pixels()["cat"] == 10


def test_stray_ones_in_black_and_white_masks_do_not_become_the_class(directory):
    mask = to_binary(directory.make_mask())
    mask[0, :2] = 1
    directory.write_pairs(encode=to_binary).write_classes("background\ncat").save("masks/p0.png", mask)
    as_class, as_ignored = directory.parse_options(directory.assert_rejected("only 2 of id 1"))
    assert directory.count_pixels(**as_class)["cat"] == directory.count_pixels(**as_ignored)[None] == 740
