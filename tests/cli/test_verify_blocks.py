"""`verify MODEL` on each sort of block, on several ranks, and on the user's own requests."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support import block_faults, tiny_models

pytest.importorskip("vllm")

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMALL = ("--dtype", "bfloat16", "--max-model-len", 400)


def spoil(monkeypatch, owner, change):
    forward = owner.forward
    monkeypatch.setattr(owner, "forward", lambda *args, **kwargs: change(forward(*args, **kwargs)))


@pytest.mark.parametrize(
    ("build", "flags", "block"),
    [
        (tiny_models.qwen3_5, [], "linear_attn"),
        (tiny_models.mistral, ["--model-impl", "transformers"], "self_attn"),
        (tiny_models.gpt_oss, ["--kv-cache-dtype", "fp8"], "attn"),
    ],
    ids=["linear attention", "the Transformers backend", "sinks and an fp8 cache"],
)
def test_right_blocks(verify_model, tmp_path, build, flags, block):
    build(tmp_path)
    outcome = verify_model(tmp_path, *SMALL, *flags)
    assert outcome.code == 0, outcome.out
    assert outcome.data["blocks"][0]["name"].endswith(block)
    assert {(each["ok"], each["rows"]) for each in outcome.data["blocks"]} == {(True, 399)}
    (hit,) = (each for each in outcome.data["requests"] if each["input"] == "a cached prefix")
    assert hit["steps"][0][0] > 0


@pytest.mark.parametrize("factor", [torch.nan, 1.2])
def test_a_wrong_tower_is_named(verify_model, tmp_path, monkeypatch, factor):
    from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

    spoil(monkeypatch, MMEncoderAttention, lambda rows: rows * factor)
    tiny_models.gemma3(tmp_path)
    outcome = verify_model(tmp_path, *SMALL)
    assert outcome.code == 1
    assert outcome.data["first_wrong"].startswith("vision_tower")
    assert "It is in a tower" in outcome.data["verdict"]


def test_a_head_that_gives_nan_lies_outside_attention(verify_model, monkeypatch):
    from vllm.model_executor.models.bert import BertPooler

    spoil(monkeypatch, BertPooler, lambda rows: [row * torch.nan for row in rows])
    outcome = verify_model(RERANKER, "--dtype", "float32")
    assert (outcome.code, outcome.data["first_wrong"]) == (1, None)
    assert "the fault lies outside attention" in outcome.data["verdict"]


@pytest.mark.parametrize(
    ("option", "fault"),
    [("-tp", "one rank's share is too large"), ("-pp", "positions wrap at 256")],
)
def test_two_ranks(tmp_path, monkeypatch, pytestconfig, option, fault):
    tiny_models.qwen3(tmp_path)
    monkeypatch.setenv(block_faults.VARIABLE, f"{fault}@model.layers.1.self_attn")
    command = [sys.executable, "-m", "vllm_attn_plugin.cli", "verify", "--json", tmp_path, option, 2, *SMALL]
    command += [
        "--worker-extension-cls",
        "tests.support.block_faults.Planter",
        "--report",
        tmp_path / "report",
    ]
    command += ["--kv-cache-memory-bytes", 2**26]
    done = subprocess.run(
        list(map(str, command)), cwd=pytestconfig.rootpath, capture_output=True, timeout=300
    )
    assert [block["ok"] for block in json.loads(done.stdout).get("blocks", ())] == [True, False], done.stdout


def requests(folder, *bodies):
    for number, body in enumerate(bodies):
        (path := folder / f"request {number}.json").write_text(json.dumps(body), encoding="utf-8-sig")
        yield from ("--request", path)


def test_the_users_requests_reach_no_report_and_nor_does_a_key(verify_model, tmp_path, monkeypatch):
    from vllm.model_executor.layers.attention import Attention

    spoil(monkeypatch, Attention, lambda rows: rows * 1.2)
    tiny_models.qwen3(tmp_path)
    chat = {"model": "any", "messages": [{"role": "user", "content": "w177 w178"}], "max_tokens": 3}
    asked = requests(tmp_path, chat, {"prompt": ["w177 w5 w6", "w7"], "temperature": 0.7})
    line = ("--host", "127.0.0.1", "--port", 8123, "--api-key", "sesame")
    template = ("--chat-template", "{% for each in messages %}w1 {{ each.content }}{% endfor %}")
    outcome = verify_model(tmp_path, *SMALL, *asked, *line, *template)
    sent = [(each["input"], each["prompt_tokens"]) for each in outcome.data["requests"]]
    assert sent == [("request 1", 3), ("request 2, part 1", 3), ("request 2, part 2", 1)]
    assert outcome.data["first_wrong"] == "model.layers.0.self_attn"
    written = (tmp_path / "report.json").read_text() + outcome.out + outcome.err
    assert [secret for secret in ("sesame", "w177", '"token_ids"') if secret in written] == []


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_real_rerankers_scores(verify_model, tmp_path, dtype):
    body = {"query": "Who wrote it?", "documents": ["She wrote it in a week.", "It rained."]}
    outcome = verify_model(RERANKER, "--dtype", dtype, *requests(tmp_path, body))
    assert outcome.code == 0, outcome.out
    assert [row["quantity"] for row in outcome.data["inputs"]].count("scores") == 2


def test_an_embedding_request(verify_model, tmp_path):
    tiny_models.modernbert(tmp_path)
    outcome = verify_model(tmp_path, *SMALL, *requests(tmp_path, {"input": tiny_models.text(40)}))
    assert outcome.code == 0, outcome.out
    assert "embedding" in [row["quantity"] for row in outcome.data["inputs"]]


def test_an_engine_that_breaks_down_is_sent_nothing_more(verify_model, tmp_path, monkeypatch):
    from vllm.model_executor.models.qwen3 import Qwen3MLP

    spoil(monkeypatch, Qwen3MLP, lambda rows: rows if len(rows) != 128 else rows[:5])
    tiny_models.qwen3(tmp_path)
    outcome = verify_model(tmp_path, *SMALL)
    assert outcome.code == 1
    assert outcome.data["problems"][0].startswith("the engine failed on a long prompt")


def test_a_block_that_is_compared_only_on_its_first_rows_is_no_pass(verify_model, tmp_path, monkeypatch):
    tiny_models.qwen3_5(tmp_path)
    monkeypatch.setattr("vllm_attn_plugin.blocks.comparison.WHOLE_ROWS", 320)
    outcome = verify_model(tmp_path, *SMALL)
    assert outcome.code == 3, outcome.out
    (line,) = outcome.data["not_run"]
    assert "linear_attn, beyond its first 320 rows: its reference needs a whole sequence at once" in line


def test_a_block_that_one_request_cannot_be_compared_on_is_no_pass(verify_model, tmp_path, monkeypatch):
    from vllm_attn_plugin.blocks import comparison

    def judge(record, *arguments, own=comparison.judge):
        if record.steps[0].start:
            raise comparison.NotComparableError("a test says so")
        return own(record, *arguments)

    tiny_models.mistral(tmp_path)
    monkeypatch.setattr(comparison, "judge", judge)
    outcome = verify_model(tmp_path, *SMALL)
    assert (outcome.code, {each["ok"] for each in outcome.data["blocks"]}) == (3, {True}), outcome.out
    assert "on a cached prefix: a test says so" in outcome.out


def test_blocks_that_the_disk_has_no_room_for_are_listed(verify_model, tmp_path, monkeypatch):
    tiny_models.mistral(tmp_path)
    monkeypatch.setattr("vllm_attn_plugin.cli.verify.request_run.MOST_BYTES", 2**18)
    outcome = verify_model(tmp_path, *SMALL)
    assert any("On the longest sequence, only the first block" in each for each in outcome.data["left_out"])


def test_a_prefix_that_was_not_reused_is_no_pass(verify_model, tmp_path, monkeypatch):
    tiny_models.mistral(tmp_path)
    monkeypatch.setattr("vllm.v1.core.block_pool.BlockPool.get_cached_block", lambda *arguments: None)
    outcome = verify_model(tmp_path, *SMALL)
    assert (outcome.code, outcome.data["not_run"]) == (3, ["a cached prefix: the engine reused none of it"])
