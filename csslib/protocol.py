"""Train, score and save the steps of a run. `train` and `extend` both describe their work as a `Job`."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch

from csslib.config import Config, validate
from csslib.data.scenario import StepDataset, StepSplit
from csslib.errors import UserError
from csslib.inference.evaluation import score_model
from csslib.inference.segmenter import Segmenter
from csslib.methods import METHODS, Method
from csslib.methods.step import count_iterations
from csslib.metrics import list_step_scores
from csslib.model.network import ClassMap
from csslib.runs.checkpoints import Checkpointer, delete_checkpoint
from csslib.runs.config_resolution import add_settings_signature
from csslib.runs.planning import Plan, plan, validate_training_data
from csslib.runs.records import (
    build_plan_manifest,
    complete_manifest,
    compute_cache_key,
    log_notes,
    open_base_run,
    resolve_run_directory,
    runs_folder,
)
from csslib.runs.run import Run, read_run
from csslib.runs.sample_hashes import (
    drop_unscorable_samples,
    hash_images,
    save_sample_hashes,
    validate_validation_split,
)
from csslib.runs.serialization import load_step, save_step
from csslib.runs.writer import (
    add_results,
    copy_steps,
    explain_resumption,
    find_existing_run,
    load_finished_run,
    lock_run,
)
from csslib.runtime.callbacks import Callback
from csslib.runtime.compilation import enable_checkpointing, ignore_compiler_warnings, resolve_compilation
from csslib.runtime.devices import describe_device
from csslib.runtime.hardware import CPU, DeviceContext, create_device_context
from csslib.runtime.launch import launch_workers, validate_process_count
from csslib.runtime.progress import log, log_once
from csslib.step_training import adopt_first_step, train_step

if TYPE_CHECKING:
    from csslib.runs.keywords import Settings


@dataclass(frozen=True)
class Job:
    """The steps to train into one run directory.

    Attributes:
        path: The run directory.
        config: The resolved settings.
        method: The method's class.
        record: The manifest, without the settings and the machine.
        steps: The data and the classes of each step, by index.
        score: Returns the scores of a step's model on its validation images, for results.json.
        start: A run whose steps come first.
        trained_on: The digests of the images that must not be scored.
    """

    path: Path
    config: Config
    method: type[Method]
    record: dict[str, Any]
    steps: dict[int, tuple[StepSplit, ClassMap]]
    score: Callable[[Segmenter, StepDataset], dict[str, Any]]
    start: Run | None = None
    trained_on: Collection[str] = ()


@add_settings_signature
def train(*, callbacks: Sequence[Callback] = (), **settings: "Unpack[Settings]") -> Run:
    """Train every step of a task. The same call resumes an unfinished run, and only loads a finished one.

    Args:
        callbacks: `csslib.Callback` instances, which receive each iteration's loss terms and each step's scores.
        settings: Listed below.

    Returns:
        The run.

    Example:
        >>> run = csslib.train(data="shapes", method="mib", out="runs/mib")
        >>> run.scores
        >>> csslib.train(data=(train_dataset, val_dataset), class_names=["background", "road", "car"])
    """
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise UserError(f"callbacks must be a list of csslib.Callback instances, not {callbacks!r}.")
    with ExitStack() as stack:
        for callback in callbacks:
            stack.callback(callback.on_train_end)
        return run_plan(plan(**settings), callbacks=callbacks)


def run_plan(plan: Plan, root: Path | None = None, callbacks: Sequence[Callback] = ()) -> Run:
    """Train, resume or load the run of a plan.

    Args:
        plan: What `csslib.plan` returns.
        root: Where a plan with no `out` gets its directory and its shared step 0; the cache by default.
        callbacks: They receive each iteration's loss terms and each step's scores.

    Returns:
        The run, up to the plan's `last_step`.
    """
    validate_training_data(plan)
    config = plan.config
    root = root or runs_folder()
    manifest = build_plan_manifest(plan)
    path = resolve_run_directory(plan, manifest, root)
    base = open_base_run(plan)
    step_count = _count_requested_steps(plan)
    run = find_existing_run(path, manifest["identity"], config.overwrite)
    if run and len(run.steps) >= step_count:
        return load_finished_run(replace(run, steps=run.steps[:step_count]), manifest)
    plan.method.validate_inputs(config, plan.dataset)
    if not run:
        validate_validation_split(plan.dataset)
    if config.processes > 1 and "LOCAL_RANK" not in os.environ:
        return _train_in_workers(plan, path, manifest, callbacks)

    log_notes(manifest["data"])
    has_own_start = config.out or config.overwrite or base or (run and run.steps)
    if not has_own_start and len(plan.lessons) > 1 and plan.method.shares_first_step(config):
        base = _train_shared_first_step(plan, root, callbacks)
    run = run_job(build_job(plan, path, manifest, base), not config.out, callbacks)
    run = replace(run, steps=run.steps[:step_count])  # a writer that this one waited for may have trained more
    if class_iou := run.format_class_iou():
        log.info(class_iou)
    if warning := run.format_failed_classes():
        log.warning(warning)
    return run


def run_job(job: Job, wait: bool = False, callbacks: Sequence[Callback] = ()) -> Run:
    """Lock the job's directory, and train, score and save each step that it lacks.

    Args:
        job: The steps.
        wait: Whether to wait for another writer of the directory. Otherwise one is a UserError.
        callbacks: On rank 0, they receive each iteration's loss terms and each step's scores.

    Returns:
        The run.
    """
    hardware = create_device_context(job.config, join=True)
    if job.config.batch_size % hardware.processes:
        raise UserError(f"batch_size={job.config.batch_size} does not divide among {hardware.processes} processes.")
    callbacks = callbacks if hardware.rank == 0 else ()
    manifest = complete_manifest(job.config, hardware, job.record)
    if job.start:
        job.start.verify()
    step_count = max(job.steps, default=-1) + 1
    lock = lock_run(job.path, manifest, hardware, wait, job.config.overwrite, step_count)
    with lock as run, hardware.isolate_global_state():
        run.caches = hardware.caches
        if job.start and not run.steps:
            _copy_start(job, job.start, run, hardware)
            for callback in callbacks:
                callback.on_step_end(run.steps[-1]["step"], run.steps[-1])
        remaining = {index: split for index, (split, _) in job.steps.items() if index >= len(run.steps)}
        iteration_count = sum(
            count_iterations(job.config, index, len(split.train), len(split.classes))
            for index, split in remaining.items()
        )
        log_once(describe_device(hardware.device, job.config.device))
        config = resolve_compilation(job.config, hardware, iteration_count)
        with ignore_compiler_warnings() if config.compile else nullcontext():
            for index in remaining:
                config = _run_step(job, run, index, config, hardware, callbacks)
    return run


def build_job(plan: Plan, path: Path, manifest: dict[str, Any], base: Run | None = None) -> Job:
    """Return the job that trains `plan` into `path` with this `manifest`, taking step 0 from `base` if given."""
    steps = {index: (plan.lessons[index], plan.class_map(index)) for index in range(_count_requested_steps(plan))}
    scorer = partial(score_model, config=plan.config, keep=len(plan.lessons) > 1, calibrate=True)
    start = base and replace(base, steps=base.steps[:1])
    return Job(path, plan.config, plan.method, manifest, steps, scorer, start, hash_images(plan.dataset.train))


def build_first_step_job(plan: Plan, root: Path) -> Job:
    """Return the job of the default step 0 of `plan`, in the directory under `root` that all such plans share."""
    method = METHODS["finetune"]
    settings_model = method.get_settings_model()  # the plan's method may have other plugins, and so other settings
    settings = plan.config.model_dump(include=set(settings_model.model_fields))
    config = validate(settings | {"last_step": 0, "method": method.name}, settings_model)
    first_plan = replace(plan, config=config, method=method)
    manifest = build_plan_manifest(first_plan) | {"identity": plan.build_first_step_identity()}
    return build_job(first_plan, root / f"{plan.dataset.kind}-step0-{compute_cache_key(manifest)}", manifest)


def _train_shared_first_step(plan: Plan, root: Path, callbacks: Sequence[Callback]) -> Run:
    """The callbacks get its iterations here, and its scores once it is copied, whether or not it was cached."""
    return run_job(build_first_step_job(plan, root), True, [_IterationsOnly(callback) for callback in callbacks])


class _IterationsOnly(Callback):
    def __init__(self, callback: Callback) -> None:
        self.on_iteration_end = callback.on_iteration_end  # type: ignore[method-assign]


def _copy_start(job: Job, start: Run, run: Run, hardware: DeviceContext) -> None:
    """Begin `run` with the steps of `start`. A step 0 of the job's own task gets the job's method's memory."""
    if 0 in job.steps:
        log.info(f"step 0 is taken from {start.path.name}")
        data = job.steps[0][0].train
        state = adopt_first_step(job.method(job.config, hardware), data, load_step(start.path, 0))
        if hardware.rank == 0:
            save_step(run.path, 0, *state)
        save_sample_hashes(run.path, 0, data, hardware)
    copy_steps(start, run, hardware, copy_files=0 not in job.steps)


