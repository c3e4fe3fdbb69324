"""add_classes on generated images of colored squares."""

import copy
import re
from functools import cache
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from csslib.adaptation import output_fitting
from csslib.adaptation.adapter import SegmenterAdapter, get_default_logits
from csslib.adaptation.add_classes import add_classes
from csslib.adaptation.batches import BatchReader, generate_training_batches
from csslib.errors import UserError

GRAY, RED, GREEN, BLUE, LIME = range(5)
COLORS = torch.tensor([[0, 0, 0], [1, -1, -1], [-1, 1, -1], [-1, -1, 1], [-0.5, 1, -1]])
QUICK = {"num_iterations": 2, "fit_iterations": (2, 2), "verbose": False}


def generate_scenes(colors, count, seed, size=16):
    """Return noisy images with one square of each of `colors`, and each pixel's color index."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.zeros(count, size, size, dtype=torch.long)
    half = size // 2
    for mask in labels:
        for color, corner in zip(colors, torch.randperm(4, generator=generator).tolist(), strict=False):
            mask[corner // 2 * half :, corner % 2 * half :][:half, :half] = color
    return COLORS[labels].movedim(3, 1) + 0.1 * torch.randn(count, 3, size, size, generator=generator), labels


def build_loader(colors, label_map, count=8, size=16):
    images, labels = generate_scenes(colors, count, 1, size)
    return list(zip(images.split(4), torch.tensor(label_map)[labels].split(4), strict=True))


def build_network(num_outputs, bias=True):
    blocks = [nn.Sequential(nn.Conv2d(inputs, 12, 1), nn.BatchNorm2d(12), nn.ReLU()) for inputs in (3, 12)]
    return nn.Sequential(*blocks, nn.Conv2d(12, num_outputs, 3, padding=1, bias=bias))


@cache
def train_network(label_map, num_outputs=3, bias=True):
    """Return a network trained on gray, red and green, with `label_map` as their labels."""
    torch.manual_seed(0)
    model = build_network(num_outputs, bias)
    images, colors = generate_scenes([RED, GREEN], 8, 0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        logits = F.pad(model(images), (0, 0, 0, 0, int(num_outputs == 1), 0))
        F.cross_entropy(logits, torch.tensor(label_map)[colors]).backward()
        optimizer.step()
    return model.eval()


def compute_recall(model, colors, label_map):
    """Return, for gray and each of `colors`, the fraction of unseen pixels that get their label."""
    images, truth = generate_scenes(colors, 8, 2)
    predicted = model(images).argmax(1)
    return [float((predicted[truth == color] == label_map[color]).float().mean()) for color in (GRAY, *colors)]


@pytest.fixture
def model():
    model = copy.deepcopy(train_network((0, 1, 2)))
    torch.manual_seed(0)
    return model


@pytest.fixture
def loader():
    return build_loader([RED, BLUE], [0, 0, 0, 3])


@pytest.mark.parametrize(
    ("old_labels", "num_outputs", "bias", "background_index"),
    [((0, 1, 2), 3, True, 0), ((2, 0, 1), 3, True, 2), ((0, 1, 2), 3, False, None), ((0, 1, 0), 1, True, 0)],
    ids=["default", "background_last", "no_background_or_bias", "one_logit"],
)
def test_learns_a_class_and_keeps_the_old_ones(old_labels, num_outputs, bias, background_index):
    model = train_network(old_labels, num_outputs, bias)
    state = copy.deepcopy(model.state_dict())
    new_label = max(num_outputs, 2)
    loader = build_loader([RED, GREEN, BLUE], [255 if background_index is None else background_index] * 3 + [new_label])
    torch.manual_seed(0)
    result = add_classes(model, loader, ["blue"], background_index=background_index, num_iterations=40, verbose=False)
    for colors in ([RED, GREEN], [BLUE]):  # apart, since the old model itself errs at the border of blue
        assert min(compute_recall(result, colors, [*old_labels, new_label])) > 0.95
    build_network(new_label + 1, bias).load_state_dict(result.state_dict(), strict=True)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert type(result) is nn.Sequential and not result.training
    assert not any(module._forward_hooks for module in (*result.modules(), *model.modules()))


def test_unlabeled_images_protect_a_similar_class(model):
    loader = build_loader([RED, LIME], [0, 0, 0, 0, 3])
    old_images = generate_scenes([RED, GREEN], 8, 3)[0].split(4)
    options = {"num_iterations": 60, "lr": 3e-3, "verbose": False}
    alone = add_classes(model, loader, ["lime"], **options)
    helped = add_classes(model, loader, ["lime"], unlabeled_loader=old_images, **options)
    assert min(compute_recall(helped, [RED, GREEN, LIME], [0, 1, 2, 0, 3])) > 0.85
    assert compute_recall(alone, [GREEN], [0, 1, 2])[1] < 0.5


def test_old_class_in_one_unlabeled_image_of_many_is_kept(model):
    loader = build_loader([RED, LIME], [0, 0, 0, 0, 3])
    old_images = [*generate_scenes([RED], 400, 3)[0].split(4), generate_scenes([GREEN], 1, 3)[0]]
    result = add_classes(model, loader, ["lime"], unlabeled_loader=old_images, num_iterations=60, lr=3e-3)
    assert min(compute_recall(result, [RED, GREEN, LIME], [0, 1, 2, 0, 3])) > 0.85


def test_report_names_an_old_class_that_resembles_the_new_one(model, capsys):
    loader = build_loader([RED, LIME], [0, 0, 0, 0, 3])
    add_classes(model, loader, ["lime"], **QUICK | {"verbose": True})
    assert re.search(r"predicted '\D*2' on \d+% of the pixels of 'lime'", capsys.readouterr().out)
    add_classes(model, loader, ["lime"], unlabeled_loader=loader, **QUICK | {"verbose": True})
    assert "Warning" not in capsys.readouterr().out


def build_segformer(count):
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=16, num_labels=count
    )
    return transformers.SegformerForSemanticSegmentation(config)


def build_unet(count):
    return smp.Unet("mobilenet_v2", 3, encoder_weights=None, decoder_channels=(8, 8, 8), classes=count)


def build_lraspp(count):
    return lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=count)


@pytest.mark.parametrize("build_model", [build_segformer, build_unet, build_lraspp])
def test_extends_a_library_model_by_two_classes(build_model):
    batches = build_loader([BLUE, LIME], [0, 0, 0, 3, 4], 4, 32)
    loader = [{"pixel_values": images, "labels": labels[:, None].byte()} for images, labels in batches]
    old_images = [torch.randn(1, 3, 64, 32)]
    model = build_model(3)
    result = add_classes(model, loader, ["blue", "lime"], unlabeled_loader=old_images, **QUICK)
    build_model(5).load_state_dict(result.state_dict(), strict=True)
    assert type(result) is type(model) and model.training
    assert get_default_logits(result(old_images[0])).shape[1] == 5


@pytest.mark.slow
def test_result_exports_to_onnx(model, loader, tmp_path):
    result = add_classes(model, loader, ["blue"], **QUICK)
    images = loader[0][0]
    torch.onnx.export(result, (images,), tmp_path / "model.onnx", input_names=["images"], verbose=False)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, result(images).detach(), atol=1e-4)


@torch.no_grad()
def test_accepts_an_adapter_and_keeps_dtype_and_frozen_parameters(model, loader):
    model.half()[0].requires_grad_(False)
    result = add_classes(SegmenterAdapter(model, stages=["0"]), loader, ["blue"], **QUICK)
    assert type(result) is nn.Sequential and (model[2].out_channels, result[2].out_channels) == (3, 4)
    assert [(p.dtype, p.requires_grad) for p in result.parameters()] == [
        (torch.float16, p.requires_grad) for p in model.parameters()
    ]


def test_prior_correction_lowers_only_the_new_bias(model, loader):
    options = {"num_iterations": 0, "fit_iterations": (0, 0), "verbose": False}
    biases = [add_classes(model, loader, ["blue"], image_fraction=value, **options)[2].bias for value in (0.01, 1)]
    expected = torch.tensor([0, 0, 0, output_fitting.PRIOR_POWER * np.log(0.01)], dtype=torch.float32)
    torch.testing.assert_close(biases[0] - biases[1], expected)


def test_unlabeled_images_replace_synthetic_negatives_and_prior_correction(model, loader, monkeypatch):
    calls = Mock(wraps=output_fitting.classifier_fitting)
    monkeypatch.setattr(output_fitting, "classifier_fitting", calls)
    add_classes(model, loader, ["blue"], unlabeled_loader=loader, image_fraction=0.01, **QUICK)
    assert [call.args[3] is None for call in calls.fit_classifier.call_args_list] == [False, True]
    assert [call.args[2] for call in calls.correct_prior.call_args_list] == [1]


def test_report_scores_each_class_or_says_that_it_cannot(model, capsys):
    loader = build_loader([RED, LIME], [0, 0, 0, 0, 3])
    add_classes(model, loader, ["lime"], num_iterations=2)
    assert re.search(r"2 +not measured", capsys.readouterr().out)

    ((images, labels),) = validation = build_loader([RED, GREEN], [0, 1, 2], 4)
    result = add_classes(model, loader, ["lime"], validation_loader=validation, num_iterations=2)
    masks = [network(images).argmax(1) == GREEN for network in (model, result)]
    before, after = (100 * (mask & (labels == GREEN)).sum() / (mask | (labels == GREEN)).sum() for mask in masks)
    assert capsys.readouterr().out.splitlines()[-2].split()[2:] == [f"{before:.1f}", "->", f"{after:.1f}"]


def test_stored_features_do_not_grow_with_the_image_count(model, loader, monkeypatch):
    monkeypatch.setattr(output_fitting, "MAX_FEATURE_VALUES", 50_000)
    teacher = SegmenterAdapter(model)
    student = copy.deepcopy(teacher)
    student.expand_classifier(["blue"])
    for repeats in (1, 8):
        reader = BatchReader(loader * repeats, torch.device("cpu"), 4, 255, 0)
        samples = output_fitting.sample_features(student, teacher, reader, 8 * repeats)
        assert 40_000 < sum(map(torch.numel, samples)) <= 50_000


@pytest.mark.parametrize("seed", range(5))
def test_crops_and_pasted_pixels_keep_their_labels(seed):
    torch.manual_seed(seed)
    labeled = BatchReader(build_loader([RED, BLUE], [0, 1, 2, 3], size=64), torch.device("cpu"), 4, 255, 0)
    unlabeled = BatchReader([generate_scenes([GREEN], 3, seed)], torch.device("cpu"), 4, 255, 0, has_labels=False)
    images, labels = next(generate_training_batches(labeled, [unlabeled], 3, paste_probability=1))
    colors = torch.cdist(images.movedim(1, 3), COLORS[:4]).argmin(3)
    assert len(images) == 8 and (colors == labels)[labels >= 0].float().mean() > 0.99
    assert labels[4:].unique().tolist() == [-1, BLUE]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda images, labels: (images, labels + 4), r"integers from 0 to 3 .* got \[4, 7\]"),
        (lambda images, labels: (images, labels - 1), r"got \[-1\]"),
        (lambda images, labels: (images, labels / 255), "must be integers"),
        (
            lambda images, labels: (images, labels[:, ::2]),
            r"shape \(4, 16, 16\), got torch.int64 of shape \(4, 8, 16\)",
        ),
        (lambda images, labels: images, "labels must be .* got NoneType"),
        (lambda images, labels: (images[0], labels[0]), r"Its images are torch.float32 of shape \(3, 16, 16\)"),
        (lambda images, labels: (images.byte(), labels), "floating-point"),
        (lambda images, labels: (images / 0, labels), "NaN or infinity"),
    ],
)
def test_invalid_last_batch_raises_before_training(model, loader, corrupt, message, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_: pytest.fail("training began"))
    with pytest.raises(UserError, match=message):
        add_classes(model, [*loader, corrupt(*loader[0])], ["blue"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader": build_loader([BLUE], [0, 0, 0, 1])}, r"No pixel has label 3, the index of 'blue'.* \[0, 1\]"),
        ({"loader": build_loader([BLUE], [255, 0, 0, 3])}, "background_index=None"),
        ({"loader": [(torch.zeros(1, 16, 16, 3), torch.zeros(1, 16, 16))]}, r"images of shape \(1, 16, 16, 3\)"),
        ({"loader": iter([])}, "DataLoader or a list of batches"),
        ({"loader": []}, "yielded no batch"),
        ({"unlabeled_loader": []}, "yielded no batch"),
        ({"unlabeled_loader": [torch.zeros(1, 1, 8, 8)]}, "must have 3 channels"),
        ({"background_index": 3}, "background_index=3"),
        ({"ignore_index": 0}, "ignore_index=0"),
        ({"image_fraction": 0}, "image_fraction=0"),
        ({"loss_weights": {"sdg": 1}}, "sdg"),
        ({"lr": 1e20, **QUICK, "fit_iterations": (0, 0)}, "diverged"),
    ],
)
def test_invalid_argument_raises(model, loader, options, message):
    with pytest.raises(UserError, match=message):
        add_classes(model, **{"loader": loader, "names": ["blue"]} | options)
