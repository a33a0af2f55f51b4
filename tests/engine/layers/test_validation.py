"""Configurations that cannot work fail before any weight loads."""

import json

import pytest
import transformers

from tests.support import checkpoints as models
from tests.support import tiny_models
from tests.support.engines import engine_config
from tests.support.layers import RealLayer, on_another_platform
from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.route import FallbackError, get_kernel
from vllm_attn_plugin.visibility.features import Feature

SHARDED_ENCODER = "prefill_context_parallel_size=2 .*ENCODER_ONLY.* only its own shard .* Set it to 1"
POOLING = {"runner": "pooling", "convert": "embed"}


@pytest.fixture
def another_platform(monkeypatch):
    on_another_platform(monkeypatch)


def test_pcp_with_a_hybrid_encoder_is_refused(engine_kernel, configure):
    encoder = models.QWEN3_5 | {"is_causal": False}
    configure(encoder, engine_kernel, **POOLING, prefill_context_parallel_size=1)
    with pytest.raises(NotImplementedError, match=SHARDED_ENCODER):
        configure(encoder, engine_kernel, **POOLING, prefill_context_parallel_size=2)


def test_colqwen_is_known_for_an_encoder_by_its_own_declaration(configure, tmp_path):
    parts = (
        transformers.Qwen2VLImageProcessor(),
        tiny_models.tokenizer(),
        transformers.Qwen3VLVideoProcessor(),
    )
    transformers.Qwen3VLProcessor(*parts).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(models.COLQWEN3_5))
    with pytest.raises(NotImplementedError, match=SHARDED_ENCODER):
        engine_config(tmp_path, prefill_context_parallel_size=2)


def test_pcp_with_an_encoder_is_refused_whoever_serves_it(configure, another_platform):
    with pytest.raises(NotImplementedError, match=SHARDED_ENCODER):
        configure(models.MODERNBERT, prefill_context_parallel_size=2)


def test_pcp_is_refused_by_an_encoder_layer_that_the_config_hides(configure, another_platform):
    from vllm.model_executor.layers.attention import EncoderOnlyAttention

    from vllm_attn_plugin.engine.backend.classes import TorchBackend
    from vllm_attn_plugin.engine.selection.selector import select_model
    from vllm_attn_plugin.engine.selection.validation import validate_model

    config, ours = configure(models.MISTRAL), {"attn_backend": TorchBackend}
    config.parallel_config.prefill_context_parallel_size = 2
    validate_model(config, select_model(config))
    RealLayer(config, **ours)
    for options in ({"layer_class": EncoderOnlyAttention}, {}, ours):
        with pytest.raises(NotImplementedError, match=SHARDED_ENCODER):
            RealLayer(config, attn_type="encoder_only", **options)


def test_a_backend_forced_after_a_fallback_is_no_conflict(configure, another_platform):
    from vllm_attn_plugin.engine.selection.selector import select_model

    config = configure(models.GEMMA4, "ipex")
    assert config.attention_config.backend.name == "TRITON_ATTN"
    assert select_model(config).kernel is None


def test_our_kernels_refuse_a_sharded_decoder_in_other_words(configure):
    with pytest.raises(NotImplementedError, match="=2 is not supported by the torch kernel"):
        configure(models.MISTRAL, prefill_context_parallel_size=2)


def test_all_problems_are_reported_at_once(configure, monkeypatch):
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    monkeypatch.setattr(type(get_kernel("triton")), "lacks", {Feature.WINDOW: "it was taken away"})
    with pytest.raises(FallbackError, match="it was taken away"):
        configure(models.MODERNBERT, "triton")
    chunks = {"enable_chunked_prefill": True, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    with pytest.raises(NotImplementedError, match="has 3 problems") as refusal:
        configure(models.MODERNBERT, "triton", prefill_context_parallel_size=2, **chunks)
    for problem in ("own shard", "max_num_batched_tokens=64 is below max_model_len=512", "taken away"):
        assert problem in str(refusal.value)


def test_a_budget_too_small_for_an_image_is_refused(engine_kernel, configure, tmp_path, monkeypatch):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, engine_kernel)
    tiny_models.gemma3(tmp_path)
    options = {"max_num_seqs": 4, "dtype": "bfloat16"}
    # 16 embeddings, which is all that vLLM counts, between two markers and two newlines.
    engine_config(tmp_path, max_num_batched_tokens=20, long_prefill_token_threshold=20, **options)
    with pytest.raises(ValueError, match="has 2 problems") as refusal:
        engine_config(tmp_path, max_num_batched_tokens=19, long_prefill_token_threshold=8, **options)
    for setting in ("max_num_batched_tokens=19", "long_prefill_token_threshold=8"):
        assert f"{setting} is too small for one image of 20 tokens" in str(refusal.value)
    engine_config(tmp_path, max_num_batched_tokens=8, limit_mm_per_prompt={"image": 0}, **options)


def test_a_stock_backend_is_refused_on_the_cpu(configure):
    with pytest.raises(ValueError, match="FLASH_ATTN needs kernels that this vLLM build lacks"):
        configure(models.MISTRAL, attention_backend="FLASH_ATTN")


def test_a_broken_image_processor_stops_start_up(configure, tmp_path):
    tiny_models.gemma3(tmp_path)
    (tmp_path / "processor_config.json").unlink()
    with pytest.raises(OSError, match="image processor"):
        engine_config(tmp_path, dtype="bfloat16")


def test_a_kv_connector_is_refused_for_images_longer_than_the_window(configure):
    from vllm.config import KVTransferConfig

    options = {"kv_transfer_config": KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")}
    configure(models.GEMMA3, **options)
    with pytest.raises(ValueError, match=r"longer than its window.*--kv-transfer-config"):
        configure(models.GEMMA3 | {"mm_tokens_per_image": 16}, **options)
