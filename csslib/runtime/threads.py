"""Process several images concurrently on a CPU: one image's matrices are too small to use all of torch's threads."""

import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

MAX_WORKERS = 8  # about a batch; with more threads than this, each worker uses several
_thread_state = threading.local()


def map_in_threads[Result](function: Callable[..., Result], *iterables: Iterable[object]) -> list[Result]:
    """Return `list(map(function, *iterables))`, computed by workers that divide torch's threads among them.

    Workers inherit the caller's autograd and autocast modes. Their thread count does not depend on the number of
    items, so the results do not either, bit for bit.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1 or hasattr(_thread_state, "is_worker"):
        return list(map(function, *iterables))
    grad_enabled = torch.is_grad_enabled()
    autocast_mode = (torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))

    def call_function(*arguments: object) -> Result:
        with torch.set_grad_enabled(grad_enabled), torch.autocast("cpu", *autocast_mode):
            return function(*arguments)

    worker_threads = math.ceil(thread_count / MAX_WORKERS)
    try:
        with ThreadPoolExecutor(
            thread_count // worker_threads, "csslib-image", _init_worker, (worker_threads,)
        ) as pool:
            return list(pool.map(call_function, *iterables))
    finally:
        torch.set_num_threads(thread_count)  # the workers' count had become the default of new threads


def apply_in_chunks(function: Callable[..., Tensor], chunk_size: int, *batches: Tensor) -> Tensor:
    """Return `function(*batches)`. A CPU computes it `chunk_size` images at a time, which fit in its cache."""
    if torch.compiler.is_exporting() or not batches[0].is_cpu or len(batches[0]) <= chunk_size:
        return function(*batches)
    return torch.cat(map_in_threads(function, *(batch.split(chunk_size) for batch in batches)))


def _init_worker(thread_count: int) -> None:
    _thread_state.is_worker = True
    torch.get_num_threads()  # a thread's first call resets its count to the default
    torch.set_num_threads(thread_count)
