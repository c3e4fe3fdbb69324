import numpy as np
import torch
import torch.nn.functional as F

from csslib.model.network import ClassMap
from csslib.tutorial.label_plots import BORDER, REJECTED, plot_pseudo_label_errors, scene_sheet
from csslib.tutorial.pooling_plots import perturb_stages, unpool_channel
from csslib.tutorial.sample_batch import SampleBatch
from csslib.viz.widgets import threshold_explorer

FEATURES = torch.rand(1, 32, 16, 16, generator=torch.Generator().manual_seed(0))
IMAGES = torch.zeros(2, 3, 16, 16, dtype=torch.uint8)
LABELS = torch.zeros(2, 16, 16, dtype=torch.int64)
CLASSES = ClassMap((0, 1, 2), ("water", "reef", "diver"), 2)
BATCH = SampleBatch(IMAGES, LABELS, LABELS + 1, 2, CLASSES, "By us.")


def test_cubes_are_drawn_at_their_positions():
    unpooled = unpool_channel(FEATURES, "group", 15, channel=20)
    block = FEATURES[0, 15:30].square()
    torch.testing.assert_close(unpooled[:15, :15], block[:, :15, :15].mean().expand(15, 15))
    torch.testing.assert_close(unpooled[:15, 15], block[:, :15, 15].mean().expand(15))
    assert unpooled.shape == (16, 16)


def test_strips_are_drawn_at_their_positions():
    means = FEATURES[0, 3].square().view(16, 4, 4).mean(2)
    torch.testing.assert_close(unpool_channel(FEATURES, "strip", 1, channel=3), means.repeat_interleave(4, 1))


def test_the_same_region_is_erased_in_every_stage():
    erased = [stage[0, 0] == 0 for stage in perturb_stages([FEATURES.flip(3), FEATURES], "lose a small object")]
    assert erased[0].any() and torch.equal(*erased)


def test_rejected_pixels_are_gray_with_a_border():
    panel = scene_sheet(BATCH, {"labels": LABELS - 1}, [0]).rows["#0"][1]
    assert (tuple(panel[0, 0]), tuple(panel[64, 64])) == (BORDER, REJECTED)


def test_a_column_of_heat_maps_has_one_scale_and_images_are_credited():
    grid = scene_sheet(BATCH, {"heat": torch.stack([LABELS[0] + 1.0, LABELS[0] + 4.0])}, [0, 1])
    assert grid.colorbars == {"heat": 4} and not np.array_equal(*(panels[1] for panels in grid.rows.values()))
    assert grid.caption == "By us." and grid._repr_png_().startswith(b"\x89PNG")


def test_kept_pixels_are_colored_by_their_outcome():
    for is_wrong, outcome in ((LABELS != 0, "kept, correct"), (LABELS == 0, "kept, wrong")):
        grid = plot_pseudo_label_errors(BATCH, LABELS + 1, LABELS == 0, is_wrong, output=1, index=0)
        assert tuple(grid.rows[""][3][64, 64]) == grid.legend[outcome]


def test_the_threshold_explorer_opens_on_errors_and_counts_a_future_class_as_background():
    predicted = LABELS.clone()
    predicted[0, :12] = 1  # the larger region is correct
    predicted[1, :4] = 1
    truth = torch.stack([predicted[0], LABELS[1] + 2])
    logits = F.one_hot(predicted).permute(0, 3, 1, 2) * (1 + FEATURES[0, :2, None])
    explorer = threshold_explorer(SampleBatch(IMAGES, LABELS, truth, 2, CLASSES), logits)
    grid, _ = explorer.draw(quantile=0.5, output=explorer.controls["output"].value, rank=0)
    assert (grid.rows[""][3] == grid.legend["kept, wrong"]).all(-1).any()
    explorer.controls["output"].value = 0
    assert "100.0%" in explorer.text.value
