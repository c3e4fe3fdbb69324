"""Each control must change the figure, or else be disabled."""

from dataclasses import replace

import ipywidgets as ui
import pytest

import csslib
from csslib import notebook
from csslib.viz import widgets


@pytest.fixture(scope="module")
def explorers(tiny, trained):
    plan = csslib.plan(**tiny)
    batch = notebook.scenes(plan)
    output = notebook.network(trained, 0)(batch.photos)
    logits = output.logits - output.logits.mean((0, 2, 3), keepdim=True)  # so that it predicts every class
    renamed = replace(batch, outputs=replace(batch.outputs, names=("<b>$a$</b>", *batch.names[1:])))
    return {
        "step": lambda: widgets.step_explorer(plan),
        "pooling": lambda: widgets.pooling_explorer([stage[:1] for stage in output.stages]),
        "threshold": lambda: widgets.threshold_explorer(renamed, logits),
    }


@pytest.mark.parametrize("name", ["step", "pooling", "threshold"])
def test_each_option_and_both_ends_of_each_slider_have_their_own_figure(explorers, name):
    explorer = explorers[name]()
    for label, control in explorer.controls.items():
        if isinstance(control, ui.IntSlider) and control.min == control.max:
            assert control.disabled, label
            continue
        assert not control.disabled, label
        is_menu = isinstance(control, ui.Dropdown)
        figures = set()
        initial_value = control.value
        values = range(len(control.options)) if is_menu else [control.min, control.max]
        for value in values:
            setattr(control, "index" if is_menu else "value", value)
            figures.add(bytes(explorer.figure.value))
        control.value = initial_value
        assert len(figures) == len(values) > 1, label


def test_kernels_are_disabled_for_a_pooling_that_has_none_and_the_loss_is_text(explorers):
    explorer = explorers["pooling"]()
    for pooling, is_disabled in (("strip", True), ("max", False)):
        explorer.controls["pooling"].value = pooling
        assert [explorer.controls[name].disabled for name in ("early", "middle", "late")] == [is_disabled] * 3
    explorer.controls["change"].value = "swap near channels"
    assert "Loss: 0.00 with the plain distance" in explorer.text.value


def test_the_threshold_explorer_opens_on_an_object_and_shows_names_as_text(explorers):
    explorer = explorers["threshold"]()
    assert explorer.controls["output"].value > 0
    explorer.controls["output"].value = 0
    assert "&lt;b&gt;<span>$</span>a" in explorer.text.value
