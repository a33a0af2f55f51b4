"""The `LayerSpec` of a layer that vLLM builds, from its constructor's arguments."""

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions


def built_spec(
    config: VllmConfig | None,
    attn_type: str,
    window: int | None,
    scores: ScoreOptions,
    heads: tuple[int, int, int],
    kv_cache_dtype: str,
) -> LayerSpec:
    """`heads` is their number, the number of KV heads, and their size."""
    # vLLM builds each model, a drafter too, under its own dtype. Other callers leave torch's default.
    dtype = torch.get_default_dtype()
    if config and config.model_config and dtype == torch.float32:
        dtype = config.model_config.dtype
    cached = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)
    cache = config and config.cache_config
    return LayerSpec(
        mask=_mask(config, attn_type, window),
        scores=scores,
        num_heads=heads[0],
        num_kv_heads=heads[1],
        head_size=heads[2],
        value_size=heads[2],
        dtype=dtype,
        kv_dtype=_cache_dtype(kv_cache_dtype, dtype) if cached else dtype,
        cached=cached,
        block_size=cache.block_size if cache and cache.user_specified_block_size else None,
    )


def _mask(config: VllmConfig | None, attn_type: str, window: int | None) -> MaskRule:
    if attn_type != AttentionType.DECODER:
        return MaskRule(Direction.BIDIRECTIONAL, window)
    if config is None or (model := config.model_config) is None:
        return MaskRule(Direction.CAUSAL, window)
    direction = Direction.BY_STEP if config.attention_config.use_non_causal else Direction.CAUSAL
    return MaskRule(
        Direction.BY_SEQUENCE if model.is_diffusion else direction,
        model.rswa_window or window,
        spans=model.is_mm_prefix_lm and not model.is_diffusion,
        keeps_prompt=model.rswa_window is not None,
    )


def _cache_dtype(kv_cache_dtype: str, model_dtype: torch.dtype) -> torch.dtype:
    if kv_cache_dtype == "auto":
        return model_dtype
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        return current_platform.fp8_dtype()
    known = {"fp8_e5m2": torch.float8_e5m2, "float16": torch.float16, "bfloat16": torch.bfloat16}
    if kv_cache_dtype not in known:
        raise NotImplementedError(f"vllm-attn-plugin has no {kv_cache_dtype} cache. Use auto or fp8.")
    return known[kv_cache_dtype]
