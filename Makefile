PYTHON ?= python3
BIN := .venv/bin
TORCH := 2.13.0
# Every lower bound of setup.cfg, as an exact version.
LOWEST := $(shell sed -n 's/^  *\([A-Za-z0-9_.-]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg)
LOWEST_TORCH := $(patsubst torch==%,%,$(filter torch==%,$(LOWEST)))
ENVIRONMENT = $(PYTHON) .ci/environment.py $(@D)
# Most modules are never imported, so compiling them is left to Python.
INSTALL = $(@D)/bin/pip install --quiet --no-compile
# Many tests start a new process, which would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint docs references bench gpu-check test-flower test-lowest test-tensorflow python

run: .venv/.installed
	$(BIN)/otaflsim run --out runs/first
	$(BIN)/python waveforms/overview.py runs/first

# Each of the checks takes one core.
test: .venv/.installed
	$(MAKE) -j 2 lint docs
	$(BIN)/pytest -n 2 --dist worksteal -q

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

references: .venv/.installed
	$(BIN)/python -m docs.generators

docs: .venv/.installed
	$(BIN)/python -m docs.generators --check
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: .venv/.installed .venv-peers/.installed
	$(BIN)/python -m benchmarks --peers .venv-peers/bin/python $(ARGS)

# It installs nothing, so that it runs on a host without a network.
gpu-check: override PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check: python
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# Flower needs an older typer and rich than constraints.txt has.
test-flower: .venv-flower/.installed
	.venv-flower/bin/pytest -q tests/links/test_flower.py

# These tests lean most on the libraries: tables, figures, the command line and Sionna.
test-lowest: TESTS = tests/core tests/data tests/figures tests/channels/test_sionna.py \
	$(patsubst %,tests/experiments/test_%.py,cli format2 inspect results run tuning)
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest -q $(TESTS)

# Sionna's two lines share one package name, so the TensorFlow line needs its own environment.
test-tensorflow: .venv-tensorflow/.installed
	.venv-tensorflow/bin/python -c "import sionna, tensorflow; assert sionna.__version__[0] == '1'"
	.venv-tensorflow/bin/pytest -q tests/channels tests/links/test_contract.py

python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("otaflsim needs Python 3.11 \
	or later, but $(PYTHON) is %d.%d; name a newer one, as in: make PYTHON=python3.12" \
	% sys.version_info[:2])'

.venv/.installed: setup.cfg constraints.txt | python
	$(ENVIRONMENT) $(TORCH) $(LOWEST_TORCH) --borrow
	$(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@

# The tools that the benchmark compares with are never dependencies.
.venv-peers/.installed: benchmarks/peers.txt | python
	$(ENVIRONMENT) $(TORCH) $(TORCH)
	$(INSTALL) -r benchmarks/peers.txt
	touch $@

.venv-flower/.installed: setup.cfg | python
	$(ENVIRONMENT) $(TORCH) $(TORCH)
	$(INSTALL) -e . flwr==1.42.0 pytest
	touch $@

# Newer releases of click and pyparsing deprecate names that the oldest typer and matplotlib use.
.venv-lowest/.installed: setup.cfg | python
	$(ENVIRONMENT) $(LOWEST_TORCH) $(LOWEST_TORCH)
	printf '%s\n' $(LOWEST) 'click<8.4' 'pyparsing<3.3' > $(@D)/constraints.txt
	$(INSTALL) -c $(@D)/constraints.txt -e ".[cluster,sdr]" \
		hypothesis markdown-it-py openpyxl pytest pyyaml
	touch $@

.venv-tensorflow/.installed: setup.cfg | python
	$(ENVIRONMENT) $(TORCH) $(TORCH)
	$(INSTALL) -e ".[tensorflow]" hypothesis pytest
	touch $@
