import numpy as np
import pytest
from PIL import Image

from csslib.data.dataset import IGNORE

COLORS = np.array([(20, 20, 20), (128, 0, 0), (0, 128, 64)], np.uint8)
COLOR_TABLE = "background:20,20,20::\ncat:128,0,0::\ndog:0,128,64::\n"


def to_palette_image(indices, colors=COLORS):
    image = Image.fromarray(indices)
    image.putpalette(colors.tobytes().ljust(768, b"\xe0"))
    return image


def add_outline(ids):
    ids[0] = 255
    return ids


@pytest.mark.parametrize(
    "encode",
    [to_palette_image, lambda ids: ids.astype(np.uint16), lambda ids: np.dstack([ids] * 3)],
    ids=["palette", "16-bit", "gray as RGB"],
)
def test_masks_of_ids(directory, encode):
    directory.write_pairs(encode=encode).write_classes().assert_matches_reference()


def test_ids_with_gaps_and_above_255_stay_the_users(directory):
    directory.write_pairs(encode=lambda ids: np.array([0, 255, 4000], np.uint16)[ids])
    directory.assert_matches_reference((0, 255, 4000), class_names={4000: "dog", 0: "background", 255: "cat"})


@pytest.mark.parametrize(
    "encode",
    [
        lambda ids: COLORS[ids],
        lambda ids: Image.fromarray(COLORS[ids]).convert("RGBA"),
        lambda ids: to_palette_image(2 - ids, COLORS[::-1]),
        lambda ids: to_palette_image(ids, COLORS + 1),
        lambda ids: ids,
    ],
    ids=["RGB", "RGBA", "the table's colors in a reordered palette", "another palette", "gray"],
)
def test_masks_beside_a_color_table(directory, encode):
    directory.write_pairs(encode=encode).write_classes(
        COLOR_TABLE, "labelmap.txt"
    ).write_classes().assert_matches_reference()


@pytest.mark.parametrize("color", [(1, 2, 3), (0, 0, 255), (255, 255, 255)])
def test_an_unknown_color_is_named_with_its_file_and_count(directory, color):
    mask = COLORS[directory.make_mask()]
    mask[0, :7] = color
    directory.write_pairs(encode=lambda ids: COLORS[ids]).write_classes(COLOR_TABLE).save("masks/p1.png", mask)
    directory.assert_rejected("masks/p1.png", str(color), "7 pixels")


def test_color_masks_need_a_table(directory):
    directory.write_pairs(encode=lambda ids: COLORS[ids]).write_classes()
    directory.assert_rejected("masks/p0.png", "needs a class file")


@pytest.mark.parametrize("names", ["crack", "background\ncrack", "255,crack", "background,0,0,0\ncrack,200,0,0"])
@pytest.mark.parametrize("mode", ["L", "1", "RGB"])
def test_white_is_the_one_named_class(directory, names, mode):
    directory.write_pairs(encode=lambda ids: Image.fromarray(ids == 1).convert(mode)).write_classes(names)
    dataset, white = directory.open(), 1 if mode == "1" else 255
    assert (dataset.classes, dataset.background) == ({0: "background", white: "crack"}, 0)
    np.testing.assert_array_equal(directory.list_samples()[0].mask(), (directory.make_mask() == 1) * white)


def test_white_is_not_ignored_by_default(directory):
    directory.write_pairs(encode=lambda ids: np.uint8(255) * (ids == 1))
    directory.assert_rejected("ids 0, 255", "class_names")
    directory.assert_rejected("only 0 and 255", "255,crack", class_names=directory.names)
    directory.assert_rejected("no class but", class_names=["crack"], ignore=255)
    directory.save("masks/p0.png", directory.make_mask() == 1)
    directory.assert_rejected("p1.png", "only 0 and 255", class_names=["background", "crack"])


def test_masks_without_any_class_are_rejected(directory):
    directory.write_pairs(encode=np.zeros_like).write_classes().assert_rejected("every pixel is background")


def test_255_is_ignored_unless_declared_otherwise(directory):
    directory.write_pairs(encode=lambda ids: to_palette_image(add_outline(ids)))
    for names in ("background\ncat\ndog", COLOR_TABLE, "0,background\n1,cat\n2,dog\n255,void"):
        sample = directory.write_classes(names).list_samples()[0]
        assert (sample.mask()[0] == IGNORE).all() and sum(sample.pixels.values()) == 23 * 32
    directory.write_classes().assert_rejected("id 255 has no class name", "32 pixels", ignore="none")


def test_a_first_class_called_sky_is_not_the_background(directory):
    directory.write_pairs().write_classes("sky\nroad").assert_rejected("id 2", "set ignore to 2")
    for background in (None, "none"):
        dataset = directory.open(ignore=2, background=background)
        assert (dataset.classes, dataset.background, dataset.ignore) == ({0: "sky", 1: "road"}, None, 2)
    assert (directory.list_samples(ignore=2)[0].mask() == IGNORE).sum() == (directory.make_mask() == 2).sum()


