"""Every setting of every method changes the model, or is rejected with the reason."""

import pytest
import torch
from PIL import Image

import csslib
from csslib.errors import UserError
from csslib.methods import METHODS
from csslib.methods.registry import get_all_settings
from csslib.runs.files import read_tensors

OTHER_VALUES = {
    **{"seed": 1, "size": 48, "output_stride": 8, "rc": True, "recipe": "published", "max_photos": 1},
    **{"crop": 24, "loss_stride": 4, "batch_size": 3, "epochs": 1, "iterations": 1, "later_iterations": 1},
    **{"optimiser": "adamw", "lr": 0.03, "encoder_lr": 0.001, "later_lr": 0.002, "later_encoder_lr": 0.0005},
    **{"later_classifier_lr": 0.02, "freeze_statistics": False, "clip": 0.001, "keep_aspect": True},
    **{
        "kernels": (2, 2, 4),
        "pooling": "max",
        "distance": "plain",
        "kdd_tap": "after",
        "kdd_mean": "map",
        "threshold": "median",
    },
    **{"segmentation_loss": "plain", "kd_on_new": True, "exemplars": 1, "warmup": 2, "later_warmup": 1},
    **{"photo_mean": [0.1, 0.1, 0.1], "photo_std": [1.0, 1.0, 1.0]},
    **{"replay": 2, "realign": 1, "fusion": True, "balance": 0.7, "prior": 1},
    **{"anchors": 2, "weigh_old": True, "projector": 1, "margin": 0.001, "transfer": 0.5, "outside_photos": 1},
    **{"positive_weight": 2},
}
# These choose the data, the scoring or the run's scale, and have tests of their own.
ELSEWHERE = {"task", "setting", "order", "method", "preset", "holdout", "backbone", "pretrained", "scoring", "weights"}
ELSEWHERE |= {"class_statistics", "outside", "transfer_for", "tile", "photo_mean", "photo_std"}
# The shared settings are tried once for each way of training; every other method tries its own settings and weights.
TRIES_SHARED_SETTINGS = ("sgd_kdd", "joint", "ridge", "imprint")
# There, `recipe` only selects the preset, and `batch_size` only bounds the memory of a closed-form fit.
INVARIANT_SETTINGS = {"joint": ["recipe"], "imprint": ["recipe"], "ridge": ["batch_size"]}
SHARED_SETTINGS = csslib.Method.get_settings_model().model_fields.keys()
# Some terms need pixels in which the teacher sees an old class, which these settings give the tiny teacher.
SEEING_OLD_CLASSES = {"rbc": {"balance": 1}, "star": {"balance": 1}, "sppfa": {"warmup": 150}}
SEEING_OLD_CLASSES |= {"sgd_kdd": {"balance": 1}, "sgd_kdd_plus": {"balance": 1}}


def test_every_setting_is_tried():
    untried = set(csslib.Config.names("place", "machine", "folder"))
    assert set(get_all_settings()) == OTHER_VALUES.keys() | ELSEWHERE | untried


@pytest.fixture(scope="module")
def wide_images(write_dataset):
    data = write_dataset({1: (1, "disc"), 2: (2, "square"), 6: (3, "stripes")}, count=12)
    for file in data.glob("*/*.png"):
        Image.open(file).crop((0, 12, 96, 84)).save(file)
    return data


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_each_setting_changes_the_model_or_is_rejected(tiny_for, wide_images, name):
    def train_model(settings):
        run = csslib.train(**settings)
        return read_tensors(run.path / f"step_{len(run.steps) - 1}" / "model.safetensors")[0]

    short = {"iterations": 6, "later_iterations": 2, "warmup": 30, "later_warmup": 2, "realign": 2, "max_photos": 2}
    base = tiny_for(name, data=wide_images, lr=0.003, **short | SEEING_OLD_CLASSES.get(name, {}))
    baseline, config, unchanged = train_model(base), csslib.plan(**base).config, []
    specific_settings = METHODS[name].Settings.model_fields.keys() - SHARED_SETTINGS
    tried = OTHER_VALUES.keys() if name in TRIES_SHARED_SETTINGS else OTHER_VALUES.keys() & specific_settings
    tried = tried | ({"projector"} if name == "sppfa" else set())  # its plugin's setting
    changes = [{key: OTHER_VALUES[key]} for key in sorted(tried) if getattr(config, key, None) != OTHER_VALUES[key]]
    changes += [{"weights": {term: 7 * weight}} for term, weight in config.weights.items() if name != "joint"]
    for change in changes:
        try:
            other = train_model(base | change)
        except UserError as error:
            assert any(words in str(error) for words in ("no effect", "does not use", "cannot go with")), change
            continue
        if baseline.keys() == other.keys() and all(torch.equal(baseline[key], other[key]) for key in baseline):
            unchanged += change
    assert unchanged == INVARIANT_SETTINGS.get(name, [])
