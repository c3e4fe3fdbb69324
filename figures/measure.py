"""Run studies from studies.py, and write each one's scores to figures/measured/<study>.json.

    python figures/measure.py search leaderboard_underwater leaderboard_voc --data $CSSLIB_DATA --jobs 2

A run is skipped if a file holds it, measured with the same settings, data and library code. So a command that was
stopped goes on where it was, and several commands at once share out the work. Each run takes one thread.
"""

import argparse
import json
import logging
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from PIL import Image
from published_studies import build_published_studies
from running import train_trial
from studies import shrink_trial, studies

from csslib.data.sources import BUILT_IN
from csslib.errors import UserError
from csslib.metrics import SCORES
from csslib.runs.files import write_atomically
from csslib.runs.identity import digest, get_conditions
from csslib.runs.planning import plan
from csslib.runs.records import build_plan_manifest, compute_cache_key
from csslib.runtime.progress import log

MEASURED = Path(__file__).parent / "measured"
MASK_SIZE, MASKS_PER_CLASS = (160, 120), 3
DIRECTORY_SETTINGS = ("data", "outside")  # settings that name a directory in --data
# A new record replaces one with the same label and these settings.
ROW_KEY_SETTINGS = ("data", "task", "setting", "order", "recipe", "seed")


def resolve_paths(settings, options):
    """With each directory's full path."""
    return settings | {
        name: options.data / settings[name]
        for name in DIRECTORY_SETTINGS
        if settings.get(name, "") not in ("", *BUILT_IN)
    }


def get_trial_conditions(trial, planned):
    """As a run has them, but with no path of this machine."""
    return get_conditions(build_plan_manifest(planned)) | {
        name: trial.settings[name] for name in trial.settings.keys() & {"outside"}
    }


def read_records(file):
    return json.loads(file.read_text()).get("records", []) if file.exists() else []


def store_record(study, record, options):
    """Put the record into its study's file, one to a line."""

    def get_row_key(item):
        return [item["label"], *(item[name] for name in ROW_KEY_SETTINGS)]

    file = options.into / f"{study}.json"
    head = {"command": f"python figures/measure.py {study} --data $CSSLIB_DATA", "torch": torch.__version__}
    with FileLock(options.runs / f"{study}.lock"), write_atomically(file) as partial_file:
        records = [*(item for item in read_records(file) if get_row_key(item) != get_row_key(record)), record]
        lines = ",\n".join(sorted(json.dumps(item, separators=(",", ":")) for item in records))
        partial_file.write_text(f'{json.dumps(head)[:-1]}, "records": [\n{lines}\n]}}\n')


def store_masks(run, planned, file):
    """Save the run's masks side by side, for the images with the most classes that show each new class well."""
    samples, classes = [], planned.class_map(len(planned.lessons) - 1)
    for class_id in classes.ids[classes.first :]:
        showing = [
            item for item in planned.dataset.val if item.pixels.get(class_id, 0) > sum(item.pixels.values()) / 20
        ]
        samples += sorted(showing, key=lambda item: (item in samples, -len(item.pixels), item.name))[:MASKS_PER_CLASS]
    masks = run.model().predict([sample.photo() for sample in samples])
    file.parent.mkdir(exist_ok=True)
    small = [Image.fromarray(mask).resize(MASK_SIZE, Image.Resampling.NEAREST) for mask in masks]
    Image.fromarray(np.hstack(small)).save(file, optimize=True)
    return [sample.name for sample in samples]


def find_record(trial, planned, options):
    """A record, from any study, of the same run; with `--keep`, also one that other code or defaults gave."""
    details, last = build_plan_manifest(planned), planned.config.last_step
    run = (
        get_trial_conditions(trial, planned),
        planned.config.seed,
        len(planned.lessons) - 1 if last is None else last,
    )
    for record in (record for file in sorted(options.into.glob("*.json")) for record in read_records(file)):
        is_same = (record.get("conditions"), record["seed"], record["steps"][-1]["step"]) == run
        is_kept = options.keep and (is_same or record["settings"] == json.loads(json.dumps(trial.settings)))
        is_current = is_same and record.get("key") == compute_cache_key(details)
        if (is_kept or is_current) and ("masks" in record or not trial.illustrated):
            return record
    return None


def measure_record(trial, planned, path, options):
    """Train the trial in `path`, and delete that again."""
    first_plan = trial.first_step and plan(**resolve_paths(trial.first_step, options))
    run, record = train_trial(planned, path, options.keep, trial.illustrated or trial.every_step, first_plan)
    if trial.illustrated:
        record["masks"] = store_masks(run, planned, options.into / "masks" / f"{trial.label}.png")
    shutil.rmtree(path)
    print(trial.label, f"seed {record['seed']}", {name: record["steps"][-1][name] for name in SCORES[:3]}, flush=True)
    return record | {"data": trial.settings["data"], "conditions": get_trial_conditions(trial, planned)}


def measure_trial(study, options, trial):
    """Store the trial's record, training it if need be. Returns False if its settings or data were refused."""
    torch.set_num_threads(1)
    log.setLevel(logging.WARNING)
    try:
        planned = plan(**resolve_paths(trial.settings, options))
        path = options.runs / f"run-{digest([get_trial_conditions(trial, planned), planned.config.seed])}"
        with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):  # else another process is at it
            record = find_record(trial, planned, options) or measure_record(trial, planned, path, options)
            store_record(study, record | {"label": trial.label, "settings": trial.settings}, options)
    except UserError as error:
        print(trial.label, f"failed: {error}", flush=True)
        return False
    return True


def parse_options():
    def expand_path(text):
        return Path(text).expanduser()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=[*studies([]), *build_published_studies(lambda study: [])])
    parser.add_argument("--data", type=expand_path, default=Path(), help="holds voc-subset and the other data sets")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--runs", type=expand_path, default=Path("runs/studies"), help="for step 0s and tokens")
    parser.add_argument("--into", type=expand_path, default=MEASURED)
    parser.add_argument("--seeds", type=int, nargs="+", help="leave the other seeds for later")
    parser.add_argument("--only", nargs="+", help="these labels or methods, in this order; leave the rest for later")
    parser.add_argument("--keep", action="store_true", help="keep records that other code or defaults gave")
    parser.add_argument("--tiny", action="store_true", help="run one shrunken trial of each study, as a test")
    return parser.parse_args()


def select_trials(trials, options):
    """The trials that the options ask for, seed by seed."""
    if options.only:
        trials = [item for name in options.only for item in trials if name in (item.label, item.settings.get("method"))]
    seeds = options.seeds or sorted({item.settings.get("seed", 0) for item in trials})
    return [item for seed in seeds for item in trials if item.settings.get("seed", 0) == seed]


def main():
    options, successes = parse_options(), []
    for directory in (options.into, options.runs):
        directory.mkdir(parents=True, exist_ok=True)
    for study in options.studies:
        print(study, flush=True)
        published = build_published_studies(
            lambda name: read_records(options.into / f"{name}.json") or read_records(MEASURED / f"{name}.json")
        )
        trials = select_trials((studies(read_records(options.into / "search.json")) | published)[study], options)
        trials = [shrink_trial(trials[0])] if options.tiny else trials
        if options.jobs > 1:
            with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
                list(pool.map(partial(measure_trial, study, options), trials))
        # After a pool, this only stores the rows that share a run.
        successes += [measure_trial(study, options, trial) for trial in trials]
    return 0 if all(successes) else 1


if __name__ == "__main__":
    raise SystemExit(main())
