import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

import csslib
from csslib.data.shapes import SyntheticSample
from csslib.errors import UserError

NAMES = ["background", "object"]
SCENES = [SyntheticSample(f"torch{i}") for i in range(8)]
IMAGES = torch.stack([torch.from_numpy(np.array(scene.photo())).permute(2, 0, 1) for scene in SCENES])
MASKS = torch.stack([torch.from_numpy(scene.mask() > 0).long() for scene in SCENES])
MASKS[:, 0] = 255


class Transformed(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return self.transform(IMAGES[index], MASKS[index])


def make_pair(transform=lambda *item: item):
    return Subset(Transformed(transform), range(6)), Subset(Transformed(transform), range(6, 8))


@pytest.mark.parametrize("method", ["ridge", "finetune"])
def test_training_equals_that_on_a_directory_and_resumes(method, tiny_for, tmp_path):
    for index, scene in enumerate(SCENES):
        for part, image in (("images", scene.photo()), ("masks", Image.fromarray(MASKS[index].byte().numpy()))):
            directory = tmp_path / "data" / ("train" if index < 6 else "val") / part
            directory.mkdir(parents=True, exist_ok=True)
            image.save(directory / f"{index}.png")
    settings = tiny_for(method, task=None, class_names=NAMES, data=tmp_path / "data")
    expected = csslib.train(**settings, out=tmp_path / "directory")
    run = csslib.train(**settings | {"data": make_pair()}, out=tmp_path / "run")
    assert run.steps[0]["iou"] == expected.steps[0]["iou"] and run.steps[0]["val_images"] == 2
    assert csslib.train(**settings | {"data": make_pair()}, out=tmp_path / "run").steps == run.steps
    assert csslib.evaluate(run, tmp_path / "data", class_names=NAMES, precision="float32")["iou"] == run.steps[0]["iou"]
    with pytest.raises(UserError, match="holds another run"):
        csslib.train(**settings | {"data": make_pair(lambda image, mask: (image // 2, mask))}, out=tmp_path / "run")


@pytest.mark.parametrize(
    "transform",
    [
        lambda image, mask: (image / 255, mask[None].float()),
        lambda image, mask: (image.permute(1, 2, 0).numpy(), mask.where(mask != 255, -100).numpy()),
        lambda image, mask: (Image.fromarray(image.permute(1, 2, 0).numpy()), Image.fromarray(mask.byte().numpy())),
        lambda image, mask: {"image": image, "mask": mask, "path": "a.png"},
    ],
    ids=["float", "numpy", "pil", "mapping"],
)
def test_every_item_format_gives_the_same_dataset(transform):
    expected, actual = (csslib.plan(data=pair, class_names=NAMES) for pair in (make_pair(), make_pair(transform)))
    assert actual.dataset.fingerprint == expected.dataset.fingerprint and actual.config.method == "ridge"
    assert (actual.dataset.background, actual.dataset.train[0].mask()[0, 0]) == (0, -1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": TensorDataset(IMAGES, MASKS)}, "pair .* got TensorDataset"),
        ({"data": [DataLoader(TensorDataset(IMAGES, MASKS))] * 2}, "got DataLoader, DataLoader"),
        ({"data": (IMAGES, MASKS)}, "got Tensor, Tensor"),
        ({"data": (make_pair()[0], [])}, "val Dataset is empty"),
        ({"data": make_pair(lambda image, mask: image)}, r"train\[0\] must be \(image, mask\)"),
        ({"data": make_pair(lambda image, mask: (image, 3))}, "mask of train.* got int"),
        ({"data": make_pair(lambda image, mask: (mask, image))}, r"H×W class ids.*\(3, 96, 96\)"),
        ({"data": make_pair(lambda image, mask: (image[:, :50], mask))}, r"size \(96, 96\).*\(3, 50, 96\)"),
        ({"data": make_pair(lambda image, mask: (image / 128 - 1, mask))}, "Leave normalization out"),
        ({"data": make_pair(lambda image, mask: (image, mask / 255))}, "ToTensor"),
        ({"data": make_pair(lambda image, mask: (image, mask * 7))}, r"holds \[7, 1785\]"),
        ({"data": make_pair(lambda image, mask: (image, mask * 0))}, "no training mask holds a class"),
        ({"data": make_pair(lambda image, mask: (torch.rand(image.shape), mask))}, "random transforms"),
        ({"class_names": None}, "need class_names"),
        ({"background": "sky"}, "background='sky'"),
        ({"images": "a"}, "images applies to directories"),
        ({"processes": 2}, "torchrun"),
    ],
)
def test_invalid_input_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        csslib.plan(**{"data": make_pair(), "class_names": NAMES} | settings)
