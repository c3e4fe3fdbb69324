"""SegmenterAdapter on other libraries' networks, with random weights and narrow layers."""

import copy

import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision.models import segmentation

from csslib.adaptation.adapter import SegmenterAdapter, get_default_logits, get_weight_rows
from csslib.errors import UserError

IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
RESNET_STAGES = [f"layer{index}" for index in (1, 2, 3, 4)]


def build_torchvision(name, **options):
    return lambda count: getattr(segmentation, name)(weights_backbone=None, num_classes=count, **options)


def build_smp(name, **options):
    return lambda count: getattr(smp, name)("resnet18", encoder_weights=None, classes=count, **options)


def build_segformer(count):
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=16, num_labels=count
    )
    return transformers.SegformerForSemanticSegmentation(config)


def build_upernet(count, backbone=None):
    backbone = backbone or transformers.ResNetConfig(
        layer_type="basic", embedding_size=8, depths=[1] * 4, hidden_sizes=[8, 16, 32, 64], out_indices=[1, 2, 3, 4]
    )
    config = transformers.UperNetConfig(
        backbone_config=backbone, hidden_size=8, auxiliary_in_channels=32, auxiliary_channels=8, num_labels=count
    )
    return transformers.UperNetForSemanticSegmentation(config)


def build_swin_upernet(count):
    swin = transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[1, 2, 3, 4]
    )
    return build_upernet(count, swin)


def build_block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(inplace=True))


def build_transposed(count):
    """Like ENet, it ends in a transposed convolution with no bias."""
    blocks = [build_block(3, 8, 2), build_block(8, 8, 2), build_block(8, 8, 1)]
    return nn.Sequential(*blocks, nn.ConvTranspose2d(8, count, 3, 2, 1, output_padding=1, bias=False))


class TokenSegmenter(nn.Module):
    """A transformer with a class token, and a linear classifier on its tokens."""

    def __init__(self, count):
        super().__init__()
        self.embed = nn.Conv2d(3, 16, 16, 16)
        self.blocks = nn.Sequential(*[nn.TransformerEncoderLayer(16, 2, 16, batch_first=True) for _ in range(8)])
        self.head = nn.Linear(16, count)
        self.num_classes = count

    def forward(self, images):
        patches = self.embed(images)
        tokens = self.blocks(F.pad(patches.flatten(2).mT, (0, 0, 1, 0)))
        return self.head(tokens)[:, 1:].mT.reshape(len(images), self.num_classes, *patches.shape[2:])


class DeepSupervision(nn.Module):
    """Its auxiliary head runs in training mode only, and a hidden layer is as wide as its output."""

    def __init__(self, count):
        super().__init__()
        self.down = build_block(3, 5, 2)
        self.middle = build_block(5, 8, 2)
        self.up = nn.Sequential(nn.Upsample(scale_factor=4), build_block(8, 8, 1))
        self.head = nn.Conv2d(8, count, 1)
        self.auxiliary = nn.Conv2d(8, count, 1)

    def forward(self, images):
        features = self.middle(self.down(images))
        logits = self.head(self.up(features))
        return (logits, self.auxiliary(features)) if self.training else logits


class Postprocessed(nn.Module):
    def __init__(self, function, count=5):
        super().__init__()
        self.layers = build_transposed(count)
        self.function = function

    def forward(self, images):
        return self.function(self.layers(images))


