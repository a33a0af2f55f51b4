"""A model's kinds of attention layer, read from its configuration before any layer exists."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin.engine.compat import kv_shape, layer_shapes
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions


@dataclass(frozen=True)
class LayerKind:
    name: str
    count: int
    spec: LayerSpec


def is_encoder(model: ModelConfig) -> bool:
    """Whether the model's attention layers are ENCODER_ONLY. vLLM's answer overlooks the text config."""
    bidirectional = not getattr(model.hf_text_config, "is_causal", True)
    return model.attn_type == "encoder_only" or (model.runner_type == "pooling" and bidirectional)


def is_sparse(model: ModelConfig) -> bool:
    """Unlimited-OCR-2 selects keys itself, yet builds dense layers and reads a stock backend's metadata."""
    return getattr(model.hf_text_config, "unlimited_ocr2", False)


def layer_kinds(config: VllmConfig) -> list[LayerKind]:
    """The dense attention layers. MLA, sparse, linear and state-space layers are not ours."""
    model = config.model_config
    if model is None or model.use_mla or model.is_attention_free or is_sparse(model):
        return []
    layer_types = _layer_types(config)
    kinds = [
        _self_attention(config, layer_types.index(layer_type), layer_types.count(layer_type), layer_type)
        for layer_type in dict.fromkeys(layer_types)
        if layer_type in ("full_attention", "sliding_attention", "chunked_attention")
    ]
    if model.is_encoder_decoder and kinds:
        cross = replace(kinds[0].spec, mask=MaskRule(Direction.BIDIRECTIONAL), scores=ScoreOptions())
        kinds.append(LayerKind("cross attention", kinds[0].count, cross))
    return kinds


def _layer_types(config: VllmConfig) -> list[str]:
    model, text = config.model_config, config.model_config.hf_text_config
    usual = "sliding_attention" if model.get_sliding_window() else "full_attention"
    if listed := getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None):
        # State-space hybrids say only which layers have attention.
        return [usual if layer_type in ("attention", "hybrid") else layer_type for layer_type in listed]
    return [usual] * (getattr(text, "decoder_layers", None) or model.get_total_num_hidden_layers())


def _self_attention(config: VllmConfig, index: int, count: int, layer_type: str) -> LayerKind:
    model, text = config.model_config, config.model_config.hf_text_config
    decoder, sliding = not is_encoder(model), layer_type == "sliding_attention"
    # Gemma 4 clamps spans to the window on sliding layers, and has none on full ones.
    gemma4 = text.model_type.startswith("gemma4")
    spans = decoder and model.is_mm_prefix_lm and not model.is_diffusion and (sliding or not gemma4)
    window = model.rswa_window or (_window(text) if sliding and model.get_sliding_window() else None)
    direction = Direction.BY_SEQUENCE if model.is_diffusion else Direction.CAUSAL
    mask = MaskRule(
        direction if decoder else Direction.BIDIRECTIONAL,
        window,
        spans,
        clamp_spans=spans and gemma4,
        longest_span=getattr(model.hf_config, "mm_tokens_per_image", 0),
        keeps_prompt=model.rswa_window is not None,
    )
    softcap = getattr(text, "attn_logit_softcapping", None) or None
    kv_heads, head_size = kv_shape(model, index)
    ranks, cache = config.parallel_config.tensor_parallel_size, config.cache_config
    spec = LayerSpec(
        mask=mask,
        scores=ScoreOptions(None, softcap, bool(_has_sinks(text, sliding)), model.uses_alibi),
        num_heads=max(layer_shapes(model, index).total_num_attention_heads // ranks, 1),
        num_kv_heads=max(kv_heads // ranks, 1),
        head_size=head_size,
        value_size=head_size,
        dtype=model.dtype,
        kv_dtype=torch.float8_e4m3fn if decoder and cache.cache_dtype.startswith("fp8") else model.dtype,
        cached=decoder,
        block_size=cache.block_size if cache.user_specified_block_size else None,
    )
    name = f"{layer_type.removesuffix('attention').replace('_', ' ')}{'decoder' if decoder else 'encoder'}"
    return LayerKind(name, count, spec)


def _window(text_config: Any) -> int:
    # These state the distance to either side. A window also counts the query's own token.
    return text_config.sliding_window + (text_config.model_type in ("modernbert", "embedding_gemma2_text"))


def _has_sinks(text_config: Any, sliding: bool) -> bool:
    implied = text_config.model_type in ("gpt_oss", "openai_privacy_filter", "granite_swa", "granitemoe_swa")
    flags = ("swa_attention_sink_enabled", "add_swa_attention_sink_bias") if sliding else ()
    return getattr(text_config, "attention_sinks", implied) or any(
        getattr(text_config, flag, False) for flag in flags
    )
