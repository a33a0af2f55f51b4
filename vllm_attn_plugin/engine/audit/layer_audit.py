"""Compares a layer that vLLM is about to build with the model's reference, and works out its mends."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig

from vllm_attn_plugin.engine.audit.forecast import with_prompt_rule
from vllm_attn_plugin.engine.audit.layer_arguments import spec_of_arguments
from vllm_attn_plugin.engine.audit.outcomes import OTHER_CODE, judge, refused
from vllm_attn_plugin.engine.compat import layers_opt_out_of_spans
from vllm_attn_plugin.engine.layers import AuditedLayer
from vllm_attn_plugin.engine.state import forecast_of, is_drafter, state_of
from vllm_attn_plugin.models import comparison
from vllm_attn_plugin.models.disputes import dispute
from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.identity import Component, LayerId, layer_index
from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.spec import Direction, LayerSpec


def audit_layer(config: VllmConfig, layer: Any, arguments: dict[str, Any]) -> AuditedLayer:
    """Audit a layer by the arguments of its `Attention.__init__`. Refusals are among the findings."""
    unmended = spec_of_arguments(config, layer, arguments)
    layer_id = LayerId(component_being_built(config), layer_index(arguments.get("prefix", "")))
    if (reference := _counterpart(config, layer_id, unmended)) is None:
        found = () if layer_id.component is Component.DRAFTER else tuple(_without_reference(config, unmended))
        return AuditedLayer(id=layer_id, unmended=unmended, asked=unmended, spec=unmended, findings=found)

    unknown = comparison.not_compared(unmended, reference)
    asked = spec = _with_spans(config, unmended, reference)
    if not spec.mask.bidirectional_prompt:
        unmended = spec
        # The reading finds only spans that token types mark.
        if spec.mask.spans and not _both_have_spans(config):
            unknown += ("spans",)
    if reference.spec.mask.spans:  # the model asks for spans even if the engine has them off
        asked = asked.with_fields({"mask.spans": True})
    findings = [dispute(reference.dispute)] if reference.dispute else []
    for mismatch in _mismatches(config, spec, reference, arguments):
        if finding := judge(config, mismatch, unmended, type(layer).__name__, arguments):
            findings.append(finding)
            if finding.outcome is not Outcome.DISPUTED:
                asked = mismatch.mended(asked)
            if finding.outcome is Outcome.MENDED:
                spec = mismatch.mended(spec)
    return AuditedLayer(
        id=layer_id,
        unmended=unmended,
        asked=asked,
        spec=spec,
        reference=reference,
        findings=tuple(findings),
        not_compared=unknown,
    )


def _mismatches(
    config: VllmConfig, built: LayerSpec, reference: ReferenceLayer, arguments: dict[str, Any]
) -> Iterator[comparison.Mismatch]:
    yield from comparison.mismatches(built, reference, config.model_config.max_model_len)
    if _both_have_spans(config) and layers_opt_out_of_spans():
        yield from comparison.span_mismatches(built, reference)
    if built.scores.alibi:
        yield from comparison.slope_mismatches(list(map(float, arguments["alibi_slopes"])), reference)
    if config.model_config.using_transformers_backend():
        yield from comparison.head_mismatches(built, reference, config.parallel_config.tensor_parallel_size)


def component_being_built(config: VllmConfig) -> Component:
    """The part of the model that vLLM is building."""
    if is_drafter(config):
        return Component.DRAFTER
    if state_of(config).building_tower:
        return Component.TOWER
    if config.speculative_config is None:
        return Component.TEXT
    from vllm.compilation import backends  # which takes seconds to import

    return Component.TEXT if backends.model_tag == "backbone" else Component.DRAFTER


def _counterpart(config: VllmConfig, layer_id: LayerId, built: LayerSpec) -> ReferenceLayer | None:
    cross = built.mask.direction is Direction.BIDIRECTIONAL and built.cached
    if (reference := forecast_of(config).reading.counterpart(layer_id, built.head_size, cross)) is None:
        return None
    # Some models do not mark their towers, whose layers may look like the text model's.
    heads = built.num_heads * config.parallel_config.tensor_parallel_size
    encodes = not built.cached and reference.spec.mask.direction is not Direction.BIDIRECTIONAL
    may_be_tower = config.model_config.is_multimodal_model and (encodes or heads != reference.spec.num_heads)
    return None if may_be_tower else reference


def _without_reference(config: VllmConfig, built: LayerSpec) -> Iterator[Finding]:
    """Refuse a causal layer if the checkpoint says `is_causal=False`. A mend would need the reference."""
    model = config.model_config
    asks = model.runner_type == "pooling" and getattr(model.hf_text_config, "is_causal", True) is False
    if asks and built.mask.direction is Direction.CAUSAL:
        text = "The checkpoint says is_causal=False, and vLLM builds causal attention"
        yield refused("direction", text, OTHER_CODE)


def _with_spans(config: VllmConfig, built: LayerSpec, reference: ReferenceLayer) -> LayerSpec:
    """`built`, with the spans that it will get. Before vLLM 0.36, a layer's arguments do not show them."""
    asked, mask = reference.spec.mask, built.mask
    if asked.bidirectional_prompt and forecast_of(config).prompt_is_span:
        mask = with_prompt_rule(
            config, replace(mask, bidirectional_prompt=True, clamp_spans=asked.clamp_spans)
        )
    elif _both_have_spans(config):
        spans = mask.spans and (asked.spans or layers_opt_out_of_spans())
        mask = replace(mask, spans=spans, longest_span=asked.longest_span)
    return replace(built, mask=mask)


def _both_have_spans(config: VllmConfig) -> bool:
    return config.model_config.is_mm_prefix_lm and any(
        each.spans for each in forecast_of(config).reading.masks
    )