# name: (builder, classifiers, the endings of the stages' names)
MODELS = {
    "deeplabv3": (build_torchvision("deeplabv3_resnet50", aux_loss=True), ["classifier.4"], RESNET_STAGES),
    "fcn": (build_torchvision("fcn_resnet50", aux_loss=True), ["classifier.4"], RESNET_STAGES),
    "lraspp": (
        build_torchvision("lraspp_mobilenet_v3_large"),
        ["classifier.low_classifier", "classifier.high_classifier"],
        ["backbone.1", "backbone.3", "backbone.6", "backbone.16"],
    ),
    "unet": (build_smp("Unet"), ["segmentation_head.0"], RESNET_STAGES),
    "fpn": (build_smp("FPN", activation="softmax2d"), ["segmentation_head.0"], RESNET_STAGES),
    "deeplabv3plus": (
        lambda count: build_smp("DeepLabV3Plus", aux_params={"classes": count})(count),
        ["segmentation_head.0"],
        RESNET_STAGES,
    ),
    "segformer": (build_segformer, ["decode_head.classifier"], ["0", "1", "2", "3"]),
    "upernet": (build_upernet, ["decode_head.classifier"], [f"stages.{index}" for index in range(4)]),
    "transposed": (build_transposed, ["3"], ["0", "1", "2"]),
    "tokens": (TokenSegmenter, ["head"], [f"blocks.{index}" for index in (1, 3, 5, 7)]),
    "deep_supervision": (DeepSupervision, ["head"], ["down", "middle"]),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_traces_and_expands_a_model(name):
    build_model, classifiers, stages = MODELS[name]
    torch.manual_seed(0)
    model = build_model(5)
    adapter = SegmenterAdapter(model, example_images=IMAGES)
    assert all(module.training for module in model.modules())
    assert adapter.classifiers == classifiers
    assert all(map(str.endswith, adapter.stages, stages)) and len(adapter.stages) == len(stages), adapter.stages

    before = adapter.eval()(IMAGES)
    assert all(3 * stage.shape[2] == 2 * stage.shape[3] for stage in before.stages)
    layers = [model.get_submodule(classifier) for classifier in classifiers]
    weight = torch.cat([get_weight_rows(layer).flatten(1) for layer in layers], 1)
    bias = sum(torch.zeros(5) if layer.bias is None else layer.bias for layer in layers)
    logits = F.conv2d(adapter.extract_classifier_features(before.classifier_inputs), weight[..., None, None], bias)
    logits = F.interpolate(
        logits, before.logits.shape[2:], mode="bilinear", align_corners=name in ("fpn", "deeplabv3plus")
    )
    torch.testing.assert_close(logits, before.logits, atol=1e-4, rtol=1e-3)

    adapter.expand_classifier(["sheep", "goat"])
    after = adapter(IMAGES).logits
    torch.testing.assert_close(after[:, :5], before.logits, atol=1e-4, rtol=1e-3)
    assert after.shape[1] == 7 and (after[:, 5:].amax(1) <= after[:, :5].amax(1)).all()
    build_model(7).load_state_dict(model.state_dict(), strict=True)
    for module in model.modules():  # transformers installs hooks of its own
        assert "csslib" not in type(module).__module__
        assert all(hook.__module__.startswith("transformers.") for hook in module._forward_hooks.values())


def test_channels_last_and_token_stages_become_feature_maps():
    adapter = SegmenterAdapter(build_swin_upernet(3)).eval()
    stages = adapter(torch.zeros(1, 3, 128, 192)).stages
    assert len(stages) == 4 and all(3 * stage.shape[2] == 2 * stage.shape[3] for stage in stages)
    assert stages[-1].shape[1:] == (64, 4, 6)


@pytest.mark.parametrize("name", ["deeplabv3plus", "segformer", "upernet"])
@torch.no_grad()
def test_expanded_model_survives_its_library_save_and_load(name, tmp_path):
    model = MODELS[name][0](3).eval()
    original = copy.deepcopy(model)
    SegmenterAdapter(model, example_images=IMAGES).expand_classifier(["sheep"])
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).eval()
    torch.testing.assert_close(get_default_logits(loaded(IMAGES)), get_default_logits(model(IMAGES)))
    if name == "deeplabv3plus":
        assert (loaded.config["classes"], original.config["classes"]) == (4, 3)
    else:
        assert (loaded.config.id2label[3], loaded.config.label2id["sheep"]) == ("sheep", 3)
        assert original.config.num_labels == 3


