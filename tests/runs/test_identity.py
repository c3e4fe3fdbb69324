"""A run is loaded only if training it again would give the same."""

import functools
import sys
import threading
from types import ModuleType

import pytest
import torch

import csslib
from csslib import presets
from csslib.errors import UserError
from csslib.losses import distance, pixelwise
from csslib.methods import METHODS
from csslib.runs import library_code, migration, records
from csslib.runs.method_code import compute_method_digest
from csslib.runs.records import build_plan_manifest

CELL = """
import functools, torch, torch.nn.functional as F, csslib, helpers
CONSTANT, TABLE, NAMES = {constant}, torch.tensor([{tensor}]), {{"a", "b"}}  # {comment}
UNRELATED = {unrelated}

@functools.cache
def cached():
    return {cached}

@torch.no_grad()
def helper(x, power={default}, *, scale={keyword}):
    return F.relu(x) ** power * scale * {helper}

class Options:
    def __init__(self):
        self.rate = {instance}

def make(weight):
    class Mine(csslib.Method):
        layers, options, bound = [{listed}], Options(), functools.partial(helper, power={partial})

        class Settings(csslib.Config):
            width: int = {setting}

        @property
        def strength(self):
            return {property}

        def loss(self, student, teacher, labels):
            terms = [weight * CONSTANT * TABLE * cached() * helpers.FACTOR * len(NAMES) for _ in self.layers]
            return super().loss(student, teacher, labels) | {{"mine": helper(sum(terms)).sum()}}
    return Mine

Mine = make({closure})
"""
PARTS = "constant tensor cached default keyword helper instance listed partial property closure module setting".split()  # noqa: SIM905


@pytest.fixture
def define(monkeypatch):
    """Runs the cell as a notebook would, with 2 in place of 1 for one of its parts."""

    def define(edited=None):
        values = {name: 2 if name == edited else 1 for name in (*PARTS, "comment", "unrelated")}
        helpers, namespace = ModuleType("helpers"), {"__name__": "__main__"}
        helpers.FACTOR = values["module"]
        monkeypatch.setitem(sys.modules, "helpers", helpers)
        exec(CELL.format(**values), namespace)
        return namespace["Mine"]

    return define


@pytest.mark.parametrize("edited", [*PARTS, "comment", "unrelated"])
def test_method_digest_changes_only_with_relevant_edits(define, edited):
    assert (compute_method_digest(define(edited)) != compute_method_digest(define())) == (edited in PARTS)


def test_edited_method_trains_again_from_the_shared_step_0(tiny, define, tmp_path, trained_steps, caplog):
    train = functools.partial(csslib.train, **tiny, seed=17, last_step=1)
    runs = [train(method=define(edited)) for edited in (None, "closure", "comment")]
    assert [run.losses.mine.max() for run in runs] == [2, 4, 2] and trained_steps == [0, 1, 1]
    assert caplog.text.count("Loaded") == 1
    train(method=define(), out=tmp_path)
    with pytest.raises(UserError, match="the method's code, or a value that it uses, differs.*overwrite=True"):
        train(method=define("constant"), out=tmp_path)


def test_untrackable_method_has_a_unique_digest(tmp_path):
    class Reads(csslib.Method):
        def weights(self, step):
            return {"segmentation": float((tmp_path / "weight").read_text())}

    class Holds(csslib.Method):
        lock = threading.Lock()

    assert all(compute_method_digest(cls) != compute_method_digest(cls) for cls in (Reads, Holds))


@pytest.mark.parametrize("change", ["rewritten", "renamed", "moved"])
def test_method_digest_survives_changes_to_the_csslib_function_that_it_calls(monkeypatch, request, change):
    def compute_digest(function):
        migration._index_original_names.cache_clear()
        namespace = {"__name__": "__main__", "csslib": csslib, "cross_entropy": function}
        exec("class Mine(csslib.Method):\n    loss = lambda self, *inputs: cross_entropy(*inputs)", namespace)
        return compute_method_digest(namespace["Mine"])

    def replacement(*inputs):
        return 0

    request.addfinalizer(migration._index_original_names.cache_clear)
    expected = compute_digest(pixelwise.cross_entropy)
    assert compute_digest(pixelwise.distillation) != expected
    replacement.__module__ = pixelwise.__name__ if change == "rewritten" else "csslib.losses.elsewhere"
    replacement.__qualname__ = "compute_cross_entropy" if change == "renamed" else "cross_entropy"
    if change == "moved":
        monkeypatch.delattr(pixelwise, "cross_entropy")
    else:
        monkeypatch.setattr(pixelwise, "cross_entropy", replacement)
    assert compute_digest(replacement) == expected


