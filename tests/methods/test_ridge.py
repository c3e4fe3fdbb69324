import pytest
import torch
import torch.nn.functional as F

from csslib.architectures import ridge as ridge_model
from csslib.data.dataset import IGNORE
from csslib.losses.ridge import area_weights, compute_soft_labels, solve
from csslib.methods import ridge
from csslib.methods.labeled_patches import plan_scales, select_patches
from csslib.methods.least_change import compute_sums
from csslib.model.build import build_network
from csslib.model.edge_upsampling import upsample_along_edges
from csslib.model.network import Architecture

SIZE = 32
COLORS = torch.tensor([[120, 120, 120], [250, 20, 20], [20, 250, 20], [20, 20, 250]])


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(ridge_model, "RANDOM_FEATURES", 64)
    torch.manual_seed(0)
    return build_network(Architecture("ridge", "tiny", SIZE, output_stride=4))


def draw_scenes(*classes, count=12):
    """Noisy images of four tiles, each in the color of the background or one of `classes`."""
    choices = torch.tensor([0, *classes])
    masks = choices[torch.randint(len(choices), (count, 2, 2))]
    masks = masks.repeat_interleave(SIZE // 2, 1).repeat_interleave(SIZE // 2, 2)
    images = COLORS[masks].permute(0, 3, 1, 2) + torch.randint(-5, 5, (count, 3, SIZE, SIZE))
    return images.to(torch.uint8), masks


def fit_step(network, state, index, images, masks, new=1, also=()):
    """One step, with only its own classes labeled, and the old ones in `also`."""
    old = network.weight.shape[1]
    labeled = [*also, *range(old, old + new)]
    labels = torch.where(torch.isin(masks, torch.tensor([IGNORE, *labeled])), masks, 0)
    network.grow(new)
    head = (ridge.RidgeHead if index else ridge.FirstHead)(network, state, old)
    (scale,) = plan_scales(None, {}, labeled, old, old + new)
    maps = network.encode(images)
    pairs = zip(head.flatten_features(maps), labels, strict=True)
    patches = [select_patches(features, maps.shape[2:], mask, scale) for features, mask in pairs]
    gram = head.fit(patches, len(images), labeled, [len(images)] * new)
    state["gram"] = state.get("gram", 0) + gram


def compute_recall(network, images, masks, output):
    predicted = network.score(network.encode(images), images).argmax(1)
    return (predicted[masks == output] == output).float().mean()


def test_a_class_without_a_pixel_has_no_weight(network):
    fit_step(network, {}, 0, *draw_scenes(1, count=2), new=999)
    assert network.weight.isfinite().all() and not network.weight[:, 2:].any()


def test_an_old_class_survives_images_that_leave_it_unlabeled(network):
    state = {}
    fit_step(network, state, 0, *draw_scenes(1))
    fit_step(network, state, 1, *draw_scenes(1, 1, 1, 2, count=48))
    assert compute_recall(network, *draw_scenes(1, 2), output=1) > 0.9


@pytest.mark.parametrize(("count", "shown"), [(1, [2, 2, 2]), (12, [1, 2])])
def test_a_class_once_called_background_is_reclaimed(network, count, shown):
    state, earlier, later = {}, draw_scenes(1, 2, count=40), draw_scenes(*shown, count=count)
    fit_step(network, state, 0, *earlier)
    fit_step(network, state, 1, *later)
    assert compute_recall(network, *earlier, output=2) > 0.6 and compute_recall(network, *earlier, output=1) > 0.8


def test_a_new_class_takes_no_more_than_it_gives(network):
    state, (images, masks) = {}, draw_scenes(1, 2)
    fit_step(network, state, 0, images, masks)
    before = network.weight.sum(1)
    fit_step(network, state, 1, images, masks)
    torch.testing.assert_close(network.weight.sum(1), before, atol=1e-4, rtol=0)


def test_unpainted_pixels_teach_nothing(network):
    """One small stroke on a class, whose other pixels would outweigh it if they were background."""
    state, (images, masks) = {}, draw_scenes(2, 2, 2, count=1)
    fit_step(network, state, 0, *draw_scenes(1, 3))
    strokes = torch.full_like(masks, IGNORE)
    strokes[:, 6:26, 6:10] = masks[:, 6:26, 6:10]
    fit_step(network, state, 1, images, strokes)
    assert compute_recall(network, *draw_scenes(1, 2), output=2) > 0.6


def test_a_known_class_is_corrected_where_it_looks_different(network):
    state, (images, masks) = {}, draw_scenes(3, 3, count=4)
    fit_step(network, state, 0, *draw_scenes(1, 2, count=30), new=2)
    assert compute_recall(network, images, masks // 3, output=1) < 0.5
    fit_step(network, state, 1, images, masks // 3, new=0, also=[1])
    assert (
        compute_recall(network, images, masks // 3, output=1) > 0.8
        and compute_recall(network, *draw_scenes(1, 2), output=2) > 0.8
    )


def test_a_mask_s_background_rules_out_only_the_labeled_classes(network):
    fit_step(network, {}, 0, *draw_scenes(1, 2, count=2), new=2)
    head = ridge.RidgeHead(network, {}, 3)
    head.old_weight = torch.tensor([[0.5, 1, 0], [0, 1, 0.5]])
    constraints = head.build_constraints(torch.eye(2), torch.tensor([[1.0, 0, 0]] * 2), ruled_out=[1])
    assert constraints.targets.tolist() == [0, 2]
    assert constraints.competitors.tolist() == [[False, True, False]] * 2


def test_soft_labels_leave_ignored_pixels_out():
    labels = torch.tensor([[[0, 1, 2, IGNORE], [1, 1, IGNORE, IGNORE]]])
    assert compute_soft_labels(labels, (1, 2), 3).tolist() == [[[0.25, 0.75, 0], [0, 0, 0.25]]]


def test_a_class_counts_by_the_root_of_its_area():
    soft_labels = F.one_hot(torch.tensor([[0] * 9 + [1]])).float()
    large, small = area_weights(soft_labels, 0).sum(1)[0]
    assert large / small == pytest.approx(3)


def test_sums_and_solve_are_weighted_least_squares():
    features, targets = torch.randn(900, 300).double(), torch.rand(900, 3).double()
    root = targets.sum(1, keepdim=True).sqrt()
    expected = torch.linalg.lstsq(features * root, targets / root).solution
    torch.testing.assert_close(solve(*compute_sums(features, targets), penalty=0), expected)


def test_a_boundary_moves_to_the_edge_in_the_image():
    images = torch.zeros(1, 3, SIZE, SIZE, dtype=torch.uint8)
    images[..., 14:] = 200
    scores = F.one_hot(torch.arange(8) // 4).T.float()[None, :, None].expand(1, 2, 8, 8)  # changes at pixel 16
    assert upsample_along_edges(scores, images).argmax(1)[0, 0].tolist() == [0] * 14 + [1] * 18


def test_context_tells_equal_patches_apart(network):
    features = network.encode(draw_scenes(1, 2, count=2)[0])
    features[1, :, 3, 3] = features[0, :, 3, 3]
    first, second = network.describe(features)[:, 3 * 8 + 3]
    own = features.shape[1]
    assert torch.equal(first[:own], second[:own])
    assert not torch.allclose(first[own:], second[own:], atol=1e-3)


def test_splitting_a_batch_changes_nothing(network, monkeypatch):
    images, masks = draw_scenes(1, count=3)
    fit_step(network, {}, 0, images, masks)
    whole = network.score(network.encode(images), images)
    monkeypatch.setattr(ridge_model, "CPU_PIXELS", 2 * SIZE**2)
    torch.testing.assert_close(network.score(network.encode(images), images), whole, atol=1e-3, rtol=0)


def test_the_head_stays_in_float32_under_autocast(network):
    images, masks = draw_scenes(1, count=2)
    fit_step(network, {}, 0, images, masks)
    with torch.autocast("cpu", torch.bfloat16):
        features = network.encode(images)
        scores = network.score(features, images)
    assert torch.equal(scores, network.score(features, images))


def test_the_state_dict_holds_the_whole_model(monkeypatch):
    monkeypatch.setattr(ridge_model, "MAX_CHANNELS", 56)  # so that the last map is projected
    network, copy = (build_network(Architecture("ridge", "tiny", SIZE, 8)).train() for _ in range(2))
    images, masks = draw_scenes(1, count=2)
    fit_step(network, {}, 0, images, masks)
    copy.grow(1)
    copy.load_state_dict(network.state_dict())
    assert not network.encoder.training
    assert torch.equal(copy.score(copy.encode(images), images), network.score(network.encode(images), images))
