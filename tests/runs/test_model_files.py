import pickle
import shutil
from pathlib import Path

import pytest
import torch

import csslib
from csslib.errors import UserError
from csslib.model.build import build_network
from csslib.model.network import Architecture, ClassMap
from csslib.runs.files import read_json, read_tensors, write_tensors
from csslib.runs.serialization import load_step, save_step

CLASSES = ClassMap((0,), ("background",), 1)


@pytest.mark.parametrize(("head", "backbone"), [("deeplab", "tiny"), ("vit", "vit_tiny_patch16_224")])
def test_network_loads_completely_without_initialization(tmp_path, head, backbone):
    network = build_network(Architecture(head, backbone, 32, rc=head == "deeplab")).eval()
    save_step(tmp_path, 0, network, CLASSES, {})
    images = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    torch.testing.assert_close(load_step(tmp_path, 0)[0](images).logits, network(images).logits)


def test_run_from_a_gpu_opens_on_a_cpu(tiny, trained, tmp_path, rewrite_record):
    copy = shutil.copytree(trained.path, tmp_path / "run")
    manifest = read_json(copy / "config.json")
    manifest["settings"] |= {"device": "cuda", "compile": True, "processes": 8}
    rewrite_record(copy, manifest)
    assert csslib.evaluate(copy, tiny["data"], precision="float32")["iou"] == trained.steps[-1]["iou"]


def test_newer_format_missing_step_and_training_setting_are_rejected(trained, tmp_path):
    (tmp_path / "config.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        csslib.open_run(tmp_path)
    with pytest.raises(UserError, match="steps 0 to 2, not 3"):
        csslib.load(trained, step=3)
    with pytest.raises(UserError, match="does not take 'size'"):
        csslib.load(trained, size=64)


def test_loading_an_untrusted_file_executes_no_code(trained, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    file = tmp_path / "model.safetensors"
    file.write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="damaged"):
        csslib.load(file)
    assert not (tmp_path / "ran").exists()
    tensors, metadata = read_tensors(trained.path / "step_0" / "model.safetensors")
    for change in ({"backbone": f"local-dir:{tmp_path}"}, {"head": "os.system"}, {"size": 10**6}):
        write_tensors(file, tensors, outputs=metadata["outputs"], architecture=metadata["architecture"] | change)
        with pytest.raises(UserError):
            csslib.load(file)
