PYTHON ?= python3
BIN := .venv/bin
# Many tests start a new process, which would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint docs references bench gpu-check

run: .venv/.installed
	$(BIN)/otaflsim run --out runs/first
	$(BIN)/python waveforms/overview.py runs/first

test: lint docs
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
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# The tools that the benchmark compares with are never dependencies.
.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet torch==2.13.0
	.venv-peers/bin/pip install --quiet -r benchmarks/peers.txt
	touch $@

# torch goes in first, so that no other package chooses its build. Most modules are never
# imported, so compiling them is left to Python.
.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@

# Sionna's two lines share one package name, so the TensorFlow line needs its own environment.
.PHONY: test-tensorflow
test-tensorflow: .venv-tensorflow/.installed
	.venv-tensorflow/bin/python -c "import sionna, tensorflow; assert sionna.__version__[0] == '1'"
	.venv-tensorflow/bin/pytest -q tests/channels tests/links/test_contract.py

.venv-tensorflow/.installed: setup.cfg
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/pip install --quiet torch==2.13.0
	.venv-tensorflow/bin/pip install --quiet -e ".[tensorflow]" hypothesis pytest
	touch $@
