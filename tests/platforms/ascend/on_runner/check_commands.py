"""The command line beside the real vllm-ascend. As for `doctor`, no worker has been imported at first."""

import vllm

from tests.cli.conftest import cli  # noqa: F401
from tests.platforms.ascend.on_runner.device import HAS_V1_RUNNER, WORKER
from tests.support import tiny_models
from tests.support.layers import plugin  # noqa: F401
from vllm_attn_plugin.cli.doctor import probes
from vllm_attn_plugin.platforms.ascend.stock import CAUSAL_WINDOW, ENCODER_WINDOW, SPAN_STEPS

# ruff: noqa: F811


def test_doctor_finds_the_faults_of_this_release():
    answers = {name: value for answer in probes.engine() for name, value in answer.items()}
    assert answers["starts"] and answers["auto_serves"]
    assert all(answers[f"patch {name}"] for name in (CAUSAL_WINDOW, ENCODER_WINDOW, SPAN_STEPS))
    assert answers["patch ascend_v1_spans"] == HAS_V1_RUNNER


def test_explain_and_verify(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "LLM", vllm.LLM.func)  # the command passes the worker itself
    tiny_models.mistral(tmp_path)
    explained = cli("explain", tmp_path, "--dtype", "float16")
    assert explained.code == 0 and CAUSAL_WINDOW in explained.out, explained
    options = ["--model", tmp_path, "--report", tmp_path / "report.json", "--dtype=float16", "--json"]
    options += [f"--worker-cls={WORKER}", "--enforce-eager", f"--kv-cache-memory-bytes={2**27}"]
    verified = cli("verify", *options, "--max-model-len=128", "--max-num-seqs=4")
    assert verified.code == 0 and CAUSAL_WINDOW in verified.out, verified.out
