PYTHON ?= python3
SCALE ?= nightly
ARGS ?=
BIN := .venv/bin
RECIPE := +recipe=kandinsky5

.PHONY: e2e nightly test test-cuda lint bench studies install

e2e: install
	$(BIN)/python -m workflows.e2e $(RECIPE) $(ARGS)

# The scale is pinned, so a runner that lost its GPU fails instead of passing on mini.
# With both variables unset, the raw and the preprocessed data lie under the root.
nightly: install
	env -u KANDINSKY5_OVERFIT_DATA_DIR -u KANDINSKY5_OVERFIT_OUTPUT_DIR \
	  $(BIN)/python -m workflows.e2e $(RECIPE) scale=$(SCALE) root=data/kandinsky5_nightly $(ARGS)

test: install
	$(BIN)/python -m pytest $(ARGS)

test-cuda: install
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-cuda needs an NVIDIA GPU")'
	$(BIN)/python -m pytest -m cuda $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m tests.benchmarks.oracle_speed
	$(BIN)/python -m tests.benchmarks.dmd_step
	$(BIN)/python -m tests.benchmarks.data
	$(BIN)/python -m tests.benchmarks.attention
	$(BIN)/python -m tests.benchmarks.debug_logging

# What the gate catches. Slower than the benchmarks, and needs a finished `make e2e`.
studies: install
	$(BIN)/python -m tests.benchmarks.faults data/kandinsky5_e2e
	$(BIN)/python -m tests.benchmarks.oracle_power

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("distillgate needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
