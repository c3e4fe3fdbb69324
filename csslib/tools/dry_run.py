"""`--dry-run`: what a run would do, with its time and memory extrapolated from a short run with random weights."""

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import pandas as pd
import torch

from csslib.config import Config
from csslib.data.dataset import Sample
from csslib.data.loader import one_pass
from csslib.data.scenario import StepDataset
from csslib.data.tiles import split_into_tiles
from csslib.inference.evaluation import score_model
from csslib.inference.segmenter import Segmenter
from csslib.losses.objective import LossDict
from csslib.methods import Phase, Step
from csslib.methods.step import PhaseFactory
from csslib.runs.planning import Plan, list_protocol_deviations, validate_training_data
from csslib.runtime.caches import PREFIX_CACHE_BYTES
from csslib.runtime.compilation import resolve_compilation
from csslib.runtime.devices import describe_device
from csslib.runtime.hardware import DeviceContext, create_device_context
from csslib.runtime.progress import log
from csslib.runtime.workers import pass_listeners
from csslib.step_training import StepState, build_step, train_step

MAX_SETUP_SECONDS = 3  # with compilation, a step's fixed cost beyond this is attributed to compiling


@dataclass(frozen=True)
class StepCosts:
    """Seconds for each part of a step, on cached images."""

    fixed: float  # setup, closed-form solutions, and the phases around the main one
    compilation: float
    per_iteration: float  # of the main phase
    per_training_image: float  # over all passes, such as those for thresholds, warm-up and class statistics
    pass_count: int
    per_validation_image: float


@dataclass(frozen=True)
class Timings:
    """The costs of step 0 and of a later step, and of caching an image."""

    steps: list[StepCosts]
    cache_miss_seconds: float = 0  # to decode an image and compute its frozen features
    image_bytes: float = 0  # cached for one image
    feature_bytes: float = 0


def dry_run(plan: Plan) -> str:
    """Return a report of `plan`: images, iterations and seconds by step, departures from the paper, and memory."""
    validate_training_data(plan)
    hardware = create_device_context(plan.config)
    tiled_plan = _expand_tiles(plan)
    timings = measure_timings(tiled_plan, hardware)
    seconds = estimate_step_seconds(tiled_plan, timings)
    memory = _estimate_peak_memory(tiled_plan, timings, hardware)
    rows = [
        {
            "classes": len(step.classes),
            "train images": len(step.train),
            "val images": len(step.val),
            "iterations": iteration_count if timings.steps[min(index, 1)].per_iteration else 0,
            "seconds": round(seconds[index]),
        }
        for index, (step, iteration_count) in enumerate(zip(plan.lessons, plan.updates, strict=True))
    ]
    lines = [pd.DataFrame(rows).rename_axis(columns="step").to_string(), ""]
    if deviations := list_protocol_deviations(plan.config, plan.dataset):
        lines += ["Departures from the paper:", *(f"- {line}" for line in deviations), ""]
    lines.append(describe_device(hardware.device, plan.config.device))
    lines.append(f"Estimated time: {sum(seconds) / 60:.1f} minutes. Estimated memory: {memory}.")
    return "\n".join(lines)


def measure_timings(plan: Plan, hardware: DeviceContext) -> Timings:
    """Time the first two steps of `plan` on `hardware`, on a few images and for a few iterations."""
    config = resolve_compilation(plan.config, hardware, sum(plan.updates)).replace(pretrained=False)
    is_cpu = hardware.device.type == "cpu"
    image_count = config.batch_size * (2 if is_cpu else 16)
    steps = [
        replace(step, train=_subsample(step.train, image_count), val=_subsample(step.val, image_count))
        for step in plan.lessons
    ]
    plan = replace(plan, config=config, lessons=steps)
    log_level = log.level
    log.setLevel(logging.WARNING)
    try:
        with hardware.isolate_global_state():
            cache_costs = _fill_caches(plan, hardware) if is_cpu else ()
            costs, state = _measure_step(plan, hardware, 0, None)
            later_costs = [_measure_step(plan, hardware, 1, state)[0]] if len(steps) > 1 else []
        return Timings([costs, *later_costs], *cache_costs)
    finally:
        log.setLevel(log_level)


