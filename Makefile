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
test test-compat test-release test-faults: export OMP_NUM_THREADS := 1
INSTALL := $(UV) pip install --quiet
# What vLLM 0.30 and 0.31 pin.
OLDER_XPU_KERNELS := 0.1.14.1 0.1.15.4
INTEL := build/intel
RELEASE = build/vllm-$(VLLM)
LAYERS ?= *

.PHONY: setup demo lint test test-compat test-release test-wheel test-upstream test-gpu test-fleet intel-compile intel-conformance test-faults sweep

setup: .venv/.installed .vendor/.installed

demo: .venv/.installed
	$(BIN)/python examples/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(IN_PARALLEL)
	$(BIN)/pytest $(IN_PARALLEL) --kernel ascend
	$(BIN)/pytest $(IN_PARALLEL) --kernel xpu

test-compat: .venv-ipex/.installed .venv-0.35/.installed .venv-0.32/.installed .venv-0.30/.installed .venv-0.23/.installed .vendor/.installed
	.venv-ipex/bin/pytest $(IN_PARALLEL) --kernel ipex tests/kernels
	.venv-0.35/bin/pytest $(IN_PARALLEL) tests/engine/layers tests/engine/patches tests/engine/test_images.py
	.venv-0.35/bin/pytest $(IN_PARALLEL) --kernel ascend tests/platforms/ascend
	.venv-0.35/bin/pytest $(IN_PARALLEL) --kernel xpu tests/platforms/xpu/test_platform.py
	.venv-0.32/bin/pytest $(IN_PARALLEL) tests/diffusion/omni
	.venv-0.32/bin/pytest $(IN_PARALLEL) --kernel ascend tests/diffusion/omni
	.venv-0.32/bin/pytest $(IN_PARALLEL) --kernel xpu tests/diffusion/omni
	.venv-0.30/bin/pytest $(IN_PARALLEL) tests/engine/layers tests/engine/patches tests/patching tests/diffusion
	.venv-0.30/bin/pytest $(IN_PARALLEL) --kernel ascend tests/engine/layers tests/diffusion
	.venv-0.30/bin/pytest $(IN_PARALLEL) --kernel xpu tests/engine/layers tests/diffusion \
	    tests/platforms/xpu/test_platform.py tests/platforms/xpu/test_deepseek_v4_sink.py
	.venv-0.23/bin/pytest $(IN_PARALLEL) --kernel ascend tests/platforms/ascend
	for release in $(OLDER_XPU_KERNELS); do \
	    XPU_STANDIN_RELEASE=$$release .venv-0.30/bin/pytest -q --kernel xpu tests/kernels/xpu/test_wheel.py \
	        tests/kernels/xpu/test_standin.py tests/kernels/xpu/test_calls.py::test_whatever_is_accepted_runs_on_a_compiled_kernel || exit; \
	done

# Qualifies a release of vLLM, as in `make test-release VLLM=0.37.0`.
test-release: .vendor/.installed
	@test -n "$(VLLM)" || { echo "Name the release, as in: make test-release VLLM=0.36.0"; exit 2; }
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(RELEASE)
	$(INSTALL) --python $(RELEASE) --editable . --group test vllm==$(VLLM)
	$(RELEASE)/bin/pytest $(IN_PARALLEL) --trust-release tests/engine tests/patching tests/models tests/platforms/cpu
	$(RELEASE)/bin/pytest $(IN_PARALLEL) --trust-release --kernel xpu tests/engine tests/platforms/xpu
	$(RELEASE)/bin/python -m tests.sweep --slice --again --folder $(RELEASE)/sweep

# Builds the sdist, then the wheel from it, and serves a model from a fresh environment.
test-wheel: .venv/.installed
	$(UV) build --quiet --clear --out-dir dist
	$(BIN)/python -m tests.installed dist/*.whl

# The real engine on a CUDA GPU.
test-gpu: .venv/.installed
	$(BIN)/pytest -q tests/gpu/check_engine.py

# /metrics with several workers, engines and API servers.
test-fleet: .venv/.installed
	$(BIN)/pytest -q tests/engine/check_fleet.py

# Every planted fault, against the start-up check and plain `verify`.
test-faults: setup
	$(BIN)/pytest $(IN_PARALLEL) -rP --kernel ascend tests/checks/planted_suite.py
	$(BIN)/pytest $(IN_PARALLEL) -rP --kernel xpu tests/checks/planted_suite.py

# The triton kernel through Intel's toolchain, with no card. LAYERS is a pattern of the layers' names.
intel-compile: $(INTEL)/.installed
	$(BIN)/python -m tests.intel.compile $(INTEL) '$(LAYERS)'

intel-conformance: $(INTEL)/.installed
	LD_PRELOAD="$(CURDIR)/$(INTEL)/opencl/lib/libstdc++.so.6" \
	    $(BIN)/python -m tests.intel.conformance $(INTEL) '$(LAYERS)'

# Every architecture that vLLM and transformers share. It resumes from build/sweep.
sweep: .venv/.installed
	$(BIN)/python -m tests.sweep --page docs/architectures.md

# vLLM's own backend tests, from the sdist of the installed version.
test-upstream: setup
	@test -f "$(VLLM_SDIST)" || { echo "Set VLLM_SDIST to the file vllm-0.36.0.tar.gz."; exit 2; }
	mkdir -p build/upstream
	tar -xzf "$(VLLM_SDIST)" -C build/upstream --strip-components=1 --wildcards '*/tests/v1/attention'
	cd build/upstream && for kernel in torch ascend xpu; do \
	    VLLM_ATTN_PLUGIN_BACKEND=$$kernel VLLM_ATTN_PLUGIN_STRICT=1 \
	    PYTHONPATH="$(CURDIR)/tests/upstream:$(CURDIR)/tests/standins/$$kernel" \
	    "$(CURDIR)/$(BIN)/python" -m pytest -q -p on_plugin_backend --noconftest -k backend_correctness \
	        tests/v1/attention/test_attention_backends.py || exit; \
	done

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

$(INTEL)/.installed: tests/intel/install.sh | .venv/.installed
	sh tests/intel/install.sh $(@D) $(UV) $(BIN)/python
	touch $@

.venv-0.35/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable . --group test vllm==0.35.0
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
