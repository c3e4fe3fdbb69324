"""Training speed and memory of the real loop, with JPEGs decoded and augmented, beside the plain path.

    python tests/benchmarks/throughput.py --data $CSSLIB_DATA [--rows ...] [--json FILE] [--whole] [--tiny]

On CUDA it measures the `paper` preset; elsewhere the `laptop` one. Weights are random.
"""

import argparse
import gc
import json
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch

import csslib
from csslib.protocol import run_plan
from csslib.runs.checkpoints import CHECKPOINT_COST, Checkpointer
from csslib.runs.loss_log import read_losses
from csslib.runtime.caches import TensorCache
from csslib.runtime.compilation import resolve_compilation
from csslib.runtime.hardware import create_device_context
from csslib.step_training import train_step

GPU = torch.cuda.is_available()
COMMON = {"preset": "paper" if GPU else "laptop", "pretrained": False, "rc": False, "later_lr": 1e-5, "compile": GPU}
PLAIN = {"precision": "float32", "compile": False, "channels_last": False, "winograd": False, "cuda_graphs": False}
TINY = {"preset": "paper", "backbone": "tiny", "output_stride": 16, "size": 64, "crop": 64, "batch_size": 2}
VOC, ADE = {"data": "voc-subset", "task": "15-1"}, {"data": "ade-sample", "task": "100-10"}
ROWS = {
    "step 0": VOC,
    "sgd_kdd": VOC,
    "sgd_kdd rc": VOC | {"rc": True},
    "mib": VOC | {"method": "mib"},
    "plop": VOC | {"method": "plop"},
    "rcil": VOC | {"method": "rcil", "rc": True},
    "ade sgd_kdd": ADE,
    "sgd_kdd checkpointing": VOC | {"checkpointing": True},
    "sgd_kdd eager": VOC | {"compile": False},
    "step 0 plain": VOC | PLAIN,
    "sgd_kdd plain": VOC | PLAIN,
}
# Photos a step in full VOC 15-1 overlapped
FULL_TRAIN, FULL_VAL = (9568, 487, 299, 491, 500, 548), (1240, 1277, 1329, 1353, 1421, 1449)


def repeat_samples(data, count):
    return replace(data, samples=list(islice(cycle(data.samples), count)))


def compute_iteration_seconds(times, warm_up):
    return (times[-1] - times[warm_up - 1]) / (len(times) - warm_up)


def measure_row(name, data, iteration_count, warm_up):
    """Photos a second between checkpoints, and peak memory."""
    settings = COMMON | ROWS[name]
    plan = csslib.plan(**settings | {"data": data / settings["data"]})
    hardware, index = create_device_context(plan.config), 0 if name.startswith("step 0") else 1
    config = resolve_compilation(plan.config, hardware, iteration_count).model_copy(
        update={"iterations": iteration_count, "later_iterations": None}
    )
    with tempfile.TemporaryDirectory() as directory:
        previous = None
        if index:  # any step 0 will do as the teacher
            quick = config.model_copy(
                update={"iterations": 1, "compile": False, "workers": 0, "batch_size": 2, "crop": 64}
            )
            first_data = repeat_samples(plan.lessons[0].train, 2)
            previous = train_step(0, plan.method(quick, hardware), first_data, plan.class_map(0))
        gc.collect()
        if GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        input_images = repeat_samples(plan.lessons[index].train, 4 * config.batch_size)
        checkpointer = Checkpointer(Path(directory), index, hardware)
        train_step(
            index, plan.method(config, hardware), input_images, plan.class_map(index), previous, (), checkpointer
        )
        seconds = checkpointer.seconds
        times = read_losses(Path(directory)).query(f"step == {index} and phase == 'main'").seconds
    rate = config.batch_size / compute_iteration_seconds(list(times), warm_up)
    memory = {"peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2)} if GPU else {}
    return {"photos_a_second": round(rate, 1), **memory, "seconds": round(seconds, 1)}


def measure_protocol(data, first_updates, later_updates, warm_up, shrink=1):
    """Full-size VOC 15-1 with everything in it but some of the updates, whose time is then added."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        plan = csslib.plan(**COMMON | VOC | {"data": data / VOC["data"], "out": directory})
        sizes = [
            (step, n // shrink, m // shrink) for step, n, m in zip(plan.lessons, FULL_TRAIN, FULL_VAL, strict=True)
        ]
        lessons = [
            replace(step, train=repeat_samples(step.train, n), val=repeat_samples(step.val, m)) for step, n, m in sizes
        ]
        plan = replace(plan, lessons=lessons)
        limits = {"iterations": first_updates, "later_iterations": later_updates}
        short = replace(plan, config=plan.config.model_copy(update=limits))
        run = run_plan(short)
        measured = time.monotonic() - started
        main_phases = run.losses.query("phase == 'main'").groupby("step")
        each = [compute_iteration_seconds(list(log.seconds), warm_up) for _, log in main_phases]
    # Step 0's timed updates hold one epoch's checkpoint. Later steps are charged the most that checkpoints may take.
    left = [(full - done) * seconds for full, done, seconds in zip(plan.updates, short.updates, each, strict=True)]
    return {
        "updates": plan.updates,
        "updates_run": short.updates,
        "photos_a_second": [round(plan.config.batch_size / seconds, 1) for seconds in each],
        "step_seconds": list(run.scores.seconds),
        "measured_seconds": round(measured, 1),
        "total_minutes": round((measured + left[0] + sum(left[1:]) * (1 + CHECKPOINT_COST)) / 60, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds voc-subset and ade-sample")
    on_cpu = ["step 0", "sgd_kdd", "step 0 plain", "sgd_kdd plain"]
    parser.add_argument(
        "--rows", nargs="+", choices=["protocol", *ROWS], default=["protocol", *ROWS] if GPU else on_cpu
    )
    parser.add_argument("--json", type=Path)
    parser.add_argument("--whole", action="store_true", help="run every update of the protocol, instead of a part")
    parser.add_argument("--tiny", action="store_true", help="only see that the rows run: the figures mean nothing")
    options = parser.parse_args()
    COMMON.update(TINY if options.tiny else {})
    if GPU:  # the images are repeated here, and loader threads would decode each only once
        TensorCache.get_or_compute = lambda self, key, make: make()
    protocol = (4, 4, 2, 100) if options.tiny else (None, None, 40) if options.whole else (440, 100, 40)
    results = {"hardware": create_device_context(csslib.Config()).describe(), "torch": torch.__version__}
    if options.json and options.json.exists():
        results |= json.loads(options.json.read_text())
    for name in (name for name in options.rows if name not in results):
        counts = ((40, 20) if "plain" in name or "eager" in name else (80, 40)) if GPU else (8, 2)
        is_protocol = name == "protocol"
        results[name] = (
            measure_protocol(options.data, *protocol) if is_protocol else measure_row(name, options.data, *counts)
        )
        print(name, results[name], flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
