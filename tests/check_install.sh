#!/usr/bin/env bash
# Run the main job outside the checkout: from a built wheel, and from the last commit through git.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$repo/notebooks/05_run_protocol.ipynb" .

"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir dist "$repo"
for source in "$work"/dist/*.whl "git+file://$repo"; do
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install --quiet "$source" papermill ipykernel
    env/bin/papermill 05_run_protocol.ipynb out.ipynb -p out run -p iterations 20 --no-progress-bar --log-level ERROR
    env/bin/csslib evaluate run --data underwater | tail -n 1
    rm -rf env run
    echo "Passed: $source"
done
