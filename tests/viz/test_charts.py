import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from csslib import viz
from csslib.methods import METHODS
from csslib.viz.charts import assign_series_colors

METHOD_COLORS = {name: method.color for name, method in METHODS.items() if method.is_built_in()}


@given(st.lists(st.sampled_from([*METHOD_COLORS, "custom", "other"]), max_size=60))
def test_no_two_series_share_a_color_and_a_method_keeps_its_own(names):
    colors = assign_series_colors(names)
    assert len(set(colors)) == len(names)
    assert all(colors[names.index(name)] == METHOD_COLORS[name] for name in names if name in METHOD_COLORS)


def test_every_built_in_method_has_its_own_color():
    assert len(set(METHOD_COLORS.values()) - {None}) == len(METHOD_COLORS)


def test_bars_are_labeled_with_their_values():
    chart = viz.bars(pd.DataFrame({name: [61.24, None] for name in "abcde"}), "IoU")
    assert [text.get_text() for text in chart.axes.texts] == ["61.2", ""] * 5
    assert len({bars[0].get_facecolor() for bars in chart.axes.containers}) == 5
    assert [text.get_text() for text in viz.bars(pd.Series([-0.25, 0.5]), "").axes.texts] == ["-0.25", "0.50"]


def test_coincident_points_have_separate_labels():
    step = {"step": 0, "old": 60, "new": None, "all": 60, "seconds": 60}
    record = {"method": "mib", "recipe": "stable", "task": None, "setting": "overlapped", "steps": [step]}
    chart = viz.accuracy_against_time([record | {"label": label} for label in ("a", "$x^$", "c")])
    assert [text.get_text() for text in chart.axes.texts] == ["a", "$x^$", "c"]
    assert len({text.get_position() for text in chart.axes.texts}) == 3 and chart._repr_png_()
