"""One run of a study, as `csslib.train` would do it, but timed in CPU seconds and scored only where it is needed."""

import json
import shutil
import time
from dataclasses import replace

import torch
from filelock import FileLock

from csslib import protocol
from csslib.data.loader import one_pass
from csslib.data.scenario import StepDataset
from csslib.metrics import summarize_iou
from csslib.model.build import build_network
from csslib.model.network import is_transformer
from csslib.presets import architecture
from csslib.runs.files import CHECKPOINT, MEMORY, get_step_directory, read_tensors
from csslib.runs.identity import digest
from csslib.runs.planning import open_configured_dataset
from csslib.runs.records import build_plan_manifest, compute_cache_key
from csslib.runtime.caches import compute_fingerprint, get_shared_caches
from csslib.runtime.hardware import create_device_context

CACHES = get_shared_caches()  # this reference keeps the loaded tokens for every run


def load_tokens(plan, directory):
    """Load every image's frozen-prefix tokens from disk into the cache, and return their CPU seconds per image."""
    config, hardware, network_spec = (
        plan.config,
        create_device_context(plan.config),
        architecture(plan.config, plan.method),
    )
    if hardware.device.type != "cpu" or not is_transformer(network_spec.backbone):
        return 0
    dataset, network = (
        open_configured_dataset(config),
        hardware.prepare_module(build_network(network_spec, config.pretrained).for_inference()),
    )
    with hardware.autocast():
        file = directory / f"tokens-{digest([dataset.fingerprint, compute_fingerprint(network, 'prefix')])}.pt"
    CACHES.prefixes.clear()
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            started = time.process_time()
            for batch in one_pass(StepDataset(dataset, [*dataset.train, *dataset.val], {}), config, hardware):
                with torch.no_grad(), hardware.autocast():
                    CACHES.get_prefix(network, batch.photos)
            seconds = (time.process_time() - started) / len(CACHES.prefixes)
            torch.save((seconds, dict(CACHES.prefixes)), file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
    seconds, tokens = torch.load(file, mmap=True)
    CACHES.prefixes.update(tokens)
    return seconds


def run_timed_job(job, every_step=False):
    """Run `job`. Each step's results gain `cpu_seconds`, which excludes scoring."""
    final_class_count = len(job.steps[max(job.steps)][1].ids)
    start_time = time.process_time()

    def score_step(model, data):
        nonlocal start_time
        seconds = time.process_time() - start_time
        classes = model.outputs
        if every_step or len(classes.ids) == final_class_count:
            scores = job.score(model, data)
        else:
            scores = summarize_iou([None] * len(classes.ids), classes.names, classes.first, classes.has_background)
        start_time = time.process_time()
        return scores | {"cpu_seconds": seconds}

    return protocol.run_job(replace(job, score=score_step), wait=True)


def train_first_step(plan, directory):
    """Return the run of step 0 of `plan`, trained once under `directory` for all plans that share it."""
    if plan.method.shares_first_step(plan.config):
        return run_timed_job(protocol.build_first_step_job(plan, directory))
    plan = plan.changed(last_step=0)
    manifest = build_plan_manifest(plan)
    return run_timed_job(protocol.build_job(plan, directory / f"step0-{compute_cache_key(manifest)}", manifest))


def train_trial(plan, path, keep, every_step=False, first_plan=None):
    """Return the finished run and its record. Step 0 is that of `first_plan`, if one is given."""
    seconds_per_image = load_tokens(plan, path.parent)
    is_shared = len(plan.lessons) > 1 and plan.method.shares_first_step(plan.config)
    base = train_first_step(first_plan or plan, path.parent) if first_plan or is_shared else None
    if not keep or (path / CHECKPOINT).exists():  # a step that went on from a checkpoint would be timed short
        shutil.rmtree(path, ignore_errors=True)
    run = run_timed_job(protocol.build_job(plan, path, build_plan_manifest(plan), base), every_step)
    samples = {sample for lesson in plan.lessons[: len(run.steps)] for sample in lesson.train.samples}
    memory, _ = read_tensors(get_step_directory(path, len(run.steps) - 1) / MEMORY)
    steps = [{name: value for name, value in step.items() if name != "seconds"} for step in run.steps]
    return run, run.as_record() | {
        "steps": json.loads(json.dumps(steps), parse_float=lambda text: round(float(text), 2)),
        "token_seconds": round(seconds_per_image * len(samples), 2),
        "memory_bytes": {name: values.nbytes for name, values in memory.items()},
        "key": compute_cache_key(run.record),
        "hardware": run.record["hardware"]["name"],
    }
