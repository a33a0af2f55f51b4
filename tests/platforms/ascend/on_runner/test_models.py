"""On each release's own runner, stock alone is wrong, and `auto` matches transformers.

Graphs are captured for 4 requests. So a batch of 3 replays them with padding, and one of 5 runs eagerly.
"""

import pytest
import torch_npu

from tests.engine.test_images import error
from tests.platforms.ascend.on_runner import models
from tests.platforms.ascend.on_runner.device import HAS_V1_RUNNER
from tests.platforms.ascend.on_runner.graphs import full_graphs, replaying
from tests.platforms.ascend.on_runner.stock import backends, stays_stock, uncorrected
from tests.support import pooling, tiny_models
from tests.support.engines import TOLERANCE, engine, generate, generation_error, prompt_error, token_prompts
from tests.support.layers import allow_float16
from vllm_attn_plugin import settings

CLOSE = TOLERANCE["float16"]
PADDED, EAGER = token_prompts(5, 40, 126), token_prompts(3, 30, 50, 60, 140)


def worst(outputs, reference):
    return max(generation_error(output, reference) for output in outputs)


@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_causal_windows(name, tmp_path, monkeypatch):
    if name == "mistral":
        reference, dtype, close = tiny_models.mistral(tmp_path), "float16", CLOSE
    else:
        reference, dtype, close = models.gpt_oss(tmp_path, monkeypatch), "bfloat16", models.BFLOAT16_TOLERANCE
    with engine(tmp_path, "auto", dtype=dtype, max_num_batched_tokens=200, **full_graphs(4)) as llm:
        assert stays_stock(llm)
        with replaying(4):
            assert worst(generate(llm, PADDED, 5), reference) < close
        assert worst(generate(llm, EAGER, 3), reference) < close
        with uncorrected(llm):
            assert worst(generate(llm, EAGER, 1), reference) > 2 * close


def test_modernbert(tmp_path):
    reference, close = tiny_models.modernbert(tmp_path), pooling.TOLERANCE["float16"]
    with engine(tmp_path, "auto", **pooling.mean_pooling()) as llm:
        assert stays_stock(llm)
        assert max(pooling.embedding_errors(llm, PADDED, reference)) < close
        with uncorrected(llm):
            assert max(pooling.embedding_errors(llm, PADDED, reference)) > 2 * close


def test_hybrid_encoder(tmp_path, monkeypatch):
    reference, close = models.hybrid_encoder(tmp_path, monkeypatch), pooling.TOLERANCE["float16"]
    options = pooling.mean_pooling() | {"convert": "embed", "language_model_only": True}
    with engine(tmp_path, "auto", **options) as llm:
        assert max(pooling.embedding_errors(llm, PADDED, reference)) < close
        assert min(pooling.embedding_errors(llm, PADDED, reference, is_causal=True)) > 2 * close
        assert stays_stock(llm)
    if HAS_V1_RUNNER:  # later releases are right by themselves
        monkeypatch.setenv(settings.SKIP_VARIABLE, "all")
        with engine(tmp_path, "auto", **options) as llm:
            assert min(pooling.embedding_errors(llm, PADDED, reference)) > 2 * close


def test_gemma2_whose_layers_are_replaced(tmp_path, monkeypatch):
    """`test_graphs.py` replays it."""
    allow_float16(monkeypatch)
    reference = tiny_models.gemma2(tmp_path)
    with engine(tmp_path, "auto", max_num_batched_tokens=100) as llm:
        assert backends(llm) == ["NpuAscendImpl"] * 2
        assert worst(generate(llm, PADDED, 3), reference) < CLOSE
    monkeypatch.setenv(settings.SKIP_VARIABLE, "all")
    with engine(tmp_path, "auto") as llm:
        assert stays_stock(llm)
        assert worst(generate(llm, PADDED, 1), reference) > 2 * CLOSE


def test_paligemma_whose_whole_prompt_is_a_span(tmp_path):
    reference, _ = tiny_models.paligemma(tmp_path)
    with engine(tmp_path, "auto") as llm:
        assert stays_stock(llm)
        assert max(prompt_error(output, reference) for output in generate(llm, PADDED, 2)) < CLOSE
        with uncorrected(llm):
            assert prompt_error(generate(llm, PADDED[1:2], 1)[0], reference) > 2 * CLOSE


@pytest.mark.skipif(HAS_V1_RUNNER, reason="transformers 5.5 does not have it")
def test_mimo_whose_values_are_narrower_than_its_keys(tmp_path):
    """The model itself names one of vLLM's backends for CUDA."""
    reference = models.mimo(tmp_path)
    with engine(tmp_path, "auto", **full_graphs(4)) as llm, replaying(2):
        assert backends(llm) == ["NpuAscendImpl"] * 2
        assert worst(generate(llm, PADDED, 3), reference) < CLOSE


def decoding_calls(llm, requests):
    """The operators of the steps after the first token, with all their arguments but tensors' addresses."""
    from vllm import SamplingParams

    core, started = llm.llm_engine, set()
    for index, request in enumerate(requests):
        core.add_request(str(index), request, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    while len(started) < len(requests):
        started |= {output.request_id for output in core.step()}
    torch_npu.calls.clear()
    while core.has_unfinished_requests():
        core.step()
    return [
        (call.operator, {name: getattr(value, "shape", value) for name, value in call.arguments.items()})
        for call in torch_npu.calls
    ]


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_images(name, tmp_path, monkeypatch):
    model, options, requests = models.gemma(name, tmp_path, monkeypatch)
    with engine(tmp_path, "auto", **options, **full_graphs(4, 100, mode="FULL")) as llm:
        assert stays_stock(llm)
        with replaying(4):
            *with_images, text_only = generate(llm, [*requests, PADDED[1]], 5)
        assert max(error(model, *each) for each in zip(requests, with_images, strict=True)) < CLOSE
        assert generation_error(text_only, model[0]) < CLOSE

        crowd = requests[:1] + EAGER[:4]
        llm.reset_prefix_cache()
        ours = decoding_calls(llm, crowd)
        with uncorrected(llm):
            stocks = decoding_calls(llm, crowd)
        with uncorrected(llm):
            wrong = generate(llm, requests, 2)
        assert max(error(model, *each) for each in zip(requests, wrong, strict=True)) > 2 * CLOSE
    window = model[0].config.text_config.sliding_window
    for operator, arguments in stocks:
        if arguments.get("pre_tokens") == window:
            assert not operator.endswith(".out")
            arguments["pre_tokens"] -= 1
    assert ours == stocks and any("attention" in operator for operator, _ in ours)
