"""Masks in which only a few strokes are painted, as painting tools save them."""

import numpy as np
import pytest
from PIL import Image

from csslib.data.dataset import IGNORE

COLORS = np.array([(0, 0, 0), (255, 0, 0), (0, 128, 64)], np.uint8)
COLOR_TABLE = "background,0,0,0\ncat,255,0,0\ndog,0,128,64\n"


def make_strokes(ids, background=True):
    """A row of each class, and one of the background."""
    painted = np.full(ids.shape, IGNORE)
    painted[[4, 16]] = np.where(ids[[4, 16]], ids[[4, 16]].astype(int), IGNORE)
    painted[22] = 0 if background else IGNORE
    return painted


def to_rgba_layer(labels, opacity=255):
    """An editor's layer. Erased pixels keep some color, and strokes have a faint edge."""
    rgba = np.dstack([COLORS[labels], np.where(labels == IGNORE, 0, opacity).astype(np.uint8)])
    rgba[21, :, 3] = rgba[22, :, 3] // 3
    return rgba


def to_palette_image(indices, colors, transparency):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    image.info["transparency"] = transparency
    return image


def to_color_keyed(labels):
    image = Image.fromarray(np.vstack([COLORS, [[9, 8, 7]]]).astype(np.uint8)[labels])
    image.info["transparency"] = (9, 8, 7)
    return image


def read_masks(directory, **options):
    """The masks, with each class at its location among the directory's usual names."""
    places = {id_: directory.names.index(name) for id_, name in directory.open(**options).classes.items()} | {
        IGNORE: IGNORE
    }
    return [np.vectorize(places.get)(sample.mask()).tolist() for sample in directory.list_samples(**options)]


PLAIN, FROM_1 = "background\ncat\ndog", "1,background\n2,cat\n3,dog"
FORMS = {
    "255": (lambda s: s.astype(np.uint8), PLAIN, {}),
    "RGBA": (to_rgba_layer, COLOR_TABLE, {}),
    "a half-opaque layer": (lambda s: to_rgba_layer(s, 100), COLOR_TABLE, {}),
    "gray with alpha": (lambda s: np.dstack([s, 255 * (s >= 0)]).astype(np.uint8), PLAIN, {}),
    "a transparent color": (to_color_keyed, COLOR_TABLE, {}),
    "palette, transparent first": (lambda s: to_palette_image(s + 1, [(0, 0, 0), *COLORS], 0), PLAIN, {}),
    "palette, by color": (lambda s: to_palette_image(s + 1, [(0, 0, 0), *COLORS], b"\0\xff"), COLOR_TABLE, {}),
    "palette, transparent last": (lambda s: to_palette_image(s % 4, [*COLORS, (7, 7, 7)], 3), PLAIN, {}),
    "napari": (lambda s: (s + 1).astype(np.uint16), FROM_1, {}),
    "napari, with 0 named": (lambda s: (s + 1).astype(np.uint8), "unlabelled\n" + PLAIN, {}),
    "napari, with a list": (lambda s: (s + 1).astype(np.uint8), PLAIN, {"ignore": 0}),
}


@pytest.mark.parametrize("form", FORMS)
def test_unpainted_pixels_are_unknown(directory, form):
    encode, names, options = FORMS[form]
    directory.write_pairs(encode=lambda ids: encode(make_strokes(ids))).write_classes(names)
    directory.save("masks/p4.png", encode(np.full((24, 32), IGNORE)))
    expected = [*(make_strokes(directory.make_mask(i)).tolist() for i in range(4)), np.full((24, 32), IGNORE).tolist()]
    assert read_masks(directory, **options) == expected and "The rest are unknown" in directory.get_notes(**options)
    assert directory.open(**options).classes[directory.open(**options).background] == "background"


@pytest.mark.parametrize(
    ("encode", "names", "options"),
    [
        FORMS["255"],
        FORMS["napari"],
        (to_rgba_layer, COLOR_TABLE, {"ignore": "transparent"}),
        (lambda s: to_palette_image(s.clip(0), COLORS, 0), PLAIN, {"ignore": "transparent"}),
        (lambda s: s.clip(0).astype(np.uint8), PLAIN, {"ignore": 0}),
        (lambda s: np.uint8(255) * (s > 0), "cat", {"ignore": 0}),
    ],
)
def test_strokes_of_one_class_need_no_background(directory, encode, names, options):
    def make_cat_strokes(ids):
        return make_strokes(ids * (ids == 1), background=False)

    directory.write_pairs(encode=lambda ids: encode(make_cat_strokes(ids))).write_classes(names)
    assert read_masks(directory, **options) == [
        make_cat_strokes(directory.make_mask(i)).tolist() for i in range(directory.count)
    ]


@pytest.mark.parametrize("names", [COLOR_TABLE, COLOR_TABLE.split("\n", 1)[1]])
def test_classes_alone_on_a_transparent_layer_need_an_option(directory, names):
    directory.write_pairs(encode=lambda ids: to_rgba_layer(np.where(ids, ids.astype(int), IGNORE))).write_classes(names)
    as_strokes, as_objects = directory.parse_options(directory.assert_rejected("transparent pixels", "masks/p0.png"))
    assert read_masks(directory, **as_objects) == [directory.make_mask(i).tolist() for i in range(directory.count)]
    assert directory.count_pixels(**as_strokes)[None] == directory.count_pixels(**as_objects)["background"]


def test_a_full_mask_keeps_its_transparent_background(directory):
    directory.write_pairs(
        encode=lambda ids: to_palette_image(ids, COLORS, 0)
    ).write_classes().assert_matches_reference()
    assert "set ignore to transparent" in directory.get_notes()
    directory.save("masks/p1.png", directory.make_mask(1))  # an opaque background in another mask is no sign of strokes
    directory.assert_matches_reference()


def test_a_transparent_index_that_is_a_class_stays_one(directory):
    directory.write_pairs(
        encode=lambda ids: to_palette_image(ids, COLORS, 2)
    ).write_classes().assert_matches_reference()


def test_thin_objects_keep_their_background_and_get_a_note(directory):
    directory.write_pairs(encode=lambda ids: make_strokes(ids).clip(0).astype(np.uint8)).write_classes()
    assert None not in directory.count_pixels() and "set ignore to 0" in directory.get_notes()
    assert "strokes" not in directory.write_pairs().get_notes()


def test_one_id_too_many_may_be_napari_s(directory):
    directory.write_pairs(encode=lambda ids: (make_strokes(ids) + 1).astype(np.uint8)).write_classes().assert_rejected(
        "id 3", "set ignore to 0"
    )


def test_an_unknown_color_on_a_layer_is_named_and_the_unpainted_ones_are_not(directory):
    directory.write_pairs(encode=lambda ids: to_rgba_layer(make_strokes(ids))).write_classes(
        "background,1,1,1\ncat,255,0,0\ndog,0,128,64"
    )
    directory.assert_rejected("no class has: (0, 0, 0).", "32 pixels")
