"""The engine in spawned processes: `vllm serve`, and two ranks."""

import pytest
import torch
import transformers

pytest.importorskip("vllm")

from tests import soak
from tests.support import tiny_models
from tests.support.engines import TOLERANCE, assert_generates_like, engine, generate, token_prompts
from tests.support.server import CHAT_MODEL, serve

FLAG = "--attention-backend=PLUGIN_TORCH"


def test_chat_and_a_short_soak(monkeypatch):
    monkeypatch.setenv("VLLM_ATTN_PLUGIN_STRICT", "1")
    with serve(CHAT_MODEL, FLAG, "--max-num-batched-tokens=64", "--max-num-seqs=16") as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post("/v1/chat/completions", messages=question, temperature=0, max_tokens=12)
        assert "Paris" in reply["choices"][0]["message"]["content"]
        requests = list(soak.mixed_requests(24))
        soak.assert_same_as_alone(server, requests, soak.together(server, requests))
        log = server.log.read_text()
    assert "attention runs on PLUGIN_TORCH, because --attention-backend PLUGIN_TORCH asks for it" in log
    assert "VLLM_ATTN_PLUGIN_STRICT" not in log  # vLLM warns of variables that it does not know


@torch.no_grad()
def test_embeddings():
    name, text = "sentence-transformers/all-MiniLM-L6-v2", "An encoder reads both ways."
    with serve(name, FLAG) as server:
        (result,) = server.post("/v1/embeddings", input=text)["data"]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(name)(**tokens).last_hidden_state[0].mean(0)
    assert result["embedding"] == pytest.approx((mean / mean.norm()).tolist(), abs=TOLERANCE["float32"])


def test_tensor_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    reference = tiny_models.bloom(tmp_path)  # each rank has its own ALiBi slopes
    with engine(tmp_path, tensor_parallel_size=2, max_num_batched_tokens=64) as llm:
        assert_generates_like(reference, generate(llm, token_prompts(5, 90)))
