PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv

# Without bytecode, importing vLLM takes three times as long.
unexport PYTHONDONTWRITEBYTECODE
export VLLM_NO_USAGE_STATS := 1
export DO_NOT_TRACK := 1
export VLLM_HOST_IP := 127.0.0.1
export GLOO_SOCKET_IFNAME := lo

# Two workers, with a thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal
INSTALL := $(UV) pip install --quiet

.PHONY: setup demo lint test test-compat

setup: .venv/.installed .vendor/.installed

demo: .venv/.installed
	$(BIN)/python examples/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)
	$(PYTEST) --kernel ascend
	$(PYTEST) --kernel xpu

test-compat: .venv-ipex/.installed .venv-0.30/.installed .vendor/.installed
	.venv-ipex/bin/pytest -q --kernel ipex tests/kernels
	.venv-0.30/bin/pytest -q tests/compat tests/patches tests/diffusion
	.venv-0.30/bin/pytest -q --kernel ascend tests/compat tests/diffusion
	.venv-0.30/bin/pytest -q --kernel xpu tests/compat tests/diffusion

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.installed: pyproject.toml | $(UV)
	$(INSTALL) --python .venv --editable . --group dev
	touch $@

# The vendors' wheels, for their schemas and wrappers. On an import path, torch-npu would break torch.
.vendor/.installed: | $(UV)
	$(INSTALL) --python .venv --no-deps --target .vendor/torch-npu torch-npu==2.14.0
	$(INSTALL) --python .venv --no-deps --target .vendor/vllm-ascend vllm-ascend==0.35.0rc1
	$(INSTALL) --python .venv --no-deps --target .vendor/vllm-xpu-kernels vllm-xpu-kernels==0.1.16.2
	touch $@

.venv-0.30/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable '.[omni]' --group test
	touch $@

.venv-ipex/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable '.[ipex]' --group test setuptools
	touch $@
