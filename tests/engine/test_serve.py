"""The engine in spawned processes: `vllm serve`, and two ranks."""

import re

import pytest
import torch
import transformers

pytest.importorskip("vllm")

from tests.support import tiny_models
from tests.support.engines import TOLERANCE, assert_generates_like, engine, generate, token_prompts
from tests.support.server import CHAT_MODEL, serve
from tools import soak
from vllm_attn_plugin import __version__

FLAG = "--attention-backend=PLUGIN_TORCH"
NO_FALLBACKS = {"unavailable": 0, "unsupported": 0, "self_check": 0}


def test_chat_and_a_short_soak(monkeypatch):
    monkeypatch.setenv("VLLM_ATTN_PLUGIN_STRICT", "1")
    with serve(CHAT_MODEL, FLAG, "--max-num-batched-tokens=64", "--max-num-seqs=16") as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post("/v1/chat/completions", messages=question, temperature=0, max_tokens=12)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        requests = list(soak.mixed_requests(24))
        soak.assert_same_as_alone(server, requests, soak.together(server, requests))
        log = server.log.read_text()
        assert server.series("vllm_attn_plugin_layers", "model_name", "kernel") == {(CHAT_MODEL, "torch"): 30}
        assert server.series("vllm_attn_plugin_fallback_layers", "reason") == NO_FALLBACKS
        assert server.series("vllm_attn_plugin_info", "version", "strict") == {(__version__, "1"): 1}
        checked = server.series("vllm_attn_plugin_model_checked", "engine")
    assert checked == {"0": "The model was checked against its reference" in log}
    assert re.search(r"INFO .* 30 +causal, 9/3 heads of 64 +torch +passed\n", log)
    assert "torch, because --attention-backend PLUGIN_TORCH asks for it" in log
    assert "VLLM_ATTN_PLUGIN_STRICT" not in log  # vLLM warns of variables that it does not know


@torch.no_grad()
def test_embeddings_on_a_fallback_that_the_log_and_the_metrics_name(monkeypatch):
    monkeypatch.setenv("VLLM_ATTN_PLUGIN_BACKEND", "ascend")
    monkeypatch.setenv("VLLM_ATTN_PLUGIN_SELF_CHECK", "0")
    name, text = "sentence-transformers/all-MiniLM-L6-v2", "An encoder reads both ways."
    with serve(name) as server:
        (result,) = server.post("/v1/embeddings", input=text)["data"]
        assert server.series("vllm_attn_plugin_layers", "kernel") == {"torch": 6}
        assert server.series("vllm_attn_plugin_fallback_layers", "reason") == NO_FALLBACKS | {
            "unavailable": 6
        }
        results = server.series("vllm_attn_plugin_self_check_layers", "result")
        assert results == {"passed": 0, "failed": 0, "not_run": 6}
        log = server.log.read_text()
    fallbacks = [line for line in log.splitlines() if "Falling back to auto" in line]
    assert fallbacks and all(re.search(r"WARNING \d\d-\d\d [\d:]+ \[", line) for line in fallbacks)
    assert re.search(r"6 +bidirectional, 12/12 heads of 32 +torch +not run +fallback: ascend is unav", log)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(name)(**tokens).last_hidden_state[0].mean(0)
    assert result["embedding"] == pytest.approx((mean / mean.norm()).tolist(), abs=TOLERANCE["float32"])


def test_tensor_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    reference = tiny_models.bloom(tmp_path)  # each rank has its own ALiBi slopes
    with engine(tmp_path, tensor_parallel_size=2, max_num_batched_tokens=64) as llm:
        assert_generates_like(reference, generate(llm, token_prompts(5, 90)))
