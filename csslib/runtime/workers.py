"""Batch prefetching in worker processes or threads, where a GPU would otherwise wait for data."""

import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from csslib.config import Config
from csslib.runtime.hardware import DeviceContext

MIN_BATCHES_FOR_WORKERS = 500  # with small images, a shorter pass does not repay starting them
pass_listeners: list[Callable[[float], None]] = []  # called with the start time of each pass that is read to its end


def load_batches(
    dataset: Any,
    batch_sampler: Iterable[Any],
    batch_count: int,
    collate: Callable[..., Any],
    config: Config,
    hardware: DeviceContext,
) -> Generator[Any]:
    """Load batches, with as many workers as `config.workers` specifies or the device benefits from.

    Args:
        dataset: A map-style data set.
        batch_sampler: The keys of each batch.
        batch_count: The length of `batch_sampler`.
        collate: Combines a list of items into a sequence whose first element has one entry an image.
        config: The run's settings.
        hardware: This process's device.

    Yields:
        `collate([dataset[key] for key in keys])` for each `keys` in `batch_sampler`.
    """
    start_time = time.monotonic()
    is_cuda = hardware.device.type == "cuda"
    worker_count = config.workers or 0
    if config.workers is None and is_cuda and (batch_count >= MIN_BATCHES_FOR_WORKERS or config.size > 256):
        worker_count = min(10, (os.process_cpu_count() or 1) // hardware.processes, batch_count // 2)
    if worker_count and not _can_fork():
        batches = _load_in_threads(lambda keys: collate([dataset[key] for key in keys]), batch_sampler, worker_count)
    else:
        batches = _load_with_data_loader(dataset, batch_sampler, collate, worker_count, pin_memory=is_cuda)
    previous_benchmark = torch.backends.cudnn.benchmark
    try:
        with closing(batches):
            for batch in batches:
                if is_cuda:  # benchmarking takes seconds for each new shape, so only large, full batches repay it
                    is_full = len(batch[0]) * hardware.processes == config.batch_size
                    torch.backends.cudnn.benchmark = config.crop > 256 and is_full
                yield batch
        for listener in pass_listeners:
            listener(start_time)
    finally:
        torch.backends.cudnn.benchmark = previous_benchmark


def _can_fork() -> bool:
    """A worker that is not forked would import the user's script again, so threads are used instead."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"


def _load_with_data_loader(
    dataset: Any, batch_sampler: Iterable[Any], collate: Callable[..., Any], worker_count: int, pin_memory: bool
) -> Generator[Any]:
    loader = DataLoader(
        dataset,
        batch_sampler=batch_sampler,
        collate_fn=collate,
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,  # the default would fix the program's start method
        pin_memory=pin_memory,
        generator=torch.Generator(),  # so that the loader does not draw from the global generator
    )
    batches = iter(loader)
    try:
        yield from batches
    finally:
        if worker_count:  # after an interrupt, a notebook's traceback would keep them alive
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _load_in_threads[Keys, Batch](
    load_batch: Callable[[Keys], Batch], batch_sampler: Iterable[Keys], worker_count: int
) -> Generator[Batch]:
    """Decoding and resizing release the GIL, so threads run them in parallel."""
    remaining = iter(batch_sampler)
    pool = ThreadPoolExecutor(worker_count, "csslib-loader", torch.set_num_threads, (1,))
    try:
        futures = deque(pool.submit(load_batch, keys) for keys in islice(remaining, 2 * worker_count))
        while futures:
            futures.extend(pool.submit(load_batch, keys) for keys in islice(remaining, 1))
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch.get_num_threads())  # the workers' 1 had become the default of new threads
