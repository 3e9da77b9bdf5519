PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: demo compiled test test-all test-slow test-gpu gpu-report chaos bench bench-gpu lint format reference docs

demo: $(VENV)/.installed ## Train the quickstart
	$(BIN)/trainctl fit

test: compiled ## The quick tests
	$(PYTEST) -n 2 -m "not slow and not gpu"

test-slow: compiled
	$(PYTEST) -n 2 -m "slow and not gpu"

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
compiled: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q trainctl benchmarks

test-all: test test-slow ## Those and the slow ones

test-gpu: $(VENV)/.installed-dev ## The CUDA checks
	$(PYTEST) -m gpu

# It installs nothing, so that it also runs on a machine that has torch and no network.
gpu-report: ## Check and time trainctl on this GPU, into gpu-report.md: [DEVICE=cpu] [PARTS=checks] [CIFAR10=DIR]
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(PARTS) --device $(or $(DEVICE),cuda) \
		$(if $(CIFAR10),--cifar10 $(CIFAR10))

chaos: $(VENV)/.installed-dev ## Kill a run and compare the endings: [JOB=toy|chat|detection|sharded] [KILLS=100] [SEED=0]
	$(BIN)/python -m tests.chaos $(if $(JOB),--job $(JOB)) $(if $(KILLS),--kills $(KILLS)) $(if $(SEED),--seed $(SEED))

bench: $(VENV)/.installed-bench ## Time trainctl against its peers: [ROWS='step startup'] [CIFAR10=DIR] [GSM8K=FILE]
	$(BIN)/python -m benchmarks $(ROWS)

bench-gpu: $(VENV)/.installed-bench ## The same on CUDA
	$(BIN)/python -m benchmarks --device cuda $(ROWS)

lint: $(VENV)/.installed-dev ## Style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .

reference: $(VENV)/.installed-dev ## Regenerate the reference pages from the YAML comments, parsers and docstrings
	$(BIN)/python -m tools.reference
	$(BIN)/python -m tools.make_migration_tables

docs: $(VENV)/.installed-dev ## Build the manual into site/. `mkdocs serve` shows it
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed $(VENV)/.installed-bench

# The import lets a machine that has everything, and no network, go on.
$(VENV)/.installed-bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -c 'import hydra, lightning' 2>/dev/null || $(BIN)/python -m pip install --quiet --editable '.[bench]'
	touch $@
