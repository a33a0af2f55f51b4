import json
from dataclasses import replace

import pytest

from tests.support import tiny_models
from tests.support.sabotage import sabotage
from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.verify import command, sweep
from vllm_attn_plugin.kernels.torch.kernel import KERNEL


@pytest.fixture
def small_cases(monkeypatch):
    monkeypatch.setattr(sweep, "QUICK_SIZE", 5e6)
    monkeypatch.setattr(command, "QUICK_SECONDS", 600)


def test_a_right_kernel(cli, engine_kernel, small_cases):
    code, out, _ = cli("verify", "--kernel", f" {engine_kernel.upper()}")
    cells = {line[:18].strip(): line[18:] for line in out.splitlines()}
    assert code == 0
    assert cells["spans"].startswith("ok")
    assert cells["soft cap"].startswith("ok" if engine_kernel == "torch" else "falls back")
    assert "report" not in out


@pytest.mark.only_on("ascend", "xpu")
def test_the_smallest_failure_names_its_keys_and_is_filed(cli, kernel, small_cases, monkeypatch, tmp_path):
    sabotage(monkeypatch, kernel, "window one key too wide")
    code, out, _ = cli("verify", "--kernel", kernel, "--report", report := tmp_path / "my report.json")
    data = json.loads(report.read_text())
    assert (code, data["ok"]) == (1, False)
    assert "FAILED" in out
    assert "failed" not in data["features"]["causal"][kernel]
    assert data["smallest_failure"]["case"].count("Visibility") == 1
    assert "saw keys" in data["smallest_failure"]["fault"]
    assert "torch" in data["versions"]


def test_cases_that_time_ran_out_on_are_not_called_passed(cli, monkeypatch):
    monkeypatch.setattr(command, "QUICK_SECONDS", -1)
    code, out, _ = cli("verify", "--kernel", "torch")
    assert code == 3
    assert "0 cases passed" in out
    assert "--full runs them" in out


@pytest.fixture
def verify_model(cli, monkeypatch, tmp_path):
    from vllm.distributed import cleanup_dist_env_and_memory

    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    small = ("--kv-cache-memory-bytes", 2**27, "--max-num-seqs", 4, "--report", tmp_path / "report.json")
    yield lambda model, *flags: cli("verify", "--json", "--model", model, *small, *flags)
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize(
    ("build", "flags", "topic"),
    [
        (tiny_models.gemma3, ["--dtype", "bfloat16"], "an image span"),
        (tiny_models.modernbert, ["--dtype", "float32"], "a long prompt, beyond the window of 9"),
        (None, ["--dtype", "float32"], "cross attention"),
    ],
    ids=["images", "encoder", "audio"],
)
def test_a_model_that_the_engine_gets_right(verify_model, tmp_path, build, flags, topic):
    outcome = verify_model(tmp_path if build and build(tmp_path) else "openai/whisper-tiny", *flags)
    assert outcome.code == 0, outcome.out
    assert outcome.data["backends"] == ["PLUGIN_TORCH"]
    assert outcome.data["inputs"][-1]["input"] == topic


def test_a_model_whose_window_is_one_key_too_wide(verify_model, tmp_path, monkeypatch):
    lower = KERNEL.lower
    monkeypatch.setattr(
        type(KERNEL), "lower", lambda _, batch, *rest: lower(replace(batch, window=batch.window + 1), *rest)
    )
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")
    tiny_models.mistral(tmp_path, window=40)
    outcome = verify_model(tmp_path, "--dtype", "float32")
    assert outcome.code == 1
    assert [row["ok"] for row in outcome.data["inputs"]] == [True, False, False]
