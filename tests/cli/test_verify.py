import json
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import transformers

from tests.support import tiny_models
from tests.support.sabotage import sabotage
from vllm_attn_plugin import settings
from vllm_attn_plugin.cli.verify import conformance
from vllm_attn_plugin.kernels.latent import in_torch
from vllm_attn_plugin.kernels.torch.kernel import KERNEL


@pytest.fixture
def small_cases(monkeypatch):
    for name in ("CASES", "LIMIT_CASES"):
        small = [case for case in getattr(conformance, name) if case.size < 5e6 and not case.blocks]
        monkeypatch.setattr(conformance, name, small)
    monkeypatch.setattr(conformance, "LATENT_CASES", conformance.LATENT_CASES[:2])


def test_a_right_kernel(cli, engine_kernel, small_cases):
    code, out, _ = cli("verify", "--kernel", f" {engine_kernel.upper()}")
    cells = {line[:18].strip(): line[18:] for line in out.splitlines()}
    assert code == 0
    assert cells["spans"].startswith("ok")
    assert cells["soft cap"].startswith("falls back" if engine_kernel == "xpu" else "ok")
    assert cells["latent attention"].startswith("ok 2/2" if engine_kernel == "torch" else "falls back")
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


def test_one_case_left_out_is_no_pass(cli, small_cases, monkeypatch):
    monkeypatch.setattr(conformance, "time", SimpleNamespace(monotonic=count().__next__))
    code, out, _ = cli("verify", "--kernel", "torch", "--time-limit", 3)
    assert code == 3
    assert "3 cases passed and 0 failed" in out
    assert "were not run" in out


def test_a_kernel_that_would_serve_but_is_unavailable_is_no_pass(cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(conformance, "CASES", conformance.CASES[:1])
    monkeypatch.setattr(conformance, "LIMIT_CASES", ())
    monkeypatch.setattr(conformance, "LATENT_CASES", conformance.LATENT_CASES[:1])
    assert cli("verify").code == 0
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "ascend")
    code, out, _ = cli("verify")
    assert code == 3
    assert "The ascend kernel was not run" in out


@pytest.mark.parametrize(
    ("build", "flags", "topic"),
    [
        (tiny_models.gemma3, ["--dtype", "bfloat16"], "an image span"),
        (tiny_models.modernbert, ["--dtype", "float32"], "a long prompt, beyond the window of 9"),
        (tiny_models.mistral, ["--dtype", "float32", "--kv-cache-dtype", "fp8"], "a cached prefix"),
        (None, ["--dtype", "float32"], "cross attention"),
    ],
    ids=["images", "encoder", "fp8", "audio"],
)
def test_a_model_that_the_engine_gets_right(verify_model, tmp_path, build, flags, topic):
    outcome = verify_model(tmp_path if build and build(tmp_path) else "openai/whisper-tiny", *flags)
    assert outcome.code == 0, outcome.out
    assert outcome.data["backends"] == ["PLUGIN_TORCH"]
    assert topic in [row["input"] for row in outcome.data["inputs"]]
    assert {block["ok"] for block in outcome.data["blocks"]} == {True}
    assert {layer["probe"] for layer in outcome.data["layers"]} == {"passed"}


@pytest.fixture
def wide_window(monkeypatch):
    lower = KERNEL.lower
    monkeypatch.setattr(
        type(KERNEL), "lower", lambda _, batch, *rest: lower(replace(batch, window=batch.window + 1), *rest)
    )
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")


def test_a_model_whose_window_is_one_key_too_wide(verify_model, tmp_path, wide_window):
    tiny_models.mistral(tmp_path, window=40)
    outcome = verify_model(tmp_path, "--dtype", "float32")
    assert outcome.code == 1
    assert [row["ok"] for row in outcome.data["inputs"]] == [True, False, False, False]
    assert outcome.data["first_wrong"] == "model.layers.0.self_attn"
    assert 40 <= outcome.data["blocks"][0]["position"] < 48  # the first rows may give that key no weight
    assert "The probe failed there too" in outcome.data["verdict"]


def test_the_probe_needs_no_weights_and_sees_one_key_in_bfloat16(verify_model, tmp_path, wide_window):
    config = transformers.MistralConfig(**tiny_models.SHAPE, num_key_value_heads=1)
    config.architectures = ["MistralForCausalLM"]
    config.sliding_window, config.max_position_embeddings = 4096, 8192
    config.save_pretrained(tmp_path)
    outcome = verify_model(tmp_path, "--dtype", "bfloat16", "--load-format", "dummy", "--skip-tokenizer-init")
    assert (outcome.code, outcome.data.get("inputs")) == (1, []), outcome.out
    assert outcome.data["problems"] == ["layer 0, row 4096 saw keys 0..4096; the model asks for 1..4096"]


@pytest.mark.only_on("xpu")
def test_a_pass_on_the_self_checks_fallback_is_a_failure(verify_model, kernel, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv(settings.BACKEND_VARIABLE, kernel)
    sabotage(monkeypatch, kernel, "window one key too wide")
    tiny_models.mistral(tmp_path)
    outcome = verify_model(tmp_path, "--dtype", "float16", "--load-format", "dummy")
    layer, (problem,) = outcome.data["layers"][0], outcome.data["problems"]
    assert outcome.code == 1
    assert (layer["kernel"], layer["fell_back_from"], layer["probe"]) == ("torch", kernel, "passed")
    assert problem.startswith(f"the {kernel} kernel: it failed its self-check")


def test_an_option_that_vllm_rejects_is_named(verify_model, tmp_path):
    tiny_models.mistral(tmp_path)
    outcome = verify_model(tmp_path, "--block-size", 0)
    assert outcome.code == 1
    assert outcome.data["error"].startswith("--block-size 0: ")


@pytest.mark.only_on("ascend")
def test_a_dead_device_ends_the_run_with_the_error_that_killed_it(cli, tmp_path, monkeypatch):
    from torch_npu.device import FailingQueue

    with FailingQueue(monkeypatch):
        outcome = cli("verify", "--kernel", "ascend", "--json", "--report", tmp_path / "report.json")
    assert outcome.code == 1
    assert "runs no more operators after this error" in outcome.data["error"]


def test_a_wrong_latent_kernel_fails(cli, small_cases, monkeypatch, tmp_path):
    monkeypatch.setattr(conformance, "CASES", conformance.CASES[:1])
    monkeypatch.setattr(in_torch, "attend", lambda call, own=in_torch.attend: own(call) * 1.1)
    outcome = cli("verify", "--kernel", "torch", "--json", "--report", tmp_path / "report.json")
    assert (outcome.code, outcome.data["smallest_failure"]["case"]) == (1, "a range")
