PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/cudalang/runtime/native/*.[ch])

# Python compiles the few modules of torch and jaxlib that are imported, once. pip would compile them all.
PIP_INSTALL := -m pip install --quiet --no-compile
# Editable installs all write to src/, so those that start together take turns.
IN_TURN := flock pyproject.toml
unexport PYTHONDONTWRITEBYTECODE

PYTEST := -m pytest -n auto --dist worksteal
CONDA ?= micromamba
# What depends on the provider of MLIR or on Python's version.
COMPILER_TESTS := test/backend test/compilation test/frontend test/ops/test_memory.py

.PHONY: demo test lint test-upstream-mlir test-newest

demo: $(VENV)/installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/installed-test
	$(BIN)/python $(PYTEST) $(PYTEST_ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-upstream-mlir: build/upstream-mlir/installed
	CUDALANG_MLIR=upstream $(<D)/bin/python $(PYTEST) $(COMPILER_TESTS) $(PYTEST_ARGS)

test-newest: build/newest/installed
	$(<D)/bin/python $(PYTEST) $(COMPILER_TESTS) $(PYTEST_ARGS)

build/upstream-mlir/installed: PACKAGES = python=3.12 mlir-python-bindings
build/newest/installed: PACKAGES = python
build/%/installed: $(BUILD_INPUTS)
	$(CONDA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge $(PACKAGES) pip
	$(IN_TURN) $(@D)/bin/python $(PIP_INSTALL) --editable . pytest pytest-xdist hypothesis
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(IN_TURN) $(BIN)/python $(PIP_INSTALL) --editable .
	touch $@

$(VENV)/installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(IN_TURN) $(BIN)/python $(PIP_INSTALL) --editable ".[$*]"
	touch $@
