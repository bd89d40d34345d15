PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest -n 2 --dist loadfile

# The tests whose results depend most on the release of torch.
TORCH_TESTS := tests/capture tests/estimation tests/gpu tests/torch_internals
# torch, and the packages whose versions it dictates.
TORCH_FAMILY := torch|torchvision|triton|nvidia-.*|cuda-.*|setuptools|sympy

# $(call install,ENVIRONMENT,PINS,ARGUMENTS). pip itself comes first, as older ones cannot pin a build's back end.
define install
$(1)/bin/python -m pip install --quiet --constraint constraints.txt pip
$(1)/bin/python -m pip install --quiet --constraint $(2) --build-constraint constraints.txt $(3)
endef

.PHONY: demo test test-gpu simgpu test-torch test-oldest test-install lint bench lock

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

# make test-torch TORCH=2.8
test-torch: $(if $(TORCH),.venv-torch-$(TORCH)/.installed)
	$(if $(TORCH),,$(error Name a release of torch, as in make test-torch TORCH=2.8))
	.venv-torch-$(TORCH)/bin/python $(PYTEST) $(TORCH_TESTS)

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

# Renews every pin. With RENEW= it only follows changes to the two inputs.
RENEW ?= --upgrade
lock: .venv-lock/.installed
	.venv-lock/bin/uv pip compile pyproject.toml constraints.in --all-extras --universal --python-version 3.10 \
		$(RENEW) --quiet --no-annotate --custom-compile-command "make lock" --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,$(VENV),constraints.txt,--editable .)
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,$(VENV),constraints.txt,--editable ".[dev]")
	touch $@ $(VENV)/.installed

.venv-torch-%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^($(TORCH_FAMILY))==' constraints.txt > $(@D)/pins.txt
	$(call install,$(@D),$(@D)/pins.txt,"torch==$*.*" --editable ".[dev]")
	touch $@

.venv-oldest/.installed: pyproject.toml constraints.txt tests/oldest.txt
	$(OLDEST_PYTHON) -m venv $(@D)
	$(call install,$(@D),tests/oldest.txt,--editable ".[dev]")
	touch $@

.venv-lock/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	touch $@

.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@
