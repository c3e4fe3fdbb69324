import multiprocessing
import sys
import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

import csslib
from csslib.data.loader import load_training_batches, shard_indices
from csslib.data.transforms import augment_batch, sample_crop_box
from csslib.runtime.hardware import CPU


@given(st.integers(0, 999), st.integers(40, 150))
def test_image_and_mask_get_the_same_crop(seed, width):
    torch.manual_seed(seed)
    ramp = (torch.arange(100)[:, None] + torch.arange(width))[None]
    image, labels = augment_batch(ramp.byte().expand(1, 3, -1, -1).contiguous(), ramp, 32, 32)
    assert image.shape == (1, 3, 32, 32) and (image[:, 0].long() - labels).abs().max() <= 3


def list_batches(tiny, iterations, hardware=CPU, **settings):
    plan = csslib.plan(**tiny | settings)
    return list(load_training_batches(plan.lessons[0].train, plan.config, hardware, 0, iterations))


def test_batch_depends_on_its_iteration_alone(tiny):
    torch.testing.assert_close(list_batches(tiny, range(7))[4:], list_batches(tiny, range(4, 7)))
    assert not torch.equal(list_batches(tiny, range(1))[0][0], list_batches(tiny, range(1), seed=1)[0][0])


def test_processes_share_one_global_batch(tiny):
    whole = list_batches(tiny, range(1))[0][0]
    for rank in (0, 1):
        assert torch.equal(list_batches(tiny, range(1), replace(CPU, rank=rank, processes=2))[0][0], whole[rank::2])


@given(st.integers(0, 40), st.integers(1, 4))
def test_each_image_is_scored_by_one_process(image_count, processes):
    parts = [
        shard_indices(image_count, csslib.Config(), replace(CPU, rank=rank, processes=processes))
        for rank in range(processes)
    ]
    assert sorted(index for part in parts for batch in part for index in batch) == list(range(image_count))


@given(st.integers(0, 999), st.integers(1, 900), st.integers(1, 900))
def test_crops_match_torchvision(seed, height, width):
    torch.manual_seed(seed)
    for image in ((height, width), (height, height), (height, height * 4 // 3)):
        generator = torch.Generator().set_state(torch.get_rng_state())
        box = v2.RandomResizedCrop.get_params(torch.empty(1, *image), scale=[0.5, 2], ratio=[3 / 4, 4 / 3])
        assert sample_crop_box(*image, generator) == box


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_workers_are_processes_on_linux_for_any_default_start_method(tiny):
    plan = csslib.plan(**tiny, workers=2)
    with closing(load_training_batches(plan.lessons[0].train, plan.config, CPU, 0, range(10**9))) as endless:
        next(endless)
        assert len(multiprocessing.active_children()) >= 2


def test_loader_threads_give_the_same_batches_and_shut_down(tiny, monkeypatch):
    expected, state = list_batches(tiny, range(20)), torch.get_rng_state()
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: "spawn")
    torch.testing.assert_close(list_batches(tiny, range(20), workers=3), expected)
    plan = csslib.plan(**tiny, workers=3)
    endless = load_training_batches(plan.lessons[0].train, plan.config, CPU, 0, range(10**9))
    next(endless)
    assert any(thread.name.startswith("csslib-loader") for thread in threading.enumerate())
    del endless
    assert not any(thread.name.startswith("csslib-loader") for thread in threading.enumerate())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_loader_processes_give_the_same_batches(tiny):
    torch.testing.assert_close(list_batches(tiny, range(3), workers=1), list_batches(tiny, range(3)))
