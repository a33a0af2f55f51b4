"""The command line beside the real vllm-ascend. As for `doctor`, no worker has been imported at first."""

import os
from unittest.mock import patch

import pytest
import vllm
from vllm.platforms import current_platform

from tests.platforms.ascend.on_runner.device import HAS_V1_RUNNER, WORKER
from tests.support import tiny_models
from tests.support.layers import plugin  # noqa: F401
from vllm_attn_plugin.cli.doctor import questions
from vllm_attn_plugin.cli.main import main
from vllm_attn_plugin.platforms.ascend.stock import CAUSAL_WINDOW, ENCODER_WINDOW, SPAN_STEPS


@pytest.fixture
def cli(capfd):
    """The output of a command that must succeed. vLLM 0.23 needs the file behind standard output."""

    def run(*arguments):
        with patch.dict(os.environ):
            code = main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        assert code == 0, out + err
        return out

    return run


def test_doctor_finds_the_faults_of_this_release():
    answers = {name: value for answer in questions.engine() for name, value in answer.items()}
    assert answers["starts"] and answers["auto_serves"]
    assert all(answers[f"patch {name}"] for name in (CAUSAL_WINDOW, ENCODER_WINDOW, SPAN_STEPS))
    assert answers["patch ascend_v1_spans"] == HAS_V1_RUNNER


def test_explain_and_verify(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "LLM", vllm.LLM.func)  # the command passes the worker itself
    tiny_models.mistral(tmp_path)
    with monkeypatch.context() as no_npu:  # or vLLM names a device that only the real torch-npu adds to torch
        no_npu.setattr(type(current_platform), "is_out_of_tree", lambda platform: False)
        assert CAUSAL_WINDOW in cli("explain", tmp_path, "--dtype", "float16")
    options = ["--model", tmp_path, "--report", tmp_path / "report.json", "--dtype=float16", "--json"]
    options += [f"--worker-cls={WORKER}", "--enforce-eager", f"--kv-cache-memory-bytes={2**27}"]
    assert CAUSAL_WINDOW in cli("verify", *options, "--max-model-len=128", "--max-num-seqs=4")
