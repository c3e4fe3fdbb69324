PYTHON ?= $(firstword $(shell command -v python$$(cat .python-version)) python3)
DATA ?= underwater
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

.PHONY: demo lab test unit lint notebooks bench gpu-check check-install

demo: $(INSTALLED)  ## the main job, through papermill; DATA=shapes needs no download
	@mkdir -p runs
	$(BIN)/papermill notebooks/05_run_protocol.ipynb runs/$(DATA).ipynb -p data $(DATA) -p out runs/$(DATA) \
		--stdout-file - --no-progress-bar --log-level ERROR

lab: $(INSTALLED)  ## rooted here, so that the notebooks' links reach docs/
	$(BIN)/jupyter lab --notebook-dir=. --LabApp.app_settings_dir=notebooks/.lab notebooks/01_background_shift.ipynb

test: lint  ## every test, beside every notebook from cold through nbval
	export CSSLIB_RUNS=$$(mktemp -d) && trap 'rm -rf "$$CSSLIB_RUNS"' EXIT && $(PYTEST) --dist loadgroup

unit: $(INSTALLED)
	$(PYTEST) -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: $(INSTALLED)  ## re-execute them in place, and redraw figures/
	$(BIN)/python notebooks/execute.py

bench: $(INSTALLED)  ## needs CSSLIB_DATA; see docs/performance.md
	$(BIN)/python tests/benchmarks/throughput.py --data "$${CSSLIB_DATA:?set it to the folder of data sets}"
	$(BIN)/python tests/benchmarks/scaling.py
	$(BIN)/python tests/benchmarks/scanning.py
	$(BIN)/python tests/benchmarks/limits.py
	$(BIN)/python tests/benchmarks/interfaces.py
	$(BIN)/python tests/benchmarks/threads.py

gpu-check: $(INSTALLED)  ## needs CUDA and CSSLIB_DATA; resumable; writes into figures/measured
	$(BIN)/python figures/gpu_check.py --data "$${CSSLIB_DATA:?set it to the directory of data sets}"

check-install:  ## the main job from a wheel and from git, in new environments
	PYTHON=$(PYTHON) bash tests/check_install.sh

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
