# `make demo` and `make test` create the environment that they need, and refresh it when pyproject.toml changes.

PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
CHOSEN := not thorough
ON_OTHER_TRITONS := -k "hopper or early_start"
IN_OTHER_INTERPRETERS := tests/paged/test_paged_features.py tests/paged/test_paged_eight_bit.py \
	tests/paged/test_cache_write.py tests/encoder/test_encoder_chains.py tests/attention8/test_8bit_compute.py \
	tests/gemm/test_gemm_split_k.py tests/rows/test_rows_strides.py tests/latent/test_latent_indices.py
ARCH ?= sm_90
STRESS ?= random_cases sanitizers repeats soak
JOBS ?= auto
VLLM_RELEASES ?= 0.26 0.36
PACKS ?= build/packs
PROVEN_PACKS := $(PACKS)/triton-3.8 $(PACKS)/triton-3.9

# An environment that is used once need not byte-compile all of PyTorch: Python caches the few modules that it imports.
ifdef CI
PIP_INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
else
PIP_INSTALL := $(BIN)/pip install
endif

.PHONY: demo test test-all lint test-library test-interpreter test-vllm stress
.PHONY: prove-packs build-packs check-packs $(PROVEN_PACKS)

demo: $(VENV)/installed-transformers
	$(BIN)/octile demo

test: lint test-library
ifeq ($(shell uname -s),Linux)  # Triton has wheels for nothing else
test: test-interpreter test-triton-3.6
test-all: test-triton-3.9 test-interpreter-3.6 test-interpreter-3.9
endif

test-all: CHOSEN := thorough or not thorough
test-all: ON_OTHER_TRITONS :=
test-all: test

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The reference back end, compilation for GPUs that are not here, and the kernels of any GPU that is.
test-library: $(VENV)/installed-dev
	$(PYTEST) -m "$(CHOSEN)"

# The interpreter must be switched on before Triton is imported, so it gets a process of its own.
test-interpreter: $(VENV)/installed-dev
	TRITON_INTERPRET=1 $(PYTEST) -m "kernels and ($(CHOSEN))"

# Each release's interpreter has its own quirks, so a few tests of every portable kernel run in the others too.
test-interpreter-%: $(VENV)/installed-dev $(VENV)/triton-%
	TRITON_INTERPRET=1 PYTHONPATH="$(abspath $(VENV)/triton-$*)" $(PYTEST) -m "kernels and not thorough" $(IN_OTHER_INTERPRETERS)

test-triton-%: $(VENV)/installed-dev $(VENV)/triton-%
	PYTHONPATH="$(abspath $(VENV)/triton-$*)" $(PYTEST) -m "$(CHOSEN)" $(ON_OTHER_TRITONS) tests/compile

# Each release of vLLM pins its own PyTorch, so it gets an environment of its own. No GPU is needed.
test-vllm: $(VLLM_RELEASES:%=test-vllm-%)

test-vllm-%: $(VENV)/vllm-%/installed
	env -u PYTHONDONTWRITEBYTECODE $(<D)/bin/pytest tests/vllm_plugin

.PRECIOUS: $(VENV)/vllm-%/installed
$(VENV)/vllm-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile --editable '.[vllm]' 'vllm==$*.*' pytest pytest-timeout
	touch $@

# This needs an NVIDIA GPU; docs/testing.md describes it.
stress: $(VENV)/installed-dev
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "make stress needs a GPU")'
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(STRESS:%=tests/stress/%.py)

# Packs built by the newest Tritons give the right results, at the speed of what the installed one compiles.
prove-packs: build-packs
	$(MAKE) check-packs

# This half needs no GPU. Its own build is for the disk cache, where the other half finds the kernels to race against.
build-packs: $(PROVEN_PACKS)
	$(BIN)/octile build $(PACKS)/installed --arch $(ARCH) --preset benchmarks

$(PROVEN_PACKS): $(PACKS)/%: $(VENV)/installed-dev $(VENV)/%
	mkdir -p $(PACKS)
	PYTHONPATH="$(abspath $(VENV)/$*)" $(BIN)/octile build $@ --arch $(ARCH) --preset all --preset benchmarks

check-packs: $(VENV)/installed-dev
	$(BIN)/octile bench pack $(PROVEN_PACKS)
	$(BIN)/octile bench start $(lastword $(PROVEN_PACKS))

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --editable '.[$*]'
	touch $@

.PRECIOUS: $(VENV)/triton-%
$(VENV)/triton-%: | $(BIN)/pip
	$(PIP_INSTALL) --no-deps --target $@ 'triton==$*.*'