@pytest.mark.parametrize("activation", [None, "sigmoid"])
@torch.no_grad()
def test_one_logit_model_keeps_its_probability(activation, tmp_path):
    model = build_smp("Unet", activation=activation)(1).eval()
    probability = model(IMAGES) if activation else model(IMAGES).sigmoid()
    adapter = SegmenterAdapter(model, example_images=IMAGES)
    torch.testing.assert_close(adapter(IMAGES).logits.softmax(1)[:, 1:], probability)
    adapter.expand_classifier(["sheep"])
    model.save_pretrained(tmp_path)
    output = smp.from_pretrained(tmp_path).eval()(IMAGES)
    torch.testing.assert_close(output, model(IMAGES))
    probabilities = output if activation else output.softmax(1)
    assert probabilities.shape[1] == 3
    torch.testing.assert_close(probabilities[:, 1:2] / probabilities[:, :2].sum(1, keepdim=True), probability)


def test_arguments_override_the_trace():
    model = Postprocessed(lambda logits: {"probabilities": logits.softmax(1)})
    adapter = SegmenterAdapter(model, ["layers.1"], ["layers.3"], lambda output: output["probabilities"].log())
    adapter.expand_classifier(["sheep"])
    output = adapter(IMAGES)
    assert [stage.shape for stage in output.stages] == [(2, 8, 16, 24)] and output.logits.shape == (2, 6, 32, 48)


def test_log_probabilities_are_accepted_as_logits():
    assert SegmenterAdapter(Postprocessed(lambda logits: logits.log_softmax(1))).classifiers == ["layers.3"]


def build_mask2former():
    backbone = build_upernet(2).config.backbone_config
    widths = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
    config = transformers.Mask2FormerConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=2, **widths)
    return transformers.Mask2FormerForUniversalSegmentation(config)


@pytest.mark.parametrize(
    ("build_model", "options", "message"),
    [
        (build_mask2former, {}, "Mask2Former's, are not supported"),
        (lambda: Postprocessed(lambda logits: logits.softmax(1)), {}, "get_logits=torch.log"),
        (lambda: Postprocessed(torch.sigmoid, 1), {}, "applies an activation"),
        (lambda: Postprocessed(nn.Sigmoid()), {}, "Multi-label"),
        (lambda: Postprocessed(nn.PixelShuffle(2), 8), {}, "one output a class"),
        (lambda: Postprocessed(lambda logits: logits.mean((2, 3))), {}, r"returned shape \(1, 5\)"),
        (lambda: build_transposed(3), {"stages": ["encoder"]}, r"got \['encoder'\]"),
        (lambda: build_transposed(3), {"example_images": torch.zeros(1, 4, 8, 8)}, r"shape \(1, 4, 8, 8\)"),
        (lambda: nn.Conv3d(1, 2, 1), {}, "has no Conv2d"),
        (lambda: "model.pt", {}, "must be a torch.nn.Module"),
    ],
)
def test_unsupported_model_raises(build_model, options, message):
    with pytest.raises(UserError, match=message):
        SegmenterAdapter(build_model(), **options)


@pytest.mark.parametrize("names", ["sheep", [], ["sheep", "sheep"], ["LABEL_0"], [3]])
def test_invalid_names_raise(names):
    with pytest.raises(UserError, match="distinct class names"):
        SegmenterAdapter(build_segformer(2), example_images=IMAGES).expand_classifier(names)


@pytest.mark.parametrize("depth", [1, 2, 5])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_network_of_one_resolution_has_no_classifier_among_its_stages(depth, is_nested):
    def build_block(*layers):
        return [nn.Sequential(*layers)] if is_nested else layers

    hidden = [layer for index in range(depth) for layer in build_block(nn.Conv2d(8 if index else 3, 8, 1), nn.ReLU())]
    adapter = SegmenterAdapter(nn.Sequential(*hidden, *build_block(nn.Conv2d(8, 3, 1))))
    adapter.expand_classifier(["sheep"])
    assert {stage.shape[1] for stage in adapter(IMAGES).stages} == {8}
