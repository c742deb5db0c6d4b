# Every target does its own set-up, in a virtual environment inside the checkout.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.16.0
OLDEST_TORCH := torch==2.11.0
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15
# CUDA kernels would double the build's time on a machine that cannot run them.
FUSED_RESIDUAL_CUDA ?= $(if $(shell command -v nvidia-smi),,0)

BIN := $(abspath $(VENV))/bin
BUILD_ENV = PATH="$(BIN):$$PATH" FUSED_RESIDUAL_CUDA=$(FUSED_RESIDUAL_CUDA)
CXX_FILES = $(shell find csrc tests/native -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
GPU_TESTS := tests/test_layouts.py tests/test_norm.py tests/test_compact.py
OPERATION_TESTS := $(addprefix tests/test_,$(addsuffix .py,accuracy aliasing compact derivatives in_place layouts \
  norm odd_operands patching resources saved_tensors torch_features))

.PHONY: bench bench-full test test-slow lint build cuda-check test-versions test-sanitized test-simulated gpu-check clean

bench: build
	$(BIN)/python -m pytest benchmarks

bench-full: build
	$(BIN)/python -m pytest benchmarks --full

test: build
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

test-slow: build
	$(BIN)/python -m pytest -m slow -s $(PYTEST_FLAGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

$(VENV)/.ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt
	touch $@

# ninja recompiles only what changed.
build: $(VENV)/.ready
	$(BUILD_ENV) $(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/pip show --quiet fused-residual 2>/dev/null || \
	  $(BUILD_ENV) $(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .

# Builds a package of its own in folder $(2) with Python $(1), so that the checkout's extension stays as it is.
build-aside = $(1) setup.py --quiet build --build-base $(2) --build-lib $(2)/lib

# Needs nvcc, and no GPU.
cuda-check: $(VENV)/.ready
	$(BUILD_ENV) FUSED_RESIDUAL_CUDA=1 TORCH_CUDA_ARCH_LIST=9.0 $(call build-aside,python,build/cuda)
	PYTHONPATH=build/cuda/lib $(BIN)/python scripts/check_machine_code.py

test-versions:
	$(MAKE) test-version VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) TORCH=$(OLDEST_TORCH)
	$(MAKE) test-version VENV=.venv-newest PYTHON=$(NEWEST_PYTHON)

.PHONY: test-version
test-version: FOLDER = build/$(notdir $(VENV))
test-version: $(VENV)/.ready
	PATH="$(BIN):$$PATH" TORCH_CUDA_ARCH_LIST=$${TORCH_CUDA_ARCH_LIST:-9.0+PTX} $(call build-aside,python,$(FOLDER))
	PYTHONPATH=$(abspath $(FOLDER))/lib $(BIN)/python -m pytest -m 'not slow and not native' $(PYTEST_FLAGS)

# Python is not instrumented, so the sanitizer's runtime is preloaded, with the C++ library whose exceptions it hooks.
test-sanitized: SANITIZE := -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
test-sanitized: $(VENV)/.ready
	$(BUILD_ENV) FUSED_RESIDUAL_CUDA=0 FUSED_RESIDUAL_FLAGS='-O1 $(SANITIZE)' \
	  $(call build-aside,python,build/sanitized)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$(abspath build/sanitized/lib) $(BIN)/python -m pytest --capture=sys \
	  -k 'not no_leak' $(OPERATION_TESTS) tests/test_compiled_kernels.py tests/test_interface.py $(PYTEST_FLAGS)

# Links the checkout's objects again, behind a file that runs the CUDA thread bodies in place of the CPU kernels.
test-simulated: GRID := build/simulated/simulated_grid.o
test-simulated: SIMULATED := PYTHONPATH=$(abspath build/simulated/lib) $(BIN)/python
test-simulated: build
	mkdir -p $(dir $(GRID))
	$(CXX) -std=c++20 -O1 -ffp-contract=off -fPIC -c tests/native/simulated_grid.cpp -o $(GRID) \
	  -I"$$($(BIN)/python -c 'import torch; print(torch.__path__[0])')/include"
	$(BUILD_ENV) LDFLAGS='$(GRID) -Wl,--allow-multiple-definition' \
	  $(call build-aside,python,build/simulated) --build-temp build/temp.inplace --force
	$(SIMULATED) -m fused_residual info | grep simulated_grid
	$(SIMULATED) -m pytest -m 'not slow and not cuda' $(OPERATION_TESTS) \
	  tests/test_opinfo.py tests/test_training.py $(PYTEST_FLAGS)

# Offline, with the torch, pytest and pandas that $(PYTHON) already has.
gpu-check: export PYTHONPATH := $(abspath build/gpu/lib):$(PYTHONPATH)
# torch 2.11's pool of compile workers can hang for five minutes at exit.
gpu-check: export TORCHINDUCTOR_COMPILE_THREADS := 1
gpu-check:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "no GPU"'
	FUSED_RESIDUAL_CUDA=1 $(call build-aside,$(PYTHON),build/gpu)
	$(PYTHON) -m pytest -q -m 'cuda and not slow' $$($(PYTHON) -c 'import xdist; print("-n auto --maxprocesses 13")' 2>/dev/null)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=fused_residual \
	  $(PYTHON) -m pytest -q -m 'cuda and not slow' $(GPU_TESTS) \
	  -k '(matches_stock and silu) or every_length or result_is_unchanged or gradients_in_any_layout or whole_vectors'
	$(PYTHON) -m pytest benchmarks --device cuda --out \
	  results/$$($(PYTHON) -c 'import torch; print(torch.cuda.get_device_name().lower().replace(" ", "-"))')

clean:
	rm -rf build python/*.egg-info python/fused_residual/*.so python/fused_residual/_build.json
