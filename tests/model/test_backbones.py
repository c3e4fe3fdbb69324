import pytest
import timm
import torch
from safetensors.torch import save_file

import csslib
from csslib.architectures.encoders import build_encoder
from csslib.data.shapes import SyntheticSample
from csslib.errors import UserError
from csslib.model.build import DINOV2_S, build_network
from csslib.model.network import Architecture, Network
from csslib.presets import architecture
from csslib.runs.files import read_json

AUGREG = "vit_tiny_patch16_224"  # its weights expect −1..1, and timm has a custom loader for their original format
RAMP = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).expand(1, 3, 16, 16)


def normalize_ramp(**settings):
    plan = csslib.plan(**settings)
    return Network(architecture(plan.config, plan.method)).normalize(RAMP)


def test_images_are_normalized_as_the_weights_expect():
    torch.testing.assert_close(normalize_ramp(backbone=AUGREG), RAMP / 127.5 - 1)
    torch.testing.assert_close(normalize_ramp(backbone=AUGREG, photo_mean="0,0,0", photo_std="1,1,1"), RAMP / 255)


def test_imagenet_statistics_are_exact_and_are_the_default():
    red, green, blue = RAMP.float().unbind(1)
    expected = torch.stack([(red - 123.675) / 58.395, (green - 116.28) / 57.12, (blue - 103.53) / 57.375], 1)
    for backbone in (DINOV2_S, "resnet18", "tiny"):
        assert torch.equal(normalize_ramp(backbone=backbone), expected)
    assert torch.equal(Network(Architecture("ridge", AUGREG, 224)).normalize(RAMP), expected)


def test_extend_inherits_the_recorded_statistics(tiny_for, write_dataset, tmp_path):
    run = csslib.train(**tiny_for("ridge", task=None), photo_mean="0,0,0", out=tmp_path / "run")
    extended = csslib.extend(run, write_dataset({5: (1, "cross")}, 5), tmp_path / "extended")
    assert read_json(extended.path / "config.json")["settings"]["photo_mean"] == [0, 0, 0]
    assert extended.model().network.architecture.mean == (0, 0, 0)


@pytest.mark.parametrize(
    ("backbone", "url"),
    [
        (AUGREG, "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k/resolve/main/model.safetensors"),
        ("resnet26", "timm/resnet26.bt_in1k/resolve/main/model.safetensors"),
    ],
)
def test_a_failed_load_names_the_file_to_download(tmp_path, backbone, url):
    with pytest.raises(UserError, match=f"Download https://huggingface.co/{url} and give its path as `pretrained`"):
        build_encoder(backbone, 64, 16, str(tmp_path / "missing.safetensors"))


@pytest.mark.parametrize(
    ("backbone", "prefix"),
    [(AUGREG, ""), (AUGREG, "backbone."), ("test_resnet", "encoder."), ("test_convnext", "module.model.encoder.")],
)
def test_a_checkpoint_loads_under_any_key_prefix(tmp_path, backbone, prefix):
    weights = {key: torch.full_like(value, 7) for key, value in timm.create_model(backbone).state_dict().items()}
    checkpoint = {prefix + key: value for key, value in weights.items()}
    save_file(checkpoint | {"decoder.weight": torch.zeros(1)}, tmp_path / "flat.safetensors")
    torch.save({"epoch": 3, "model_state_dict": checkpoint}, tmp_path / "nested.pt")
    for name in ("flat.safetensors", "nested.pt"):
        encoder = build_encoder(backbone, 64, 16, str(tmp_path / name))
        assert all(torch.allclose(parameter, torch.tensor(7.0)) for parameter in encoder.parameters())


@pytest.mark.parametrize("backbone", [AUGREG, "test_resnet", "test_convnext"])
def test_an_incomplete_or_ambiguous_checkpoint_is_an_error(tmp_path, backbone):
    weights = timm.create_model(backbone).state_dict()
    omitted = list(weights)[6]
    for checkpoint, message in (
        ({key: value for key, value in weights.items() if key != omitted}, "lacks 1 of"),
        ({"unrelated.weight": torch.zeros(1)}, "lacks"),
        ({"student": weights, "teacher": weights}, "'student.', 'teacher.'"),
    ):
        torch.save(checkpoint, tmp_path / "weights.pt")
        with pytest.raises(UserError, match=message):
            build_encoder(backbone, 64, 16, str(tmp_path / "weights.pt"))


def test_cached_weights_load_without_a_request(tmp_path, monkeypatch):
    repository = tmp_path / f"models--{timm.get_pretrained_cfg('test_resnet').hf_hub_id.replace('/', '--')}"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    source = timm.create_model("test_resnet")
    save_file(source.state_dict(), snapshot / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *_, **__: pytest.fail("a request was made"))
    assert torch.equal(
        build_encoder("test_resnet", 64, 16, True).stages[0][0].conv1.weight, source.layer1[0].conv1.weight
    )


@pytest.mark.parametrize(
    "backbone",
    [
        AUGREG,
        "vit_small_patch16_dinov3",
        "vit_pe_spatial_tiny_patch16_512",
        "vit_small_patch16_rope_mixed_ape_224",
        "vit_relpos_small_patch16_224",
        "vit_srelpos_small_patch16_224",
    ],
)
def test_a_transformer_split_at_its_frozen_blocks_equals_timm(backbone):
    network = build_network(Architecture("vit", backbone, 48)).eval()
    images = torch.randint(256, (2, 3, 48, 48), dtype=torch.uint8)
    vit = network.encoder.vit
    with torch.no_grad():
        for name, parameter in vit.named_parameters():
            if "gamma" in name:  # layer scales start near 0, which would hide the blocks
                parameter.fill_(1)
        expected = vit.forward_intermediates(network.normalize(images), indices=4, norm=True, intermediates_only=True)
    torch.testing.assert_close(network.features(images)[:4], expected)


@pytest.mark.parametrize("output_stride", [8, 16, 32])
@pytest.mark.parametrize("backbone", ["convnext_atto", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224"])
def test_any_backbone_gives_features_at_the_output_stride(backbone, output_stride):
    with torch.device("meta"):
        encoder = build_encoder(backbone, 128, output_stride, False)
        maps = encoder(torch.empty(2, 3, 128, 128))
    assert [features.shape[1] for features in maps] == encoder.channels
    assert [features.shape[2] for features in maps] == [32, 16, 8, 128 // output_stride]


def test_an_input_size_that_the_backbone_rejects_is_a_user_error():
    with torch.device("meta"), pytest.raises(UserError, match="192×192.*256"):
        build_encoder("bat_resnext26ts", 256, 16, False)(torch.empty(2, 3, 192, 192))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "backbone", "crop"),
    [
        ("sgd_kdd", "swin_tiny_patch4_window7_224", 32),  # a crop other than the only size that it accepts
        ("rcil", "mobilenetv3_small_050", 64),
        ("ridge", "convnext_atto", 64),
        ("sgd_kdd", "vit_small_patch16_dinov3", 0),
    ],
)
def test_other_backbones_train_and_reload(tiny_for, tmp_path, method, backbone, crop):
    settings = tiny_for(method, backbone=backbone, pretrained=False, size=64, crop=crop, iterations=2)
    run = csslib.train(**settings, last_step=1, out=tmp_path / "run")
    result = csslib.evaluate(run, settings["data"], precision="float32")
    assert len(run.steps) == 2 and result["iou"] == run.steps[1]["iou"]
    assert csslib.load(run).predict(SyntheticSample("a").photo()).shape == (96, 96)
