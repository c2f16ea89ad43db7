PYTHON ?= python3
SCALE ?= nightly
# ARGS reaches the command as typed: neither make nor the shell expands a $ in it.
override ARGS := $(value ARGS)
export ARGS
CONSTRAINTS ?= .ci/constraints/newest.txt
EXTRAS := dev
ifneq ($(findstring newest,$(CONSTRAINTS)),)
EXTRAS := dev,peers
endif
VENV ?= .venv
BIN := $(VENV)/bin
WITH_ARGS := $(BIN)/python -c 'import os, shlex, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:], *shlex.split(os.environ["ARGS"])])'
RECIPE := kandinsky5
# With these variables unset, the raw and the preprocessed data lie under the root.
OWN_DATA := env -u DISTILLGATE_DATA_DIR -u DISTILLGATE_PREPROCESSED_DIR -u KANDINSKY5_OVERFIT_DATA_DIR -u KANDINSKY5_OVERFIT_OUTPUT_DIR

.PHONY: demo e2e nightly goldens test test-quick test-cuda gpu-check lint bench studies install constraints

# With CAPTION="green and blue dots drift up", it draws that too, and trains only if it has not yet.
ifdef CAPTION
override CAPTION := $(value CAPTION)
export CAPTION
OWN_CAPTION := resume=true oracle.reference=null 'generation.prompt=$${oc.env:CAPTION}'
endif
# With CLIPS=FOLDER, it learns from those captioned clips. Wan's small VAE keeps real motion best.
ifdef CLIPS
override CLIPS := $(value CLIPS)
export CLIPS
OWN_CLIPS := data.sample=own 'data.raw_dir=$${oc.env:CLIPS}'
demo: RECIPE := wan
endif
demo: install
	@$(OWN_DATA) $(WITH_ARGS) -m workflows.e2e +recipe=$(RECIPE) scale=toy $(OWN_CLIPS) $(OWN_CAPTION)

e2e: install
	@$(WITH_ARGS) -m workflows.e2e +recipe=$(RECIPE)

# The scale is pinned, so a runner that lost its GPU fails instead of passing on mini.
nightly: install
	@$(OWN_DATA) $(WITH_ARGS) -m workflows.e2e +recipe=$(RECIPE) scale=$(SCALE) root=data/$(RECIPE)_nightly

test: install
	@$(WITH_ARGS) -m pytest -n 2 --dist loadfile -m 'not long'

test-quick: install
	@$(WITH_ARGS) -m pytest -n 2 --dist loadfile -m 'not slow and not long'

test-cuda: install
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-cuda needs an NVIDIA GPU")'
	@$(WITH_ARGS) -m pytest -m cuda

gpu-check: install
	@$(WITH_ARGS) -m tests.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m tests.benchmarks.dmd_step
	$(BIN)/python -m tests.benchmarks.dmd_step +recipe=wan
	$(BIN)/python -m tests.benchmarks.data
	$(BIN)/python -m tests.benchmarks.loading
	$(BIN)/python -m tests.benchmarks.attention
	$(BIN)/python -m tests.benchmarks.debug_logging
	$(BIN)/python -m tests.benchmarks.oracle_speed

# Each run has a root of its own, which the studies go on to use.
goldens: install
	@set -e; for recipe in kandinsky5_i2v wan_i2v; do \
		$(OWN_DATA) $(BIN)/python -m workflows.e2e +recipe=$$recipe scale=toy data.sample=dots root=data/$${recipe}_dots; \
	done
	@set -e; for recipe in kandinsky5 kandinsky5_i2v wan wan_i2v wan_a14b wan_a14b_i2v; do for scale in toy mini; do \
		$(OWN_DATA) $(BIN)/python -m workflows.e2e +recipe=$$recipe scale=$$scale; \
	done; done

# What the gate catches. It takes hours.
# REAL names a folder of real reruns, laid out as in docs/goldens.md. CLIPS names a folder of captioned clips.
# CIFAR names a folder for the study of a published model, which adds an hour or more. COMFYUI names your checkout of that.
studies: goldens
	$(BIN)/python -m pytest -n 2 -m long
	$(BIN)/python -m tests.benchmarks.verdicts data/kandinsky5_toy
	$(BIN)/python -m tests.benchmarks.verdicts data/kandinsky5_e2e
	$(BIN)/python -m tests.benchmarks.faults data/kandinsky5_e2e
	$(BIN)/python -m tests.benchmarks.verdicts data/wan_i2v_toy
	$(BIN)/python -m tests.benchmarks.verdicts data/kandinsky5_i2v_toy
	$(BIN)/python -m tests.benchmarks.verdicts data/wan_a14b_i2v_toy "copies its first frame"
	$(BIN)/python -m tests.benchmarks.grading data/grading
	$(BIN)/python -m tests.benchmarks.real_wan
	$(BIN)/python -m tests.benchmarks.oracle_power
	$(if $(REAL),$(BIN)/python -m tests.benchmarks.oracle_real $(REAL))
	$(if $(CLIPS),$(OWN_DATA) $(BIN)/python -m workflows.e2e +recipe=wan scale=toy $(OWN_CLIPS) evaluation.gate=false)
	$(if $(CLIPS),$(BIN)/python -m tests.benchmarks.real_motion data/wan_clips data/real_motion)
	$(BIN)/python -m tests.benchmarks.alarms data/kandinsky5_toy
	$(BIN)/python -m tests.benchmarks.ranks data/kandinsky5_toy
	$(BIN)/python -m tests.benchmarks.plans
	$(BIN)/python -m tests.benchmarks.slurm
	$(BIN)/python -m tests.benchmarks.comfyui
	$(if $(CIFAR),$(BIN)/python -m tests.benchmarks.cifar $(CIFAR))

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("distillgate needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS)) --editable '.[$(EXTRAS)]'
	touch $@

# Needs uv. Pins that still fit are kept, unless ARGS=--upgrade.
COMPILE := uv pip compile --quiet pyproject.toml --extra dev --universal --python-version 3.11 --no-header --no-annotate
constraints:
	$(COMPILE) $(ARGS) --output-file .ci/constraints/newest.txt --extra peers
	$(COMPILE) $(ARGS) --output-file .ci/constraints/oldest.txt --constraint .ci/constraints/floors.in
