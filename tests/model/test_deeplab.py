import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from csslib.architectures.encoders import build_encoder
from csslib.architectures.representation_compensation import RCModule
from csslib.model.build import build_network
from csslib.model.network import Architecture
from csslib.model.upsampling import upsample

IMAGES = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def build_perturbed_network(backbone="tiny", rc=False):
    """Its BatchNorm statistics and weights differ from the initial ones."""
    torch.manual_seed(0)
    network = build_network(Architecture("deeplab", backbone, 64, 16, rc))
    network.grow(3)
    for parameter in network.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    network.train()(IMAGES)
    return network.eval().requires_grad_(False)


def test_the_paper_network_has_the_reference_parameter_count():
    with torch.device("meta"):
        network = build_network(Architecture("deeplab", "resnet101", 512))
        network.grow(20)
        stages = network.encoder(torch.empty(2, 3, 512, 512))
    assert sum(parameter.numel() for parameter in network.parameters()) == 58_040_661
    assert [tuple(stage.shape[1:3]) for stage in stages] == [(256, 128), (512, 64), (1024, 32), (2048, 32)]
    assert [branch[0].dilation[0] for branch in network.decoder.branches] == [1, 6, 12, 18]


@pytest.mark.parametrize("stride", [8, 16])
def test_feature_maps_equal_timm_before_the_relu_and_weights_load_from_a_file(tmp_path, stride):
    source = timm.create_model("resnet18", output_stride=stride, zero_init_last=False).eval()
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    encoder = build_encoder("resnet18", 64, stride, str(tmp_path / "weights.safetensors")).eval()
    inputs = torch.randn(1, 3, 64, 64)
    for features, activated in zip(
        encoder(inputs), source.forward_intermediates(inputs, indices=4, intermediates_only=True), strict=True
    ):
        assert features.min() < 0
        torch.testing.assert_close(features.relu(), activated)


def test_mib_initialization_shares_the_background_and_keeps_the_old_classes():
    network = build_perturbed_network()
    before = network(IMAGES).logits.softmax(1)
    network.grow(2)
    network.share_background(2)
    after = network(IMAGES).logits.softmax(1)
    torch.testing.assert_close(after[:, 1:4], before[:, 1:])
    torch.testing.assert_close(after[:, [0, 4, 5]], before[:, [0, 0, 0]] / 3)


@pytest.mark.parametrize(
    ("backbone", "rc"), [("tiny", False), ("tiny", True), ("resnet26", True), ("test_efficientnet", True)]
)
def test_folding_for_inference_changes_nothing(backbone, rc):
    network = build_perturbed_network(backbone, rc)
    folded = network.for_inference()
    assert not any(isinstance(module, RCModule) for module in folded.modules())
    torch.testing.assert_close(folded(IMAGES).logits, network(IMAGES).logits, atol=1e-3, rtol=1e-3)


def test_consolidating_puts_the_whole_module_into_its_frozen_branch():
    network = build_perturbed_network(rc=True).requires_grad_(True)
    module = network.decoder.branches[1]
    inputs = torch.randn(2, 64, 4, 4)
    before = module(inputs)
    network.consolidate()
    network.start_training(freeze_statistics=False)
    torch.testing.assert_close(module.past(inputs), before, atol=1e-5, rtol=1e-4)
    assert not module.past[0].weight.requires_grad and module.present[1].training


def test_upsampling_is_bilinear():
    logits = torch.randn(2, 3, 5, 7)
    torch.testing.assert_close(upsample(logits, (33, 20)), F.interpolate(logits, (33, 20), mode="bilinear"))
