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
IN_PARALLEL := -q -n 2 --dist worksteal
test test-compat test-release test-slow: export OMP_NUM_THREADS := 1
INSTALL := $(UV) pip install --quiet
# What vLLM 0.30 and 0.31 pin.
OLDER_XPU_KERNELS := 0.1.14.1 0.1.15.4
OLDER := ipex 0.35 0.32 0.30 0.23
ON_ASCEND := tests/platforms/ascend $(addprefix tests/engine/test_,tiny_models.py images.py whisper.py)
INTEL := build/intel
RELEASE = build/vllm-$(VLLM)
LAYERS ?= *

.PHONY: help setup demo lint test test-compat test-slow test-gpu test-release sweep intel

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F '|' '{ printf "make %-13s %s\n", $$1, $$2 }'

setup: .venv/.installed .vendor/.installed ## Install into .venv, and unpack the vendors' wheels into .vendor

demo: .venv/.installed ## Generate and embed with two small models
	$(BIN)/python examples/demo.py

lint: setup ## ruff, mypy and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint ## Lint, then pytest on vLLM 0.36: plain, on each vendor's stand-in, and on a faked XPU
	$(BIN)/pytest $(IN_PARALLEL)
	$(BIN)/pytest $(IN_PARALLEL) --kernel ascend
	$(BIN)/pytest $(IN_PARALLEL) --kernel xpu
	$(BIN)/pytest -q --platform xpu tests/platforms/xpu

test-compat: $(OLDER:%=.venv-%/.installed) setup ## Older vLLMs, vllm-ascend, vllm-omni, IPEX, and the built wheel
	.venv-ipex/bin/pytest $(IN_PARALLEL) --kernel ipex tests/kernels
	.venv-0.35/bin/pytest $(IN_PARALLEL) tests/engine/layers tests/engine/patches tests/engine/test_images.py \
	    tests/blocks/test_latent_blocks.py
	.venv-0.35/bin/pytest $(IN_PARALLEL) --platform ascend $(ON_ASCEND)
	.venv-0.35/bin/pytest -q --kernel ascend tests/cli/test_verify_stock.py
	.venv-0.35/bin/pytest -q --platform xpu tests/platforms/xpu
	.venv-0.32/bin/pytest $(IN_PARALLEL) tests/diffusion/omni
	.venv-0.32/bin/pytest $(IN_PARALLEL) --kernel ascend tests/diffusion/omni
	.venv-0.32/bin/pytest $(IN_PARALLEL) --kernel xpu tests/diffusion/omni
	.venv-0.30/bin/pytest $(IN_PARALLEL) tests/engine/layers tests/engine/patches tests/patching tests/diffusion
	.venv-0.30/bin/pytest $(IN_PARALLEL) --kernel ascend tests/engine/layers tests/diffusion
	.venv-0.30/bin/pytest $(IN_PARALLEL) --kernel xpu tests/engine/layers tests/diffusion tests/platforms/xpu/test_deepseek_v4_sink.py
	.venv-0.30/bin/pytest -q --platform xpu tests/platforms/xpu
	.venv-0.23/bin/pytest $(IN_PARALLEL) --platform ascend $(ON_ASCEND)
	for release in $(OLDER_XPU_KERNELS); do \
	    XPU_STANDIN_RELEASE=$$release .venv-0.30/bin/pytest -q --kernel xpu tests/kernels/xpu/test_wheel.py \
	        tests/kernels/xpu/test_standin.py tests/kernels/xpu/test_calls.py::test_whatever_is_accepted_runs_on_a_compiled_kernel || exit; \
	done
	$(UV) build --quiet --clear --out-dir dist
	$(BIN)/python -m tools.installed dist/*.whl

test-slow: setup .venv-0.35/.installed ## The README's commands, /metrics with several engines, and every planted fault
	$(BIN)/pytest -q -m slow tests/engine tests/test_readme.py
	$(BIN)/pytest $(IN_PARALLEL) -rP -m slow --kernel ascend tests/checks
	$(BIN)/pytest $(IN_PARALLEL) -rP -m slow --kernel xpu tests/checks

test-gpu: .venv/.installed ## The real engine on a CUDA GPU
	$(BIN)/pytest -q -m gpu tests/gpu

test-release: .vendor/.installed ## Qualify a release of vLLM, as in: make test-release VLLM=0.37.0
	@test -n "$(VLLM)" || { echo "Name the release, as in: make test-release VLLM=0.36.0"; exit 2; }
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(RELEASE)
	$(INSTALL) --python $(RELEASE) --editable . --group test vllm==$(VLLM)
	$(RELEASE)/bin/pytest $(IN_PARALLEL) --trust-release tests/engine tests/patching tests/models tests/platforms/cpu
	$(RELEASE)/bin/pytest $(IN_PARALLEL) --trust-release --kernel xpu tests/engine tests/platforms/xpu
	$(RELEASE)/bin/pytest -q --trust-release --platform xpu tests/platforms/xpu
	$(RELEASE)/bin/python -m tools.sweep --slice --again --folder $(RELEASE)/sweep

sweep: .venv/.installed ## Every architecture that vLLM and transformers share. It resumes from build/sweep
	$(BIN)/python -m tools.sweep --page docs/reference/architectures.md

intel: $(INTEL)/.installed ## Compile and run triton with Intel's toolchain. LAYERS='float16*' picks layers
	$(BIN)/python -m tools.intel.compile $(INTEL) '$(LAYERS)'
	LD_PRELOAD="$(CURDIR)/$(INTEL)/opencl/lib/libstdc++.so.6" \
	    $(BIN)/python -m tools.intel.conformance $(INTEL) '$(LAYERS)'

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
	$(INSTALL) --python .venv --no-deps --target .vendor/vllm-ascend-0.23 vllm-ascend==0.23.0
	$(INSTALL) --python .venv --no-deps --target .vendor/vllm-xpu-kernels vllm-xpu-kernels==0.1.16.2
	for release in $(OLDER_XPU_KERNELS); do \
	    $(INSTALL) --python .venv --no-deps --target .vendor/vllm-xpu-kernels-$$release vllm-xpu-kernels==$$release || exit; \
	done
	touch $@

$(INTEL)/.installed: tools/intel/install.sh | .venv/.installed
	sh tools/intel/install.sh $(@D) $(UV) $(BIN)/python
	touch $@

# This and .venv-0.23 have the transformers that vllm-ascend pins.
.venv-0.35/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable . --group test vllm==0.35.0 transformers==5.19.0
	touch $@

.venv-0.32/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable . --group test vllm==0.32.0 vllm-omni==0.32.0rc1
	touch $@

.venv-0.30/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable '.[omni]' --group test
	touch $@

.venv-0.23/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable . --group test vllm==0.23.0 transformers==5.5.4
	touch $@

.venv-ipex/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable '.[ipex]' --group test setuptools
	touch $@
