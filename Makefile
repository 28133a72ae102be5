# Every target does its own set-up. It needs Python 3.11 or later and a C++20 compiler, and
# `sanitize` and `fuzz` need Clang with its sanitizers' libraries.

PYTHON ?= python3
CLANG ?= $(or $(shell command -v clang++-19),clang++)
FUZZ_SECONDS ?= 600
VENV := .venv
BIN := $(VENV)/bin
CALLERS_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := $(shell find native -type f)
C_SOURCES := $(shell find native tests benchmarks -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu')

.DELETE_ON_ERROR:
.PHONY: demo build bytecode test test-long test-gpu test-cores test-torch test-torch-quick test-install test-core test-vllm vllm-venv quick soak chaos sanitizers sanitize fuzz lint format compare bench claims clean

demo: build  ## A checked all-reduce benchmark on two local ranks.
	$(BIN)/plait bench all_reduce --ranks 2

build: $(VENV)/plait.stamp  ## Install the package in place. Only a change to C++ needs this again.

# One worker more than there are cores, since many tests mostly wait. A file's tests share fixtures.
WORKERS ?= $(shell expr $$(nproc) + 1)
PYTEST = $(BIN)/pytest -q --numprocesses $(WORKERS) --dist loadfile $(PYTEST_OPTIONS)

# The tests start thousands of processes, which PYTHONDONTWRITEBYTECODE would have compile it all.
bytecode: build $(VENV)/dev.stamp
	$(BIN)/python -m compileall -q src tests

quick: bytecode  ## The tests for the edit loop.
	$(PYTEST) -x -m 'not slow' --ignore tests/unit/kernels tests/unit \
		tests/multiprocess/calls/test_values.py

# In the order of their folders, which has the slowest files first and the unit tests last.
test: bytecode  ## The tests for a change.
	$(PYTEST) --no-loadscope-reorder -m 'not long' --ignore tests/long

test-long: bytecode  ## Chaos, fuzzing, launchers' daemons and the wide matrices.
	$(PYTEST) -m long --timeout 900

# These two need no network. They build with what GPU_PYTHON has, and so must not find .venv's.
GPU_PYTHON ?= python3
HARDWARE = $(GPU_PYTHON) -m tests.long.hardware --results "$(or $(RESULTS),build/$@)" \
	--limits $(LIMITS) --options="$(OPTIONS)"

test-gpu test-cores: PATH := $(CALLERS_PATH)

test-gpu:  ## Values, speed and separate processes on this machine's GPU, within nine minutes.
	$(HARDWARE) $(if $(STAGES),--stages $(STAGES)) $(if $(filter 1,$(REHEARSE)),--rehearse)

test-cores:  ## The CPU engine with a core for each rank, beside Gloo and MPI.
	$(HARDWARE) --stages cores

TORCH ?= 2.8.0 2.9.1 2.10.0 2.11.0 2.12.1 2.14.1
MATRIX = $(PYTHON) tests/frameworks/pytorch/torch_matrix.py
IN_PARALLEL = -- -q --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(PYTEST_OPTIONS)

test-torch:  ## The tests that depend on PyTorch, on each version or interpreter in TORCH.
	$(MATRIX) $(TORCH) $(IN_PARALLEL)

test-torch-quick: bytecode  ## The backend on the oldest and the newest PyTorch.
	$(MATRIX) --quick 2.8.0 2.14.1 $(IN_PARALLEL)

STACKS := build/stacks

.PHONY: test-stacks
test-stacks: $(STACKS)/plait.stamp  ## DeepSpeed, Lightning and torchft, in an environment of their own.
	PATH="$(CURDIR)/$(STACKS)/bin:$$PATH" TORCH_EXTENSIONS_DIR="$(CURDIR)/$(STACKS)/extensions" \
	$(STACKS)/bin/pytest -q $(PYTEST_OPTIONS) \
		$(patsubst %,tests/stacks/test_%.py,deepspeed lightning torchft torchft_training)

$(STACKS)/packages.stamp: requirements/build.txt requirements/stacks.txt
	$(PYTHON) -m venv $(STACKS)
	$(STACKS)/bin/pip install --quiet --disable-pip-version-check $(^:%=-r %)
	touch $@

$(STACKS)/plait.stamp: $(STACKS)/packages.stamp pyproject.toml CMakeLists.txt $(NATIVE)
	PATH="$(CURDIR)/$(STACKS)/bin:$$PATH" REQUIRE_PLAIT_ENGINE=1 \
	$(STACKS)/bin/pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
		--config-settings build-dir=$(STACKS)/native --editable .
	touch $@

.PHONY: test-verbs
test-verbs: bytecode  ## The RDMA transport on the verbs provider, with Soft-RoCE under QEMU. For Debian.
	$(BIN)/python -m tests.verbs.guest build/verbs -v tests/verbs $(PYTEST_OPTIONS)

INSTALLS ?= wheel source_distribution git_url

test-install: build $(VENV)/dev.stamp  ## Install in each way into a clean environment, and use it.
	$(BIN)/pytest --durations 0 $(INSTALLS:%=tests/unit/packaging/installs.py::test_%)

CORE := tests/multiprocess tests/unit/compiler tests/unit/planner

test-core:  ## The core's quick tests on PYTHON, in a clean environment without PyTorch or JAX.
	$(PYTHON) -m venv --clear build/core-venv
	REQUIRE_PLAIT_ENGINE=1 build/core-venv/bin/pip install --quiet --disable-pip-version-check \
		pytest pytest-timeout .
	PATH="$(CURDIR)/build/core-venv/bin:$$PATH" \
	build/core-venv/bin/pytest -q -m 'not slow' $(CORE) --ignore=tests/multiprocess/gpu

VLLM := build/vllm/venv

vllm-venv: $(VLLM)/plait.stamp  ## An environment with a CPU build of vLLM, and this Plait.

test-vllm: vllm-venv  ## The vLLM plug-in, under vLLM itself.
	$(VLLM)/bin/pytest -q tests/stacks/test_vllm.py $(PYTEST_OPTIONS)

soak: build $(VENV)/dev.stamp  ## The property tests with thirty times the cases, and the longest tests.
	$(BIN)/pytest -q --soak 30 --timeout 0 $$(find tests -name 'test_random_*.py') \
		tests/multiprocess/gpu/test_conformance.py tests/long/gpu/test_compiled.py \
		tests/frameworks/examples/test_finetune_example.py \
		tests/frameworks/examples/test_tensor_parallel_example.py

chaos: build $(VENV)/dev.stamp  ## 1,000 jobs, each struck by random faults.
	$(BIN)/python -m tests.long.chaos --rounds 1000

sanitizers: build/sanitizers/build.ninja
	$(BIN)/cmake --build build/sanitizers

sanitize: build $(VENV)/dev.stamp sanitizers  ## ASan, UBSan, TSan, brief fuzzing.
	$(BIN)/pytest tests/long/sanitizers

fuzz: build $(VENV)/dev.stamp build/sanitizers/build.ninja  ## The wire parsers, then the rendezvous.
	$(BIN)/cmake --build build/sanitizers --target wire
	$(BIN)/python -m tests.long.fuzz.wire --seconds $(FUZZ_SECONDS)
	$(BIN)/python -m tests.long.fuzz.rendezvous --seconds $(FUZZ_SECONDS)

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

bench: build $(VENV)/dev.stamp  ## Measure again, and rewrite the tables of docs/reference/performance.md.
	$(BIN)/python benchmarks/page.py $(SECTIONS) $(if $(TEXT),--text "$(TEXT)")

claims: build  ## Write docs/reference/claims.md with the simulator.
	$(BIN)/python benchmarks/claims.py

clean:
	rm -rf $(VENV) build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/build.stamp $(VENV)/dev.stamp: $(VENV)/%.stamp: requirements/%.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(VENV)/plait.stamp: $(VENV)/build.stamp pyproject.toml CMakeLists.txt $(NATIVE)
	REQUIRE_PLAIT_ENGINE=1 \
	$(BIN)/pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
		--config-settings build-dir=build/native --config-settings install.strip=false --editable .
	touch $@

# vLLM's command looks up the version of a package named "vllm", and this build has another name.
$(VLLM)/vllm.stamp: requirements/vllm.txt requirements/build.txt
	$(PYTHON) -m venv --clear $(VLLM)
	$(VLLM)/bin/pip install --quiet --disable-pip-version-check -r requirements/build.txt
	$(VLLM)/bin/pip install --quiet --disable-pip-version-check --no-deps -r $<
	cd $(VLLM)/lib/python*/site-packages && mkdir vllm-0.dist-info && \
		printf 'Name: vllm\nVersion: 0+cpu\n' > vllm-0.dist-info/METADATA
	touch $@

$(VLLM)/plait.stamp: $(VLLM)/vllm.stamp pyproject.toml CMakeLists.txt $(NATIVE)
	REQUIRE_PLAIT_ENGINE=1 PATH="$(CURDIR)/$(VLLM)/bin:$$PATH" \
	$(VLLM)/bin/pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
		--config-settings build-dir=build/vllm/native --editable .
	touch $@

build/sanitizers/build.ninja: | $(VENV)/build.stamp
	$(BIN)/cmake -S . -B $(@D) -G Ninja -DPLAIT_SANITIZERS=ON -DCMAKE_CXX_COMPILER=$(CLANG) \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
		-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
