"""The `large` preset is `vit` at another scale, for every method."""

import pytest

from csslib.config import validate
from csslib.methods import METHODS
from csslib.presets import apply_presets


@pytest.mark.parametrize("name", METHODS)
def test_large_differs_from_vit_only_in_size_and_iterations(name):
    vit, large = (
        apply_presets(validate({"method": name, "preset": preset}), "voc", METHODS[name]).model_dump()
        for preset in ("vit", "large")
    )
    assert {setting for setting in vit if vit[setting] != large[setting]} <= {"preset", "size", "iterations"}
