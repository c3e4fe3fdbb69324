"""Everything that needs a GPU. Each record is written as it finishes, and a rerun skips those that exist.

    python figures/gpu_check.py --data $CSSLIB_DATA [--stages ...] [--jobs 12]

With `--tiny --into DIRECTORY`, it runs one shrunken row of each stage, on a CPU too.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
THROUGHPUT_ROWS = ["sgd_kdd", "sgd_kdd rc", "step 0", "plop", "mib", "rcil", "ade sgd_kdd"]


def run_python(*arguments):
    """Run Python in the repository's root, and return whether it succeeded."""
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, check=False).returncode == 0


def run_script(script, options, *arguments):
    return run_python(script, *arguments, "--data", options.data, *["--tiny"] * options.tiny)


def check_notebook(options):
    """Notebook 05 through papermill, with its default parameters."""
    record_path, run_directory = options.into / "gpu_notebook.json", options.runs / "notebook"
    if record_path.exists():
        return True
    parameters = {"data": "shapes", "iterations": 2, "last_step": 1} if options.tiny else {"device": "cuda"}
    arguments = [text for item in (parameters | {"out": run_directory}).items() for text in ("-p", *item)]
    start_time = time.monotonic()
    notebook = ROOT / "notebooks" / "05_run_protocol.ipynb"
    if not run_python("-m", "papermill", notebook, options.runs / "05.ipynb", *arguments, "--no-progress-bar"):
        return False
    manifest, results = (json.loads((run_directory / name).read_text()) for name in ("config.json", "results.json"))
    record = {name: manifest[name] for name in ("hardware", "versions")}
    record |= {"seconds": round(time.monotonic() - start_time, 1), "last_step": results["steps"][-1]}
    record_path.write_text(json.dumps(record, indent=1) + "\n")
    return True


def check_scores(options):
    """Every method and tool against its CPU score, in `options.jobs` processes."""
    from csslib.methods import METHODS

    rows = ["mib"] if options.tiny else ["tiles", "extend", "extend ridge", *METHODS]
    shards = [rows[start :: options.jobs] for start in range(min(options.jobs, len(rows)))]

    def run_shard(shard):
        arguments = ["--json", options.into / "gpu_against_cpu.json", "--rows", *shard]
        return run_script("tests/benchmarks/against_cpu.py", options, *arguments)

    with ThreadPoolExecutor(options.jobs) as pool:
        return all(list(pool.map(run_shard, shards)))


def measure_throughput(options):
    rows = THROUGHPUT_ROWS[1:2] if options.tiny else THROUGHPUT_ROWS
    arguments = ["--json", options.into / "gpu_throughput.json", "--rows", *rows]
    return run_script("tests/benchmarks/throughput.py", options, *arguments)


def run_studies(options, *studies):
    arguments = ["--into", options.into, "--runs", options.runs, "--jobs", options.jobs, "--keep"]
    return run_script("figures/measure.py", options, *studies, *arguments)


STAGES = {
    "notebook": check_notebook,
    "scores": check_scores,
    "throughput": measure_throughput,
    "voc": lambda options: run_studies(options, "published_voc"),
    "large": lambda options: run_studies(options, "voc_large"),
}


def resolve_path(text):
    return Path(text).expanduser().resolve()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=resolve_path, required=True, help="holds voc-subset and the other data sets")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--jobs", type=int, default=max(1, (os.cpu_count() or 1) * 3 // 4), help="runs at once")
    parser.add_argument("--runs", type=resolve_path, default=ROOT / "runs" / "gpu-check")
    parser.add_argument("--into", type=resolve_path, help="the records' directory; figures/measured by default")
    parser.add_argument("--tiny", action="store_true", help="only test that the stages run")
    options = parser.parse_args()
    if options.tiny and not options.into:
        parser.error("--tiny needs --into, so that its records stay out of figures/measured")
    if not options.tiny and not run_python("-c", "import torch; raise SystemExit(not torch.cuda.is_available())"):
        parser.error("no CUDA device is available")
    options.into = options.into or ROOT / "figures" / "measured"
    for directory in (options.into, options.runs):
        directory.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    failed = [name for name in options.stages if not STAGES[name](options)]
    return f"Failed stages: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
