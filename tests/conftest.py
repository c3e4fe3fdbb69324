import itertools
import logging
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

import csslib
from csslib import protocol
from csslib.data.shapes import SyntheticSample
from csslib.methods.registry import find_method
from csslib.runs.files import compute_file_checksum, read_json, write_json

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("CSSLIB_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set CSSLIB_DATA to a directory of real labeled images")
    return Path(directory)


@pytest.fixture(scope="session", autouse=True)
def set_runs_directory(tmp_path_factory):
    """Keep runs out of the user's cache. `make test` names the one that the notebooks have filled."""
    os.environ.setdefault("CSSLIB_RUNS", str(tmp_path_factory.mktemp("runs")))


@pytest.fixture(scope="session", autouse=True)
def hide_apple_gpu():
    """Many tests expect the CPU's exact results, and hosted Macs report a GPU that they cannot use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.backends.mps.is_available", lambda: False)
        yield


@pytest.fixture(scope="session")
def write_dataset(tmp_path_factory):
    """Writes generated samples as a data directory. `classes` is {shape id: (class id, name)}; others get `rest`."""

    def write(classes, count=20, rest=(0, "background"), seed="a"):
        root = tmp_path_factory.mktemp("folder")
        scenes = (SyntheticSample(f"{seed}{i}") for i in itertools.count())
        table = np.full(9, rest[0], np.uint16)
        table[list(classes)] = [class_id for class_id, _ in classes.values()]
        (root / "images").mkdir()
        (root / "masks").mkdir()
        for scene in itertools.islice((s for s in scenes if classes.keys() & s.pixels.keys()), count):
            scene.photo().save(root / "images" / f"{scene.name}.png")
            Image.fromarray(table[scene.mask()]).save(root / "masks" / f"{scene.name}.png")
        named = [row for row in (rest, *classes.values()) if row[1]]
        (root / "classes.csv").write_text("id,name\n" + "".join(f"{i},{name}\n" for i, name in named), encoding="utf-8")
        return root

    return write


@pytest.fixture(scope="session")
def tiny(write_dataset):
    """Settings for a three-step run that takes about a second."""
    data = write_dataset({1: (1, "disc"), 2: (2, "square"), 3: (3, "triangle"), 6: (4, "stripes")})
    scale = {"preset": "demo", "size": 32, "crop": 32, "batch_size": 4, "iterations": 4, "later_warmup": 4}
    return {"data": str(data), "task": "2-1", "precision": "float32", **scale}


@pytest.fixture(scope="session")
def tiny_for(tiny):
    """`tiny` with a method and some changes, without the settings that such a run does not use."""

    def settings(method="sgd_kdd", **changes):
        merged = tiny | {"method": method} | changes
        cls = find_method(method)[1]
        later = [] if merged["task"] else cls.get_settings_model().names("later")
        return {name: value for name, value in merged.items() if name in cls.get_used_settings() and name not in later}

    return settings


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """A finished run that has learned a little. Tests must not change it."""
    return csslib.train(
        **tiny | {"iterations": 60, "later_iterations": 4}, out=tmp_path_factory.mktemp("trained") / "run"
    )


@pytest.fixture(scope="session")
def uninterrupted(tiny, tmp_path_factory):
    """The run of `tiny`, for comparison with one that was stopped and resumed. Tests must not change it."""
    return csslib.train(**tiny, out=tmp_path_factory.mktemp("uninterrupted") / "run")


@pytest.fixture(scope="session")
def flags():
    return lambda settings: [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


@pytest.fixture(scope="session")
def snapshot():
    """Every file under a directory, with its bytes."""
    return lambda directory: {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.fixture(scope="session")
def rewrite_record():
    """Replaces a run's config.json, as if csslib had written it so."""

    def rewrite(directory, manifest):
        write_json(directory / "config.json", manifest)
        results = read_json(directory / "results.json")
        results["checksums"]["config.json"] = compute_file_checksum(directory / "config.json")
        write_json(directory / "results.json", results)

    return rewrite


@pytest.fixture
def caplog(caplog):
    """pytest's `caplog`, which also receives csslib's INFO messages."""
    caplog.set_level(logging.INFO, "csslib")
    return caplog


@pytest.fixture
def trained_steps(monkeypatch):
    """The index of each step that is trained during the test."""
    indices = []
    train_step = protocol.train_step
    monkeypatch.setattr(protocol, "train_step", lambda index, *rest: indices.append(index) or train_step(index, *rest))
    return indices
