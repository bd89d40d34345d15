PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest -n 2 --dist loadfile

.PHONY: demo test test-gpu simgpu test-oldest test-install lint bench

demo: $(VENV)/.installed
	$(BIN)/lightning-gpuprof demo

# tests/gpu runs on the simulated GPU, in a child of whichever worker is free.
test: $(VENV)/.installed-dev
	$(BIN)/python $(PYTEST)

# On a real GPU alone.
test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/gpu --gpu=real

# Builds the simulated GPU, and fails where it does not fit.
simgpu: $(VENV)/.installed-dev
	$(BIN)/python -m tests.simgpu true

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python $(PYTEST)

# Each form is installed outside the checkout, and runs the demo there.
FORMS ?= wheel sdist git
test-install: $(VENV)/.installed-dev
	$(BIN)/python -m tests.support.installs $(FORMS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-dev .venv-peers/.installed
	PEERS_PYTHON=$(abspath .venv-peers/bin/python) $(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed

.venv-oldest/.installed: pyproject.toml tests/oldest.txt
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint tests/oldest.txt --editable ".[dev]"
	touch $@

.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@
