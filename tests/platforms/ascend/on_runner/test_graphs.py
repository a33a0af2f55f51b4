"""Whole models on the ascend kernel, in full graphs on vllm-ascend's runner. Three requests pad to four."""

from types import SimpleNamespace

import pytest
import torch_npu
import transformers
from vllm.config import CUDAGraphMode

from tests.engine.test_images import error, prompt
from tests.platforms.ascend.on_runner.graphs import full_graphs, replaying
from tests.support import checkpoints, tiny_models
from tests.support.engines import TOLERANCE, engine, generate, generation_error, token_prompts
from tests.support.layers import allow_float16, configure, plugin  # noqa: F401
from vllm_attn_plugin.kernels.ascend import availability
from vllm_attn_plugin.platforms.ascend import release
from vllm_attn_plugin.visibility.device_batch import DeviceBatch

# ruff: noqa: F811

PROMPTS = token_prompts(5, 40, 126)  # the last one decodes into a second block
INFERENCE = "npu_fused_infer_attention_score_v2.out"
CAPPED = checkpoints.checkpoint("Gemma2ForCausalLM", "gemma2", head_dim=64)


def large_heads(folder):
    config = transformers.LlamaConfig(
        **tiny_models.DECODER_SHAPE | {"head_dim": 512, "initializer_range": 0.1}
    )
    return tiny_models.save(transformers.LlamaForCausalLM, config, folder)


def worst(outputs, reference):
    return max(generation_error(output, reference) for output in outputs)


def last_attention():
    return next(call for call in reversed(torch_npu.calls) if "attention" in call.operator)


@pytest.mark.parametrize(
    ("model", "backend", "operator"),
    [
        (tiny_models.mistral, "ascend", INFERENCE),
        (tiny_models.gemma2, "auto", "flash_attention"),
        (tiny_models.bloom, "auto", INFERENCE),
        (large_heads, "ascend", "_npu_paged_attention"),
    ],
)
def test_decoding_replays_and_matches_transformers(tmp_path, monkeypatch, model, backend, operator):
    allow_float16(monkeypatch)
    reference = model(tmp_path)
    with engine(tmp_path, backend, **full_graphs(4)) as llm, replaying(at_least=4):
        outputs = generate(llm, PROMPTS, max_tokens=5)
    assert worst(outputs, reference) < TOLERANCE["float16"]
    assert last_attention().operator == operator


def test_images_are_prefilled_outside_the_graph_and_decoded_in_it(tmp_path, monkeypatch):
    allow_float16(monkeypatch)
    model, request = tiny_models.gemma3(tmp_path), prompt("w1 w2 w3 <start_of_image> w4 w5", 1)
    options = full_graphs(2) | {"limit_mm_per_prompt": {"image": 1}, "max_num_batched_tokens": 32}
    with engine(tmp_path, "ascend", **options) as llm, replaying(at_least=3):
        (output,) = generate(llm, [request], max_tokens=4)
    assert error(model, request, output) < TOLERANCE["float16"]
    assert error(model, request, output, spans=False) > 2 * TOLERANCE["float16"]


def test_drafts_are_verified_in_a_graph_without_reading_the_device(tmp_path, monkeypatch):
    reference, to_host, lengths = tiny_models.mistral(tmp_path), DeviceBatch.to_host, []

    def compare(batch):
        lengths.append((batch.bounds_are_exact, batch.key_bounds.tolist() == batch.key_lens.tolist()))
        return to_host(batch)

    # Nearly every token is in these prompts, so each step has drafts, and most are rejected.
    prompts = [{"prompt_token_ids": list(range(first, 256))} for first in (3, 8)]
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
    with engine(tmp_path, "ascend", speculative_config=ngram, max_num_seqs=3, **full_graphs(9)) as llm:
        monkeypatch.setattr(DeviceBatch, "to_host", compare)
        torch_npu.calls.clear()
        with replaying(at_least=2):
            outputs = generate(llm, prompts, max_tokens=5)
    assert worst(outputs, reference) < TOLERANCE["float16"]
    assert [3, 6, 9] in [
        call.arguments["actual_seq_qlen"] for call in torch_npu.calls if call[0] == INFERENCE
    ]
    assert set(lengths) == {(True, True)}


@pytest.mark.parametrize(
    ("backend", "options", "asked", "settled", "reason"),
    [
        ("ascend", {}, {}, "FULL_AND_PIECEWISE", None),
        ("ascend", {}, {"cudagraph_mode": "FULL"}, "FULL_AND_PIECEWISE", "only for decoding"),
        ("ascend", {}, {"cudagraph_mode": "FULL", "mode": 0}, "FULL_DECODE_ONLY", "only for decoding"),
        ("ascend", {"dtype": "float32"}, {}, "PIECEWISE", "are copied"),
        ("torch", {}, {"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0}, "NONE", "torch kernel"),
    ],
)
def test_the_graph_mode_gives_way_only_as_far_as_it_must(
    configure, caplog, backend, options, asked, settled, reason
):
    config = configure(checkpoints.MISTRAL, backend, compilation_config=dict(asked), **options)
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode[settled]
    changes = [message for message in caplog.messages if "changing cudagraph_mode" in message]
    assert [reason in change for change in changes] == [True] * bool(reason)


@pytest.mark.parametrize("text", ["def use_updatable_graph(attn_backend): ...", "unknown = True"])
def test_a_release_that_may_update_only_its_own_backends_calls_gets_no_full_graphs(
    configure, monkeypatch, tmp_path, text
):
    (tmp_path / "package/compilation").mkdir(parents=True)
    (tmp_path / "package/compilation/updatable_graph.py").touch()
    (tmp_path / "package/utils.py").write_text(text)
    monkeypatch.setattr(release, "resources", SimpleNamespace(files=lambda package: tmp_path / "package"))
    assert (
        configure(checkpoints.MISTRAL, "ascend").compilation_config.cudagraph_mode == CUDAGraphMode.PIECEWISE
    )


def test_a_soft_cap_without_flash_attn_npu_is_kept_out_of_graphs(configure, monkeypatch, caplog):
    monkeypatch.setattr(availability, "find_spec", lambda name: None)
    assert configure(CAPPED, "ascend").compilation_config.cudagraph_mode == CUDAGraphMode.PIECEWISE
    assert "flash-attn-npu is not installed" in caplog.text
