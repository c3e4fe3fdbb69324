"""The caches live as long as a run or a model references them."""

import gc
import pickle
import weakref

import pytest

import csslib
from csslib.runtime import caches


@pytest.fixture(autouse=True)
def hide_other_caches(monkeypatch):
    monkeypatch.setattr(caches, "_shared_caches", weakref.WeakValueDictionary())


def test_caches_are_shared_by_live_runs_and_models_and_freed_with_the_last(tiny_for, tmp_path):
    run = csslib.train(**tiny_for("ridge", task=None), out=tmp_path)
    assert run.caches.images.currsize > 50_000 > len(pickle.dumps(run))
    model = csslib.load(tmp_path)
    reference = weakref.ref(run.caches)
    del run
    gc.collect()
    assert model.hardware.caches is reference()
    del model
    gc.collect()
    assert reference() is None
