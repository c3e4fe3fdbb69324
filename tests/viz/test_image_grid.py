from itertools import combinations
from unittest.mock import Mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import rgb_to_hsv
from PIL import Image

from csslib.viz import ImageGrid, clearest
from csslib.viz.colors import get_class_color
from csslib.viz.sheets import render_overlay

RED = (255, 0, 0)
SIZES = st.tuples(st.integers(1, 700), st.integers(1, 700))


def count_pixels(image, color):
    return int((np.asarray(image) == color).all(-1).sum())


@given(st.lists(SIZES, min_size=1, max_size=5), st.lists(st.text("a $\n<", max_size=90), max_size=20, unique=True))
def test_every_panel_and_every_legend_entry_is_visible(sizes, names):
    panels = [Image.new("RGB", size, (255, 0, index)) for index, size in enumerate(sizes)]
    legend = {name: (0, 255, index) for index, name in enumerate(names)}
    image = ImageGrid({"row": panels, "shorter row": panels[:1]}, names, legend, "caption").render()
    counts = {color: count for count, color in image.getcolors(1 << 20)}
    assert all((255, 0, index) in counts for index in range(len(panels)))
    assert all(counts[color] == 13 * 13 for color in legend.values())


def test_a_panel_keeps_its_aspect_ratio():
    rows = {"a": [Image.new("RGB", (300, 100), RED)], "b": [Image.new("RGB", (100, 300))]}
    y, x = np.nonzero((np.asarray(ImageGrid(rows).render()) == RED).all(-1))
    assert abs(np.ptp(x) / np.ptp(y) - 3) < 0.1


def test_an_overlay_keeps_the_image_coordinates_and_lists_only_predicted_classes():
    mask = np.zeros((50, 500), int)
    mask[:, 250:] = 2
    overlay = render_overlay(Image.new("RGB", (500, 50), RED), mask, {0: "background", 1: "cat", 2: "dog"}, 0)
    assert (
        overlay.width == 500 and count_pixels(overlay.crop((0, 0, 250, 50)), RED) == count_pixels(overlay, RED) == 12500
    )
    assert count_pixels(overlay, get_class_color(2)) and not count_pixels(overlay, get_class_color(1))


def test_only_one_of_the_underwater_classes_is_blue():
    hues = {class_id: 360 * rgb_to_hsv(np.array(get_class_color(class_id)) / 255)[0] for class_id in range(1, 8)}
    assert sum(180 < hue < 250 for hue in hues.values()) == 1
    assert all(get_class_color(a) != get_class_color(b) for a, b in combinations(range(40), 2))


def test_selected_samples_cover_the_steps_between_them():
    steps = [Mock(classes=[class_id]) for class_id in (1, 2, 3)]
    tiny, best, similar, other = (Mock(pixels={0: 62, 1: 30} | extra) for extra in ({2: 1}, {2: 8}, {2: 7}, {3: 4}))
    assert clearest([tiny, similar, other, best], 2, steps) == [best, other]
    assert clearest([tiny], 2, steps) == [tiny]
