"""Describes a latent layer that vLLM builds, and compares it with the model's reference."""

from dataclasses import replace
from math import isclose, log
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.engine.audit.layer_audit import component_being_built
from vllm_attn_plugin.engine.audit.outcomes import OTHER_CODE, mended, refused
from vllm_attn_plugin.engine.layers import AuditedLayer
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.models import comparison
from vllm_attn_plugin.models.disputes import dispute
from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.identity import Component, LayerId, layer_index
from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule, ScoreOptions
from vllm_attn_plugin.visibility.latent import LatentRule

_OF_V4_LAYERS = ("attn_sink", "window_size", "compress_ratio", "head_dim", "n_local_heads", "scale")


def spec_of_mla_arguments(config: VllmConfig, arguments: dict[str, Any]) -> LayerSpec:
    """The spec that `MLAAttention.__init__` would build."""
    rule, indexer = LatentRule(), arguments.get("indexer")
    if arguments.get("use_sparse"):
        fused, stated = forecast_of(config).fused_latent, config.model_config.hf_text_config
        top_k = (fused and fused.top_k) or _top_k(indexer) or _top_k(stated)
        rule = LatentRule(top_k, shares_list=indexer is None)
    sizes = (arguments["qk_nope_head_dim"] + arguments["qk_rope_head_dim"], arguments["v_head_dim"])
    scores = ScoreOptions(float(arguments["scale"]), sinks=arguments.get("sinks") is not None)
    return _spec(config, rule, arguments.get("sliding_window"), scores, arguments["num_heads"], sizes)


def v4_layers(model: torch.nn.Module) -> dict[str, Any]:
    """The layers of DeepSeek V4 and V4.1, by name. Each platform has classes of its own for them."""
    found: dict[str, Any] = {}
    inner: set[torch.nn.Module] = set()
    for path, module in model.named_modules():
        if module not in inner and all(hasattr(module, name) for name in _OF_V4_LAYERS):
            found[getattr(module, "prefix", path)] = module
            inner.update(module.modules())
    return found


def spec_of_v4_layer(config: VllmConfig, layer: Any) -> LayerSpec:
    ratio, top_k = getattr(layer, "role", layer).compress_ratio, _top_k(layer.indexer)
    if forecast_of(config).reading.is_stated:  # V4.1, whose layers without an indexer take an earlier list
        rule = LatentRule(top_k or _top_k(config.model_config.hf_config), ratio, not top_k)
    else:  # for V4, a ratio of 1 means no groups
        rule = LatentRule(top_k, ratio * (ratio > 1))
    scores, sizes = ScoreOptions(float(layer.scale), sinks=True), (layer.head_dim,) * 2
    return _spec(
        config, rule if ratio else LatentRule(), layer.window_size, scores, layer.n_local_heads, sizes
    )


def audit_latent_layer(config: VllmConfig, name: str, built: LayerSpec) -> AuditedLayer:
    """Refusals are among the findings."""
    layer_id, length = (
        LayerId(component_being_built(config), layer_index(name)),
        config.model_config.max_model_len,
    )
    if config.speculative_config and ".mtp." in f".{name}":
        layer_id = replace(layer_id, component=Component.DRAFTER)
    layer = AuditedLayer(id=layer_id, unmended=built, asked=built, spec=built)
    if (reference := forecast_of(config).reading.counterpart(layer_id, built.head_size, False)) is None:
        return layer
    unknown = (*comparison.not_compared(built, reference), *["spans"] * config.model_config.is_mm_prefix_lm)
    if reference.spec.scores.sinks and not built.scores.sinks:  # a model's own class may add them later
        unknown = (*unknown, "sinks")
    disputes = (dispute(reference.dispute),) if reference.dispute else ()
    layer = replace(layer, reference=reference, not_compared=unknown, findings=disputes)
    for mismatch in (
        *comparison.mismatches(built, reference, length),
        *comparison.latent_mismatches(built, reference, length),
    ):
        if mismatch.name in unknown:
            continue
        finding = _judge(config, mismatch, built, reference)
        layer = replace(layer, findings=(*layer.findings, finding))
        if mismatch.name == "scale":
            asked = built.with_fields({"scores.scale": reference.spec.scores.scale})
            layer = replace(layer, asked=asked, spec=asked if finding.outcome is Outcome.MENDED else built)
    return layer


def _judge(
    config: VllmConfig, mismatch: comparison.Mismatch, built: LayerSpec, reference: ReferenceLayer
) -> Finding:
    forecast, text, cure = forecast_of(config), config.model_config.hf_text_config, OTHER_CODE
    asked = reference.spec.latent or LatentRule()
    if mismatch.name == "scale" and not built.mask.window and _lacks_yarns_factor(text, built, reference):
        return mended("scale", str(mismatch))
    if mismatch.name == "shares_list":
        shared = [bool(each.spec.latent and each.spec.latent.shares_list) for each in forecast.reading.layers]
        is_stated = getattr(text, "index_topk_pattern", None) or getattr(text, "index_topk_freq", 1) > 1
        if is_stated and not any(shared):
            return dispute("shared_lists")
        pattern = "".join("S" if each else "F" for each in shared)
        cure = f"""Pass --hf-overrides '{{"index_topk_pattern": "{pattern}"}}'"""
    elif mismatch.name == "top_k" and forecast.fused_latent and (fixed := forecast.fused_latent.top_k):
        cure = f"Upgrade the vendor's package, or pass --max-model-len {min(asked.top_k or fixed, fixed)}"
    elif mismatch.name == "direction" and reference.spec.mask.direction is Direction.BIDIRECTIONAL:
        cure = "Latent layers are causal. Set VLLM_MLA_DISABLE=1"
    return refused(mismatch.name, str(mismatch), cure)


def _lacks_yarns_factor(text: Any, built: LayerSpec, reference: ReferenceLayer) -> bool:
    """Whether that factor is the whole difference. vLLM might apply any other one elsewhere."""
    rope = getattr(text, "rope_parameters", None) or {}
    factor = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * log(rope.get("factor") or 1)
    return isclose((built.scores.scale or 0) * factor**2, reference.spec.scores.scale or 0, rel_tol=1e-4)


def _top_k(owner: Any) -> int | None:
    return getattr(owner, "topk_tokens", None) or getattr(owner, "index_topk", None)


def _spec(
    config: VllmConfig,
    rule: LatentRule,
    window: int | None,
    scores: ScoreOptions,
    heads: int,
    sizes: tuple[int, int],
) -> LayerSpec:
    dtype = config.model_config.dtype
    return LayerSpec(
        mask=MaskRule(window=window),
        scores=scores,
        num_heads=heads,
        num_kv_heads=1,
        head_size=sizes[0],
        value_size=sizes[1],
        dtype=dtype,
        kv_dtype=torch.float8_e4m3fn if config.cache_config.cache_dtype.startswith("fp8") else dtype,
        latent=rule,
    )
