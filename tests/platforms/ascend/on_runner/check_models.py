"""On each release's own runner, stock alone is wrong, and `auto` matches transformers.

Graphs are captured for 4 requests. So a batch of 3 replays them with padding, and one of 5 runs eagerly.
"""

import pytest
import torch_npu

from tests.engine.test_images import error, prompt
from tests.platforms.ascend.on_runner.graphs import full_graphs, replaying
from tests.platforms.ascend.on_runner.stock import backends, stays_stock, uncorrected
from tests.support import pooling, tiny_models
from tests.support.engines import TOLERANCE, engine, generate, generation_error, token_prompts
from tests.support.layers import allow_float16
from vllm_attn_plugin import settings

CLOSE = TOLERANCE["float16"]
PADDED, EAGER = token_prompts(5, 40, 126), token_prompts(3, 30, 50, 60, 140)


def worst(outputs, reference):
    return max(generation_error(output, reference) for output in outputs)


def test_mistral(tmp_path):
    reference = tiny_models.mistral(tmp_path)
    with engine(tmp_path, "auto", max_num_batched_tokens=200, **full_graphs(4)) as llm:
        assert stays_stock(llm)
        with replaying(4):
            assert worst(generate(llm, PADDED, 5), reference) < CLOSE
        assert worst(generate(llm, EAGER, 4), reference) < CLOSE
        with uncorrected(llm):
            assert worst(generate(llm, EAGER, 1), reference) > 2 * CLOSE


def test_modernbert(tmp_path):
    reference, close = tiny_models.modernbert(tmp_path), pooling.TOLERANCE["float16"]
    with engine(tmp_path, "auto", **pooling.mean_pooling()) as llm:
        assert stays_stock(llm)
        assert max(pooling.embedding_errors(llm, PADDED, reference)) < close
        with uncorrected(llm):
            assert max(pooling.embedding_errors(llm, PADDED, reference)) > 2 * close


def test_gemma2_whose_layers_are_taken(tmp_path, monkeypatch, caplog):
    allow_float16(monkeypatch)
    reference = tiny_models.gemma2(tmp_path)
    with engine(tmp_path, "auto", strict=False, max_num_batched_tokens=100, **full_graphs(4)) as llm:
        assert backends(llm) == ["AscendImpl"] * 2
        assert worst(generate(llm, PADDED, 3), reference) < CLOSE
    monkeypatch.setenv(settings.SKIP_VARIABLE, "all")
    with engine(tmp_path, "auto") as llm:
        assert stays_stock(llm)
        assert worst(generate(llm, PADDED, 1), reference) > 2 * CLOSE


def gemma(name, folder):
    """The model, its engine's options, and requests with images."""
    if name == "gemma3":
        model, marker, limits = tiny_models.gemma3(folder), "<start_of_image>", {"image": 2}
    else:
        model, marker, limits = tiny_models.gemma4(folder), "<image_soft_token>", {"image": 2, "video": 0}
    requests = [
        prompt(f"w1 w2 w3 {marker} w4 w5 {marker} w6 w7", 1, 2),
        prompt(f"{tiny_models.text(90)} {marker} w1 w2", 3),
    ]
    return model, {"limit_mm_per_prompt": limits, "max_num_batched_tokens": 100}, requests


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
    allow_float16(monkeypatch)
    model, options, requests = gemma(name, tmp_path)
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
            assert error(model, requests[0], generate(llm, requests[:1], 1)[0]) > 2 * CLOSE
    window = model[0].config.text_config.sliding_window
    for operator, arguments in stocks:
        if arguments.get("pre_tokens") == window:
            assert not operator.endswith(".out")
            arguments["pre_tokens"] -= 1
    assert ours == stocks and any("attention" in operator for operator, _ in ours)
