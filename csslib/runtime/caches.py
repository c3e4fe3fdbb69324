"""Bounded caches of decoded images and frozen features, reused between epochs, steps and runs."""

import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils.data import get_worker_info

from csslib.runtime.threads import map_in_threads

if TYPE_CHECKING:
    from csslib.model.network import Network

GIB = 2**30
IMAGE_CACHE_BYTES = 2 * GIB
PREFIX_CACHE_BYTES = 3 * GIB
_LOCK = threading.Lock()  # loader threads share the caches
_shared_caches: WeakValueDictionary[str, "Caches"] = WeakValueDictionary()
_fingerprints: WeakKeyDictionary["Network", dict[str, bytes]] = WeakKeyDictionary()


class TensorCache(LRUCache[Hashable, Sequence[Tensor]]):
    """A least-recently-used cache of lists of tensors, of at most `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes, lambda tensors: sum(tensor.nbytes for tensor in tensors))

    def get_or_compute(self, key: Hashable, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Return `compute()`, cached under `key`. Loader processes store nothing, since each has its own copy."""
        with _LOCK:
            if key in self:
                return self[key]
        tensors = compute()
        if get_worker_info() is None and self.getsizeof(tensors) <= self.maxsize:
            with _LOCK:
                self[key] = tensors
        return tensors

    def map_images(
        self,
        function: Callable[[Tensor], Sequence[Tensor]],
        images: Tensor,
        function_key: Hashable,
        concurrent: bool = False,
    ) -> list[Tensor]:
        """Return `function(images)`, computed only for the images whose pixels are not in the cache.

        Args:
            function: Maps a batch of images to tensors whose first dimension is the batch.
            images: B×3×H×W. On a GPU nothing is cached, since reading them back takes longer than `function`.
            function_key: Identifies `function`.
            concurrent: Whether to compute several images at once, in threads.
        """
        if not images.is_cpu:
            return list(function(images))
        keys = [(function_key, _hash_tensor(image)) for image in images.split(1)]

        def get_result(key: Hashable, image: Tensor) -> Sequence[Tensor]:
            return self.get_or_compute(key, lambda: function(image))

        if concurrent and not all(key in self for key in keys):
            results = map_in_threads(get_result, keys, images.split(1))
        else:
            results = list(map(get_result, keys, images.split(1)))
        with torch.autocast("cpu", enabled=False):  # autocast refuses to concatenate float16 tensors
            return [torch.cat(tensors) for tensors in zip(*results, strict=True)]


class Caches:
    """The caches of a run or a model. They are freed with the last object that references them.

    Attributes:
        images: Decoded and downsampled images, with their masks.
        prefixes: The output of a network's frozen prefix for each image.
    """

    def __init__(self) -> None:
        self.images = TensorCache(IMAGE_CACHE_BYTES)
        self.prefixes = TensorCache(PREFIX_CACHE_BYTES)

    def get_prefix(self, network: "Network", images: Tensor) -> Tensor | None:
        """Return `network.prefix(images)`, shared by all networks with that prefix, or None if it has none."""
        if not network.has_frozen_prefix:
            return None
        key = compute_fingerprint(network, "prefix") if images.is_cpu else None
        return self.prefixes.map_images(lambda batch: [network.prefix(batch)], images, key, concurrent=True)[0]

    def __reduce__(self) -> tuple[Callable[[], "Caches"], tuple[()]]:
        """Never pickle or copy the contents."""
        return get_shared_caches, ()


def get_shared_caches() -> Caches:
    """Return the caches that a live run or model already owns, or else new ones. Keep a reference to keep them."""
    with _LOCK:
        return _shared_caches.setdefault("caches", Caches())


def compute_fingerprint(network: "Network", method_name: str) -> bytes:
    """Identify the frozen method `method_name` of `network` on the CPU, by its output for a fixed random image.

    Unlike a hash of the weights, this also covers the precision and the input normalization.
    """
    fingerprints = _fingerprints.setdefault(network, {})
    if method_name not in fingerprints:
        size = network.architecture.size
        noise = torch.randint(256, (1, 3, size, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        fingerprints[method_name] = _hash_tensor(getattr(network, method_name)(noise).float())
    return fingerprints[method_name]


def _hash_tensor(tensor: Tensor) -> bytes:
    values = tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor  # images are channels-last
    return hashlib.sha256(values.contiguous().numpy().data).digest()
