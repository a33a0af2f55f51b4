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

.PHONY: setup demo lint test test-compat

setup: .venv/.installed

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.installed: pyproject.toml | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --editable . --group dev
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)
