# Every target does its own set-up. It needs Python 3.11 or later and a C++20 compiler.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := $(shell find native -type f)
C_SOURCES := $(shell find native tests benchmarks -name '*.h' -o -name '*.c' -o -name '*.cpp')

.PHONY: demo build test quick soak lint format compare clean

demo: build  ## A checked all-reduce benchmark on two local ranks.
	$(BIN)/plait bench all_reduce --ranks 2

build: $(VENV)/plait.stamp  ## Install the package in place. Only a change to C++ needs this again.

test: build $(VENV)/dev.stamp  ## All tests.
	$(BIN)/pytest

quick: build $(VENV)/dev.stamp  ## The tests for the edit loop.
	$(BIN)/pytest -q -x -m 'not slow'

soak: build $(VENV)/dev.stamp  ## The property tests, with thirty times the cases.
	$(BIN)/pytest -q --soak 30 --timeout 0 tests/*/test_random_*.py

lint: build $(VENV)/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: $(VENV)/dev.stamp
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_SOURCES)

compare: build $(VENV)/dev.stamp  ## Measure against Gloo, three MPIs and a bare C loop.
	$(BIN)/python benchmarks/compare.py

clean:
	rm -rf $(VENV) build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/build.stamp $(VENV)/dev.stamp: $(VENV)/%.stamp: requirements/%.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(VENV)/plait.stamp: $(VENV)/build.stamp pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
		--config-settings build-dir=build/native --config-settings install.strip=false --editable .
	touch $@
