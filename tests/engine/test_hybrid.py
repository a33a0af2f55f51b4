"""A tiny Qwen3.5 in the real engine: Gated DeltaNet layers beside one attention layer."""

import pytest

from tests.support import tiny_models
from tests.support.engines import assert_generates_like, dtype_for, engine, generate, token_prompts
from tests.support.pooling import TOLERANCE, embedding_errors, mean_pooling
from tests.support.vendors import fused
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.models.spec import Direction, MaskRule

pytest.importorskip("vllm")


def attention_layer(llm):
    from vllm.model_executor.layers.attention import Attention

    (layer,) = llm.apply_model(lambda model: [m for m in model.modules() if isinstance(m, Attention)])[0]
    return layer


def test_bidirectional_pooling(engine_kernel, tmp_path, monkeypatch):
    reference, prompts = tiny_models.qwen3_5(tmp_path).model, token_prompts(5, 40, 150)
    tolerance = TOLERANCE[dtype_for(engine_kernel)]
    options = mean_pooling() | {"convert": "embed", "hf_overrides": {"is_causal": False}}
    with engine(tmp_path, engine_kernel, **options) as llm:
        layer = attention_layer(llm)
        assert layer.attn_type == "encoder_only"
        assert layer.kv_cache.numel() == 0
        monkeypatch.setattr(type(get_kernel(engine_kernel)), "write_cache", lambda *_: pytest.fail("wrote"))
        with fused(engine_kernel):
            assert max(embedding_errors(llm, prompts, reference, is_causal=False)) < tolerance

        # A decoder's rule obeys the step's `causal` flag, which the engine leaves set for this layer.
        layer.impl._mask = MaskRule(Direction.BY_STEP)
        assert max(embedding_errors(llm, prompts, reference)) < tolerance
        assert min(embedding_errors(llm, prompts, reference, is_causal=False)) > 2 * tolerance


def test_causal_pooling(engine_kernel, tmp_path):
    reference = tiny_models.qwen3_5(tmp_path).model
    with engine(tmp_path, engine_kernel, **mean_pooling(), convert="embed") as llm, fused(engine_kernel):
        assert attention_layer(llm).attn_type == "decoder"
        errors = embedding_errors(llm, token_prompts(5, 40, 150), reference)
    assert max(errors) < TOLERANCE[dtype_for(engine_kernel)]


def test_generation_with_chunked_prefill_and_prefix_caching(engine_kernel, tmp_path):
    reference, prompts = tiny_models.qwen3_5(tmp_path), token_prompts(300, 2, 45)
    options = {"max_num_batched_tokens": 128, "enable_prefix_caching": True}
    with engine(tmp_path, engine_kernel, **options) as llm, fused(engine_kernel):
        outputs = generate(llm, prompts) + generate(llm, prompts[:1])
    assert outputs[-1].num_cached_tokens >= 256
    assert_generates_like(reference, outputs, engine_kernel)