def estimate_step_seconds(plan: Plan, timings: Timings) -> list[float]:
    """Return the seconds that one process takes to train and score each step of `plan`, given its `timings`."""
    splits = _list_splits(plan)
    cache_capacity = PREFIX_CACHE_BYTES / max(1, timings.feature_bytes)  # in images
    fits_in_cache = len(_collect_samples(splits)) <= cache_capacity
    seconds = []
    for index, (step, iteration_count) in enumerate(zip(plan.lessons, plan.updates, strict=True)):
        costs = timings.steps[min(index, 1)]
        image_count = len(step.train)
        cached_samples = _collect_samples(splits[: 2 * index]) if fits_in_cache else set()
        miss_count = len(_collect_samples([step.train, step.val]) - cached_samples)
        if image_count > cache_capacity:  # each pass evicts what the next one needs, and so do most iterations
            is_cached = costs.per_iteration and not plan.config.crop
            lookup_count = iteration_count * plan.config.batch_size if is_cached else 0
            miss_rate = 1 - cache_capacity / image_count
            miss_count += round(max(0, costs.pass_count - 1) * image_count + lookup_count * miss_rate)
        seconds.append(
            costs.fixed
            + costs.compilation * (index < 2)
            + costs.per_iteration * iteration_count
            + costs.per_training_image * image_count
            + costs.per_validation_image * len(step.val)
            + timings.cache_miss_seconds * miss_count
        )
    return seconds


def estimate_iteration_seconds(end_times: Sequence[float]) -> float:
    """Return an iteration's duration from a phase's `end_times`, ignoring the first third and any single pause."""
    third = len(end_times) // 3
    return min(end - start for start, end in pairwise(end_times[third - 1 :: third])) / third


