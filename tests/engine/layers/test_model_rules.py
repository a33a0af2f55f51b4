"""What the plugin reads from a model's configuration, and what it changes there."""

import pytest

from tests.support import checkpoints as models
from tests.support.layers import on_another_platform
from vllm_attn_plugin import settings
from vllm_attn_plugin.visibility.features import Feature

# Each kind of layer: count, head size, window, whether it clamps spans, and its features.
KINDS = {
    "Mistral": (models.MISTRAL, [(4, 64, 4, False, "CAUSAL WINDOW")]),
    "Qwen2, window unused": (models.QWEN2, [(4, 64, None, False, "CAUSAL")]),
    "gpt-oss": (
        models.GPT_OSS,
        [(2, 64, 128, False, "CAUSAL SINKS WINDOW"), (2, 64, None, False, "CAUSAL SINKS")],
    ),
    "ModernBERT": (
        models.MODERNBERT,
        [(2, 64, None, False, "BIDIRECTIONAL"), (2, 64, 65, False, "BIDIRECTIONAL WINDOW")],
    ),
    "EmbeddingGemma": (
        models.EMBEDDING_GEMMA,
        [(3, 64, 257, False, "BIDIRECTIONAL WINDOW"), (1, 64, None, False, "BIDIRECTIONAL")],
    ),
    "Qwen3.5": (models.QWEN3_5, [(1, 64, None, False, "CAUSAL")]),
    "Whisper": (models.WHISPER, [(4, 64, None, False, "CAUSAL"), (4, 64, None, False, "BIDIRECTIONAL")]),
    "Gemma 3": (
        models.GEMMA3,
        [(3, 64, 4, False, "CAUSAL SPANS WINDOW"), (1, 64, None, False, "CAUSAL SPANS")],
    ),
    "Gemma 3, images longer than the window": (
        models.GEMMA3 | {"mm_tokens_per_image": 16},
        [(3, 64, 4, False, "CAUSAL SPANS WIDE_SPANS WINDOW"), (1, 64, None, False, "CAUSAL SPANS")],
    ),
    "Gemma 4": (models.GEMMA4, [(3, 64, 4, True, "CAUSAL SPANS WINDOW"), (1, 128, None, False, "CAUSAL")]),
    "DiffusionGemma": (
        models.DIFFUSION_GEMMA,
        [
            (3, 64, 2, False, "BIDIRECTIONAL CAUSAL DEVICE_FLAGS WINDOW"),
            (1, 128, None, False, "BIDIRECTIONAL CAUSAL DEVICE_FLAGS"),
        ],
    ),
    "Unlimited-OCR": (models.UNLIMITED_OCR, [(4, 64, 3, False, "CAUSAL PREFIX WINDOW")]),
}


@pytest.mark.parametrize(("checkpoint", "expected"), KINDS.values(), ids=KINDS)
def test_layer_kinds(configure, checkpoint, expected):
    from tests.support.layers import kinds as layer_kinds

    def row(kind):
        features = " ".join(sorted(feature.name for feature in kind.spec.features))
        return kind.count, kind.spec.head_size, kind.spec.mask.window, kind.spec.mask.clamp_spans, features

    assert [row(kind) for kind in layer_kinds(configure(checkpoint))] == expected


def test_granite_swa_has_sinks_unless_it_says_otherwise(configure):
    from tests.support.layers import kinds as layer_kinds

    pytest.importorskip("transformers.models.granite_swa")
    granite = models.checkpoint("GraniteSWAForCausalLM", "granite_swa", models.INTERLEAVED, sliding_window=4)
    for fields, expected in (({}, True), ({"attention_sinks": False}, False)):
        kinds = layer_kinds(configure(granite | fields))
        assert [Feature.SINKS in kind.spec.features for kind in kinds] == [expected] * 2


@pytest.mark.parametrize("checkpoint", [models.GEMMA4, models.DIFFUSION_GEMMA, models.UNLIMITED_OCR])
def test_a_model_hook_cannot_force_a_stock_backend(configure, monkeypatch, checkpoint):
    from vllm_attn_plugin.engine.selection import model_hooks

    config = configure(checkpoint)
    assert config.attention_config.backend is None
    assert config.model_config.multimodal_config.mm_encoder_attn_backend is None

    if config.model_config.is_diffusion and not config.model_config.model_arch_config.per_layer_overrides:
        return  # this engine's hook forces nothing, since it overlooks the wider heads
    monkeypatch.setattr(model_hooks, "_run_shielded", lambda config, hooks: hooks(config))
    assert configure(checkpoint).attention_config.backend.name == "TRITON_ATTN"


def test_sparse_unlimited_ocr_is_left_to_the_engine(configure, monkeypatch):
    from vllm.model_executor.models.config import UnlimitedOCRForCausalLMConfig

    from tests.support.layers import kinds as layer_kinds
    from vllm_attn_plugin.engine.selection.selector import select_model

    if not hasattr(UnlimitedOCRForCausalLMConfig, "_configure_v2"):
        pytest.skip("this engine has no Unlimited-OCR-2")
    with pytest.raises(ValueError, match=r"its own sparse attention\. Serve it on an accelerator"):
        configure(models.UNLIMITED_OCR_2)

    on_another_platform(monkeypatch)
    config = configure(models.UNLIMITED_OCR_2, "torch", enforce_eager=True)
    assert config.attention_config.backend.name == "TRITON_ATTN"
    assert select_model(config).kernel is None
    assert layer_kinds(config) == []


def test_only_models_with_spans_keep_their_images_whole(engine_kernel, configure):
    assert configure(models.GEMMA3, engine_kernel).scheduler_config.disable_chunked_mm_input
    text_only = configure(models.GEMMA3, engine_kernel, language_model_only=True)
    assert not text_only.scheduler_config.disable_chunked_mm_input


def test_an_encoder_never_reuses_or_splits_a_prefix(configure, monkeypatch):
    from vllm_attn_plugin.engine.log import logger

    warnings = []
    monkeypatch.setattr(logger, "warning", lambda text, *values: warnings.append(text % values))
    asked = {"enable_prefix_caching": True, "enable_chunked_prefill": True, "long_prefill_token_threshold": 8}
    config = configure(models.MODERNBERT, **asked)
    assert not config.cache_config.enable_prefix_caching
    assert not config.scheduler_config.enable_chunked_prefill
    assert not config.scheduler_config.long_prefill_token_threshold
    assert all(any(f"turning {option} off" in warning for warning in warnings) for option in asked)


def test_a_conflict_names_both_sources(configure):
    with pytest.raises(ValueError, match=f"{settings.BACKEND_VARIABLE}=torch conflicts with .* TRITON_ATTN"):
        configure(models.MISTRAL, "torch", attention_backend="TRITON_ATTN")
