import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from csslib.model.build import build_network
from csslib.model.network import Architecture
from csslib.runtime.caches import Caches
from csslib.runtime.threads import apply_in_chunks, map_in_threads


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("count", "worker_threads"), [(2, 1), (16, 2)])
def test_workers_divide_the_threads_and_restore_the_count(threads, count, worker_threads):
    threads(count)
    assert map_in_threads(lambda item: (item, torch.get_num_threads()), range(5)) == [
        (i, worker_threads) for i in range(5)
    ]
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda item: 1 / item, range(5))
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == count


def test_workers_inherit_grad_and_autocast_modes_and_do_not_nest(threads):
    def work(_):
        product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        is_alone = map_in_threads(lambda _: threading.get_ident(), [0]) == [threading.get_ident()]
        return product.dtype, product.requires_grad, is_alone

    threads(16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert map_in_threads(work, [0]) == [(torch.bfloat16, False, True)]
    assert map_in_threads(work, [0]) == [(torch.float32, True, True)]


@pytest.mark.parametrize("head", ["ridge", "vit"])
def test_frozen_features_do_not_depend_on_the_thread_count(threads, head):
    network = build_network(Architecture(head, "vit_tiny_patch16_224", 32)).eval()
    images = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    threads(1)
    alone = apply_in_chunks(network.prefix, 1, images)
    threads(2)
    caches = Caches()
    caches.get_prefix(network, images[1:2])
    assert torch.equal(apply_in_chunks(network.prefix, 1, images), alone) and torch.equal(
        caches.get_prefix(network, images), alone
    )