def test_renamed_function_without_an_alias_keeps_its_original_name():
    assert migration.find_original_name(distance.compute_l2) == ("csslib.losses.distance", "plain")


def test_library_digest_starts_from_existing_modules():
    assert set(library_code.ROOT_MODULES) <= library_code.MODULE_FILES.keys()


def test_replaced_pretrained_file_is_another_run(tiny, tmp_path):
    keys, file = [], tmp_path / "weights.pt"
    for value in (0, 1, 1):
        torch.save({"weight": torch.tensor(value)}, file)
        plan = csslib.plan(**tiny, backbone="resnet18", pretrained=file)
        keys.append((records.compute_cache_key(build_plan_manifest(plan)), plan.build_first_step_identity()))
    assert keys[1] == keys[2] and keys[0][0] != keys[1][0] and keys[0][1] != keys[1][1]


@pytest.mark.parametrize(
    ("module", "added", "changed"),
    [
        ("methods.plop", b"# a comment", []),
        ("viz.charts", b"X = 1", []),
        ("methods.sgd_kdd", b"X = 1", ["sgd_kdd"]),
        ("methods.plop", b"X = 1", ["plop"]),
        ("step_training", b"X = 1", ["finetune", "plop", "sgd_kdd"]),
    ],
)
def test_library_digest_follows_the_code_that_the_method_uses(monkeypatch, module, added, changed):
    before = {name: library_code.compute_library_digest(METHODS[name]) for name in ("finetune", "plop", "sgd_kdd")}
    monkeypatch.setitem(
        library_code.SOURCES_AT_IMPORT, f"csslib.{module}", library_code.SOURCES_AT_IMPORT[f"csslib.{module}"] + added
    )
    actual = [name for name in before if library_code.compute_library_digest(METHODS[name]) != before[name]]
    assert (
        set(changed) <= set(actual)
        and ("finetune" in actual) == ("finetune" in changed)
        and bool(actual) == bool(changed)
    )


@pytest.mark.parametrize("change", ["default", "code"])
def test_after_an_upgrade_the_cache_retrains_and_out_resumes(tiny, tmp_path, monkeypatch, change):
    cached, begun = (csslib.train(**tiny, last_step=0, out=out) for out in (None, tmp_path))
    if change == "default":
        monkeypatch.setitem(presets.PRESETS["demo"], "lr", 0.05)
    else:
        monkeypatch.setattr(records, "compute_library_digest", lambda method: "newer")
    again = csslib.train(**tiny, last_step=0)
    assert again.path != cached.path and again.record["library"] == build_plan_manifest(csslib.plan(**tiny))["library"]
    run = csslib.train(**tiny, out=tmp_path)
    assert run.finished and run.steps[0] == begun.steps[0] and run.settings["lr"] == begun.settings["lr"]


@pytest.mark.parametrize("given", [{"lr": 0.03}, {"weights": {"kd": 1}}, {"method": "mib"}], ids=str)
def test_omitting_an_original_setting_is_another_run(tiny, tmp_path, given):
    csslib.train(**tiny | given, last_step=0, out=tmp_path)
    with pytest.raises(UserError, match="holds another run"):
        csslib.train(**tiny, last_step=0, out=tmp_path)


def test_overwrite_deletes_only_the_files_of_the_run(tiny_for, tmp_path, snapshot):
    out, train = tmp_path / "run", functools.partial(csslib.train, **tiny_for("ridge", task=None), overwrite=True)
    csslib.train(**tiny_for("ridge"), out=out)
    user_files = [out / "notes.txt", out / "step_1" / "plot.png", tmp_path / "other" / "config.json"]
    (tmp_path / "other").mkdir()
    for file in user_files:
        file.write_text('{"format": 1}')
    with pytest.raises(UserError, match="cannot be overwritten"):
        csslib.train(**tiny_for("ridge"), base=out, out=out, overwrite=True)
    with pytest.raises(UserError, match="not written by csslib"):
        train(out=tmp_path / "other")
    (out / "config.json").write_text("damaged")
    assert len(train(out=out).steps) == len(csslib.open_run(out).steps) == 1
    assert [file.read_text() for file in user_files] == ['{"format": 1}'] * 3
    assert not (out / "step_2").exists() and list((out / "step_1").iterdir()) == [user_files[1]]


def test_outside_images_count_by_content(tiny_for, write_dataset, tmp_path):
    images = write_dataset({1: (1, "disc")}, 3, seed="b") / "images"
    train = functools.partial(csslib.train, **tiny_for("recall") | {"outside": images}, last_step=0, out=tmp_path)
    train()
    next(images.iterdir()).unlink()
    with pytest.raises(csslib.UserError, match="`outside` images differ"):
        train()