def _run_step(
    job: Job, run: Run, index: int, config: Config, hardware: DeviceContext, callbacks: Sequence[Callback]
) -> Config:
    """Train, score and save step `index`. Returns `config`, with activation checkpointing if the step needed it."""
    split, classes = job.steps[index]
    image_counts = [step["train_images"] for step in run.steps]
    while True:
        # Always load the previous step from its files, so that a resumed run equals an uninterrupted one.
        previous = load_step(run.path, index - 1) if index else None
        method = job.method(config, hardware)
        try:
            with closing(Checkpointer(run.path, index, hardware, callbacks)) as checkpointer:
                state = train_step(index, method, split.train, classes, previous, image_counts, checkpointer)
            break
        except torch.OutOfMemoryError as error:
            config = enable_checkpointing(config, hardware, index, error)
    seconds = checkpointer.seconds

    model = Segmenter(state.network, classes, hardware)
    val, left_out = drop_unscorable_samples(split.val, job.trained_on)
    result = {
        "step": index,
        "classes": list(classes.names[len(classes.names) - len(split.classes) :]),
        "train_images": len(split.train),
        "val_images": len(val),
        "left_out": left_out,
        **job.score(model, val),
        "seconds": round(seconds, 2),
    }
    if hardware.rank == 0:
        state.network.architecture = replace(state.network.architecture, temperature=model.temperature)
        save_step(run.path, index, *state, standalone=0 in job.steps)  # only `extend` shares tensors
    save_sample_hashes(run.path, index, split.train, hardware)
    add_results(run, [result], hardware)
    delete_checkpoint(run.path, hardware)

    title = f"step {index}" if index or config.task else "Training"
    means = list_step_scores(run.steps)[-1]
    summary = ", ".join(f"{name} {value:.1f}" for name, value in means.items() if value is not None)
    log.info(f"{title} finished in {seconds:.0f} s: {summary or 'no score'}")
    for callback in callbacks:
        callback.on_step_end(index, result)
    return config


def _train_in_workers(plan: Plan, path: Path, manifest: dict[str, Any], callbacks: Sequence[Callback]) -> Run:
    config = plan.config
    if not plan.method.is_built_in() or plan.dataset.kind == "torch":
        raise UserError(
            f"processes={config.processes}: other processes cannot see a method or data set that is defined in "
            "this one. Start the script with torchrun instead."
        )
    validate_process_count(config)  # before anything is overwritten
    with lock_run(path, complete_manifest(config, CPU, manifest), CPU, not config.out, config.overwrite):
        settings = config.model_dump(mode="json", exclude_none=True) | {"out": str(path), "overwrite": False}
    with explain_resumption(path, config.overwrite):
        launch_workers(_run_worker, {"settings": settings, "given": plan.given}, config.processes, callbacks)
    return read_run(path)


def _run_worker(arguments: dict[str, Any], callbacks: Sequence[Callback]) -> None:
    worker_plan = replace(plan(**arguments["settings"]), given=tuple(arguments["given"]))
    run_plan(worker_plan, callbacks=callbacks)


def _count_requested_steps(plan: Plan) -> int:
    last_step = plan.config.last_step
    return len(plan.lessons) if last_step is None else min(len(plan.lessons), last_step + 1)
