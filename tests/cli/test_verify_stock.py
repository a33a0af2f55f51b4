"""`verify --stock` shows each vendor's own backend to be wrong. A platform needs a process of its own."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from tests.support import tiny_models

pytest.importorskip("vllm")

SMALL = ("--kv-cache-memory-bytes=134217728", "--max-num-seqs=4", "--max-model-len=512", "--dtype=bfloat16")


@pytest.fixture
def stock(kernel, tmp_path, pytestconfig):
    def run(model):
        command = [sys.executable, "-m", "tests.support.cli_on_platform", kernel, "verify", "--stock"]
        command += ["--model", model, "--load-format=dummy", "--report", tmp_path / "report.json", *SMALL]
        paths = os.pathsep.join([str(pytestconfig.rootpath), os.environ["PYTHONPATH"]])
        # vllm-ascend writes its settings into the working directory, and its logs under HOME.
        environment = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": paths}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 1, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.only_on("ascend")
def test_vllm_ascend_widens_a_window(stock, tmp_path):
    if not metadata.version("vllm").startswith("0.35."):
        pytest.skip("the vllm-ascend here is for vLLM 0.35; `make test-compat` runs this")
    tiny_models.mistral(tmp_path / "model", window=128)
    out = stock(tmp_path / "model")
    assert "layer 0, row 130 saw keys 2..130; the model asks for 3..130" in out
    assert "stock:CUSTOM" in out


@pytest.mark.only_on("xpu")
def test_intels_wrapper_drops_a_soft_cap(stock, tmp_path):
    tiny_models.gemma2(tmp_path / "model")
    out = stock(tmp_path / "model")
    assert "layer 0, the soft cap of" in out
    assert "stock:FLASH_ATTN" in out