def test_background_and_ignore_by_name_or_id(directory):
    directory.write_pairs().write_classes("cat\n Background\ndog")
    assert directory.open().background == 1
    assert directory.open(background="DOG").background == directory.open(background="2").background == 2
    assert directory.open(ignore="cat").classes == {1: "background", 2: "dog"}
    directory.assert_rejected("'bird'", "cat, background, dog", background="bird")
    directory.assert_rejected("background cannot be 2", background=2, ignore=2)


def test_an_unnamed_zero_is_the_background(directory):
    directory.write_pairs().write_classes("1,cat\n2,dog").assert_matches_reference()
    directory.assert_rejected("id 0 has no class name", background="none")


def to_binary(ids):
    return np.uint8(255) * (ids == 1)


@pytest.mark.parametrize("names", ["wall,interior", "0,wall,1,interior", "0,wall,255,interior"])
def test_two_names_go_with_black_and_white_in_order(directory, names):
    dataset = directory.write_pairs(encode=lambda ids: 255 - to_binary(ids)).open(class_names=names)
    assert (dataset.classes, dataset.background, dataset.ignore) == ({0: "wall", 255: "interior"}, None, None)
    assert directory.count_pixels(class_names=names) == {"wall": 320, "interior": 3520}


def test_a_black_class_gets_a_note_and_can_be_named(directory):
    notes = directory.write_pairs(encode=lambda ids: 255 - to_binary(ids)).get_notes(class_names="wall")
    assert "fills most of every mask" in notes
    for options in (*directory.parse_options(notes), {"class_names": "wall,background"}):
        assert directory.count_pixels(**options) == {"wall": 320, "background": 3520}


def test_names_that_would_put_a_class_on_nearly_everything_are_rejected(directory):
    message = directory.write_pairs(encode=to_binary).assert_rejected("black or white", class_names="crack,background")
    assert [directory.count_pixels(**options)["crack"] for options in directory.parse_options(message)] == [320, 3520]


@pytest.mark.parametrize("ids", [(1, 2, 3), (0, 128, 255), (7, 8, 11)])
def test_a_list_names_as_many_values_in_order(directory, ids):
    directory.write_pairs(encode=lambda mask: np.array(ids, np.uint8)[mask]).write_classes().assert_matches_reference(
        ids
    )


def test_a_list_does_not_name_non_consecutive_ids(directory):
    directory.write_pairs(encode=lambda mask: np.array([0, 2, 3], np.uint8)[mask]).write_classes().assert_rejected(
        "id 3 has no class name"
    )


def write_shuffled_palettes(directory, colors):
    for i in range(directory.count):
        order = np.roll([0, 1, 2], i).astype(np.uint8)
        directory.save(f"masks/p{i}.png", to_palette_image(order[directory.make_mask(i)], colors[np.argsort(order)]))


def test_palettes_in_orders_of_their_own_go_by_color_or_are_rejected(directory):
    write_shuffled_palettes(directory.write_pairs().write_classes(), COLORS)
    directory.assert_rejected("palettes differ", "(128, 0, 0)", "(0, 128, 64)")
    directory.write_classes(COLOR_TABLE).assert_matches_reference()
    directory.write_classes(COLOR_TABLE.replace("0,128,64", "0,128,65")).assert_rejected("no class has: (0, 128, 64)")
    directory.write_classes("background,1,1,1\ncat,2,2,2\ndog,3,3,3").assert_rejected("palettes differ")


def test_optimized_gray_masks_go_by_their_grays(directory):
    write_shuffled_palettes(
        directory.write_pairs().write_classes(), np.arange(3, dtype=np.uint8).repeat(3).reshape(3, 3)
    )
    directory.assert_matches_reference()


def test_true_ids_under_two_palettes_can_be_declared(directory):
    directory.write_pairs(encode=to_palette_image).write_classes().save(
        "masks/p1.png", to_palette_image(directory.make_mask(1), COLORS + 9)
    )
    (options,) = directory.parse_options(directory.assert_rejected("palettes differ"))
    directory.assert_matches_reference(**options)


def test_a_color_table_that_matches_nothing_is_noted(directory):
    assert "do not have the class file's colors" in directory.write_pairs().write_classes(COLOR_TABLE).get_notes()


def test_ignore_takes_a_color(directory):
    directory.write_pairs(encode=lambda ids: COLORS[ids]).write_classes(COLOR_TABLE.rsplit("dog")[0])
    (offered,) = directory.parse_options(directory.assert_rejected("no class has: (0, 128, 64)"))
    for options in (offered, {"ignore": "#008040"}, {"ignore": (0, 128, 64)}):
        assert directory.count_pixels(**options)[None] == 420
    assert directory.write_classes(COLOR_TABLE).open(**offered).classes == {0: "background", 1: "cat"}