class _IterationTimer:
    """A `StepCheckpointer` that saves nothing, and records when each iteration ends."""

    def __init__(self) -> None:
        self.end_times: dict[str, list[float]] = defaultdict(list)  # by phase name

    def restore(self, step: Step) -> int:
        return 0

    def restore_optimizer(self, step: Step, phase: Phase, phase_index: int) -> int:
        return 0

    def record(self, step: Step, phase: Phase, phase_index: int, completed: int, terms: LossDict) -> None:
        if completed % max(1, phase.updates // 3) == 0:  # only these times are read, so a GPU waits for no others
            _synchronize(step.hardware)
        self.end_times[phase.name].append(time.monotonic())


def _fill_caches(plan: Plan, hardware: DeviceContext) -> tuple[float, float, float]:
    """Return the seconds, image bytes and feature bytes per image. Step 0 will draw the same weights."""
    config = plan.config
    first_split = plan.lessons[0].train
    network = build_step(0, plan.method(config, hardware), first_split, plan.class_map(0)).network
    samples = dict.fromkeys(sample for step in plan.lessons[:2] for sample in step.train.samples)
    caches = hardware.caches
    caches.images.clear()
    caches.prefixes.clear()
    with torch.no_grad(), hardware.autocast():
        caches.get_prefix(network, torch.zeros(1, 3, config.size, config.size, dtype=torch.uint8))  # warm-up
        start_time = time.monotonic()
        start_bytes = caches.prefixes.currsize
        for batch in one_pass(replace(first_split, samples=list(samples)), config, hardware):
            caches.get_prefix(network, batch.photos)
    count = len(samples)
    return (
        (time.monotonic() - start_time) / count,
        caches.images.currsize / count,
        (caches.prefixes.currsize - start_bytes) / count,
    )


def _measure_step(
    plan: Plan, hardware: DeviceContext, index: int, previous: StepState | None
) -> tuple[StepCosts, StepState]:
    config = plan.config
    train = plan.lessons[index].train
    method = plan.method(config, hardware)
    max_iterations = 60 if hardware.device.type != "cpu" else 24 if 0 < config.crop <= 64 else 6
    full_lengths: dict[str, int] = {}  # of the phases that are shortened
    pass_seconds: list[float] = []

    def build_short_phase(build_phase: PhaseFactory, step: Step) -> Phase | None:
        phase = build_phase(step)
        if not phase or (phase.name != "main" and phase.updates <= max_iterations):
            return phase
        full_lengths[phase.name] = phase.updates
        length = max_iterations if phase.name == "main" else max(max_iterations, min(phase.updates // 10, 30))
        return replace(phase, updates=length)

    def record_pass(start_time: float) -> None:
        _synchronize(hardware)
        pass_seconds.append(time.monotonic() - start_time)

    list_factories = method.stages
    method.stages = lambda step: [partial(build_short_phase, factory) for factory in list_factories(step)]  # type: ignore[method-assign]
    timer = _IterationTimer()
    earlier_image_counts = [len(step.train) for step in plan.lessons[:index]]
    pass_listeners.append(record_pass)
    start_time = time.monotonic()
    try:
        state = train_step(index, method, train, plan.class_map(index), previous, earlier_image_counts, timer)
    finally:
        pass_listeners.remove(record_pass)
    total_seconds = time.monotonic() - start_time

    durations = {name: estimate_iteration_seconds(timer.end_times[name]) for name in full_lengths}
    phase_seconds = sum(durations[name] * len(timer.end_times[name]) for name in full_lengths)
    setup_seconds = max(0, total_seconds - sum(pass_seconds) - phase_seconds)
    compilation = max(0, setup_seconds - MAX_SETUP_SECONDS) if config.compile else 0
    side_phase_seconds = sum(durations[name] * length for name, length in full_lengths.items() if name != "main")
    model = Segmenter(state.network, state.classes, hardware)
    costs = StepCosts(
        fixed=setup_seconds - compilation + side_phase_seconds,
        compilation=compilation,
        per_iteration=durations.get("main", 0),
        per_training_image=sum(pass_seconds) / len(train),
        pass_count=len(pass_seconds),
        per_validation_image=_measure_scoring(model, plan.lessons[index].val, config),
    )
    return costs, state


def _measure_scoring(model: Segmenter, val: StepDataset, config: Config) -> float:
    """Return the seconds per image, once the caches are filled."""
    if model.hardware.device.type == "cpu":
        val = _subsample(val, config.batch_size)
    score_model(model, val, config, keep=True)
    start_time = time.monotonic()
    score_model(model, val, config, keep=True)
    return (time.monotonic() - start_time) / max(1, len(val))


def _estimate_peak_memory(plan: Plan, timings: Timings, hardware: DeviceContext) -> str:
    if hardware.device.type == "cuda":
        return f"{torch.cuda.max_memory_allocated(hardware.device) / 2**30:.1f} GiB on the GPU"
    if sys.platform == "win32":
        return "not measured on Windows"
    import resource

    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    image_count = len(_collect_samples(_list_splits(plan)))
    caches = hardware.caches
    for cache, bytes_per_image in ((caches.images, timings.image_bytes), (caches.prefixes, timings.feature_bytes)):
        peak_bytes += max(0, round(min(cache.maxsize, image_count * bytes_per_image) - cache.currsize))
    return f"{peak_bytes / 2**30:.1f} GiB"


def _expand_tiles(plan: Plan) -> Plan:
    """Return a plan whose samples are the tiles of those in `plan`."""
    size = plan.tile_size
    steps = [
        replace(step, train=split_into_tiles(step.train, size), val=split_into_tiles(step.val, size))
        for step in plan.lessons
    ]
    return replace(plan.changed(tile=False), lessons=steps)


def _subsample(data: StepDataset, count: int) -> StepDataset:
    """Evenly spaced, since a directory's first images may all come from one camera."""
    return replace(data, samples=data.samples[:: max(1, len(data) // count)][:count])


def _list_splits(plan: Plan) -> list[StepDataset]:
    return [split for step in plan.lessons for split in (step.train, step.val)]


def _collect_samples(splits: Iterable[StepDataset]) -> set[Sample]:
    return {sample for split in splits for sample in split.samples}


def _synchronize(hardware: DeviceContext) -> None:
    torch.get_device_module(hardware.device).synchronize()
