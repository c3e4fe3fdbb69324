"""`ridge` with images side by side, and one after another on all threads: python tests/benchmarks/threads.py"""

import time
from contextlib import nullcontext
from unittest.mock import patch

import torch

from csslib.model.build import DINOV2_S, build_network
from csslib.model.network import Architecture

PHOTOS, ROUNDS = 12, 2


def measure_seconds_per_image(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return (time.perf_counter() - started) / PHOTOS, result


if __name__ == "__main__":
    network = build_network(Architecture("ridge", DINOV2_S, 336))  # random weights take as long
    network.grow(20)
    network.weight.normal_()
    input_images = torch.randint(256, (PHOTOS, 336, 336, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    ways = {
        "side by side": nullcontext(),
        "one after another": patch("csslib.runtime.threads.map_in_threads", lambda *given: list(map(*given))),
    }
    network.prefix(input_images[:1])  # warm-up
    results = {}
    for name, way in [*ways.items()] * ROUNDS:
        with way:
            encoder, features = measure_seconds_per_image(network.prefix, input_images)
            head, results[name] = measure_seconds_per_image(network.score, features.float(), input_images)
        print(f"{torch.get_num_threads()} threads, {name}: encoder {encoder:.3f} s a photo, head {head:.3f} s")
    print("The same bits:", torch.equal(*results.values()))
