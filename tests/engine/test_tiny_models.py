"""Each kind of rule in the real engine, against transformers. Vendors' kernels run these too."""

from unittest.mock import Mock

import pytest

from tests.support import tiny_models
from tests.support.engines import (
    assert_generates_like,
    dtype_for,
    engine,
    generate,
    token_prompts,
)
from tests.support.pooling import TOLERANCE, embedding_errors, mean_pooling
from tests.support.vendors import fused
from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.route import get_kernel

pytest.importorskip("vllm")


@pytest.mark.platform("ascend")
def test_decoder_with_chunked_prefill_and_prefix_caching(engine_kernel, tmp_path):
    reference = tiny_models.mistral(tmp_path, window=None)
    cold, other = token_prompts(300, 45)
    warm = {"prompt_token_ids": cold["prompt_token_ids"][:270] + other["prompt_token_ids"]}
    with (
        engine(tmp_path, engine_kernel, max_num_batched_tokens=100, enable_prefix_caching=True) as llm,
        fused(engine_kernel),
    ):
        outputs = generate(llm, [cold, other]) + generate(llm, [warm])
    assert outputs[-1].num_cached_tokens == 256
    assert_generates_like(reference, outputs, engine_kernel)


def test_sliding_window(engine_kernel, tmp_path):
    reference = tiny_models.mistral(tmp_path)
    with engine(tmp_path, engine_kernel, max_num_batched_tokens=64) as llm, fused(engine_kernel):
        assert_generates_like(reference, generate(llm, token_prompts(5, 20, 200)), engine_kernel)


@pytest.mark.parametrize("build", [tiny_models.gemma2, tiny_models.bloom], ids=["soft cap", "ALiBi"])
def test_score_options(build, tmp_path):
    reference = build(tmp_path)
    with engine(tmp_path, max_num_batched_tokens=64) as llm:
        assert_generates_like(reference, generate(llm, token_prompts(5, 90)))


@pytest.mark.platform("ascend")
def test_windowed_encoder(engine_kernel, tmp_path):
    reference = tiny_models.modernbert(tmp_path)
    with engine(tmp_path, engine_kernel, **mean_pooling()) as llm, fused(engine_kernel):
        errors = embedding_errors(llm, token_prompts(5, 40, 150), reference)
    assert max(errors) < TOLERANCE[dtype_for(engine_kernel)]


def test_triton_under_its_interpreter(tmp_path, monkeypatch):
    """The two sliding layers have a cache group each, and share one lowering in each step."""
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")  # slower than the model
    reference = tiny_models.gemma2(tmp_path, layer_types=["sliding_attention"] * 2 + ["full_attention"])
    with engine(tmp_path, "triton", max_num_batched_tokens=64) as llm:
        monkeypatch.setattr(get_kernel("triton"), "lower", lower := Mock(wraps=get_kernel("triton").lower))
        assert_generates_like(reference, generate(llm, token_prompts(5, 90), max_tokens=4))
    windows = [call.args[0].window for call in lower.call_args_list]
    assert windows.count(24) == windows.count(None) > 0
