"""Converts between a `LayerSpec` and the arguments with which vLLM constructs a layer."""

from copy import copy
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin.engine.compat import has_prompt_blocks, layers_opt_out_of_spans
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions

_CACHE_DTYPES = {"fp8_e5m2": torch.float8_e5m2, "float16": torch.float16, "bfloat16": torch.bfloat16}
# The fields of `LayerSpec` that are plain arguments of `Attention.__init__`.
_ARGUMENTS = {
    "mask.window": "per_layer_sliding_window",
    "num_kv_heads": "num_kv_heads",
    "scores.scale": "scale",
    "scores.softcap": "logits_soft_cap",
}


def spec_of_arguments(config: VllmConfig, layer: Any, arguments: dict[str, Any]) -> LayerSpec:
    """The spec that `Attention.__init__` would build from `arguments` and a subclass's attributes."""
    cache, window = arguments.get("cache_config"), arguments.get("per_layer_sliding_window")
    scores = ScoreOptions(
        float(arguments["scale"]),
        arguments.get("logits_soft_cap") or None,
        arguments.get("sinks") is not None,
        arguments.get("alibi_slopes") is not None,
    )
    heads, head_size = arguments["num_heads"], arguments["head_size"]
    spec = _spec(
        config,
        arguments.get("attn_type", AttentionType.DECODER),
        cache.sliding_window if window is None and cache else window,
        scores,
        (heads, arguments.get("num_kv_heads") or heads, head_size),
        cache.cache_dtype if cache else "auto",
    )
    mask = replace(
        spec.mask,
        spans=(spec.mask.spans and arguments.get("use_mm_prefix", True))
        or _reads_prompt_blocks(config, spec),
        clamp_spans=arguments.get("mm_prefix_clamp_sliding_window", False),
        chunk=getattr(layer, "attention_chunk_size", None),
    )
    if any(base.__name__ == "PrefillPrefixLMAttention" for base in type(layer).__mro__):
        mask = replace(mask, direction=Direction.BY_STEP, bidirectional_prompt=True)
    return replace(spec, mask=mask, value_size=arguments.get("head_size_v") or head_size)


def _reads_prompt_blocks(config: VllmConfig, spec: LayerSpec) -> bool:
    return has_prompt_blocks(config) and spec.mask.direction is Direction.CAUSAL and spec.mask.window is None


def mended_arguments(arguments: dict[str, Any], built: LayerSpec, spec: LayerSpec) -> dict[str, Any]:
    """A copy of `arguments` that builds the layer `spec` instead of the layer `built`."""
    changes = {
        argument: attrgetter(field)(spec)
        for field, argument in _ARGUMENTS.items()
        if attrgetter(field)(spec) != attrgetter(field)(built)
    }
    if built.mask.window and spec.mask.window is None and (cache := arguments.get("cache_config")):
        changes["cache_config"] = copy(cache)  # a layer with no window would inherit the cache's
        changes["cache_config"].sliding_window = None
    if spec.mask.spans != built.mask.spans and layers_opt_out_of_spans():
        changes["use_mm_prefix"] = spec.mask.spans
    if spec.cached != built.cached:
        changes["attn_type"] = AttentionType.DECODER if spec.cached else AttentionType.ENCODER_ONLY
    return arguments | changes


def built_spec(
    config: VllmConfig | None,
    attn_type: str,
    window: int | None,
    scores: ScoreOptions,
    heads: tuple[int, int, int],
    kv_cache_dtype: str,
) -> LayerSpec:
    """The spec for an impl's arguments. `heads` is their number, the number of KV heads, and their size."""
    spec = _spec(config, attn_type, window, scores, heads, kv_cache_dtype)
    if spec.cached:
        require_readable_cache(kv_cache_dtype)
    if config and (layer := state_of(config).building):
        return replace(spec, mask=layer.spec.mask, value_size=layer.spec.value_size)
    return spec


def _spec(
    config: VllmConfig | None,
    attn_type: str,
    window: int | None,
    scores: ScoreOptions,
    heads: tuple[int, int, int],
    kv_cache_dtype: str,
) -> LayerSpec:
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
        kv_dtype=cache_dtype(kv_cache_dtype, dtype) if cached else dtype,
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


def require_readable_cache(kv_cache_dtype: str) -> None:
    if cache_dtype(kv_cache_dtype, torch.float32) == torch.uint8:
        raise NotImplementedError(
            f"vllm-attn-plugin has no {kv_cache_dtype} cache. Set --kv-cache-dtype to auto or fp8."
        )


def cache_dtype(kv_cache_dtype: str, model_dtype: torch.dtype) -> torch.dtype:
    """The dtype of a cache of this format. It is `uint8` for a format that only stock backends read."""
    if kv_cache_dtype == "auto":
        return model_dtype
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        return current_platform.fp8_dtype()
    return _CACHE_DTYPES.get(kv_cache_dtype, torch.uint8)
