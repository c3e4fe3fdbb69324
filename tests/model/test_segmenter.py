import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import csslib
from csslib.data.shapes import SyntheticSample
from csslib.errors import UserError
from csslib.inference import sliding_window


@given(st.integers(0, 99), st.integers(1, 70), st.integers(1, 70))
def test_blockwise_argmax_equals_one_resize(seed, height, width):
    scores = (
        torch.randn(6, 4, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        + torch.arange(6)[:, None, None]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding_window, "MAX_BLOCK_VALUES", 500)
        tiled = sliding_window.predict_outputs(scores, (height, width))
    assert torch.equal(tiled.long(), F.interpolate(scores[None], (height, width), mode="bilinear")[0].argmax(0))


def test_every_input_type_gives_the_same_mask(trained, tmp_path):
    model = csslib.load(trained, precision="float32")
    image = SyntheticSample("a1").photo().resize((120, 70))
    image.save(tmp_path / "a.b.png")
    mask = model.predict(image)
    assert mask.shape == (70, 120) and len(np.unique(mask)) > 1
    others = [
        model.predict(str(tmp_path / "a.b.png")),
        model.predict(np.asarray(image)),
        model.predict(tmp_path)["a.b"],
    ]
    assert all(np.array_equal(mask, other) for other in [*others, *model.predict([image] * 11)])
    assert model.predict(Image.new("L", (1, 1))).shape == (1, 1)


def test_an_image_past_the_limit_is_refused(trained, tmp_path):
    Image.new("1", (9000, 8000)).save(tmp_path / "huge.png")
    with pytest.raises(UserError, match="huge.png"):
        csslib.load(trained).predict(tmp_path / "huge.png")
