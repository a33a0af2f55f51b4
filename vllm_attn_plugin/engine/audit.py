"""Each layer that vLLM builds is compared with the model's reference, mended, and given its backend."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin.engine.built_layer import spec_of_arguments
from vllm_attn_plugin.engine.compat import layers_opt_out_of_spans
from vllm_attn_plugin.engine.model_rules import prompt_as_span
from vllm_attn_plugin.engine.outcomes import OTHER_CODE, judge, log_findings, refusals_for, refused
from vllm_attn_plugin.engine.record import BuiltLayer
from vllm_attn_plugin.engine.reference import reading_of
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.engine.selection import choose, treat
from vllm_attn_plugin.engine.spans import runs_prompt_as_span
from vllm_attn_plugin.engine.validation import unproven_rules, validate
from vllm_attn_plugin.kernels.route import Choice
from vllm_attn_plugin.models import comparison
from vllm_attn_plugin.models.disputes import dispute
from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.spec import Direction, LayerSpec


def audit_layer(config: VllmConfig, layer: Any, arguments: dict[str, Any]) -> BuiltLayer:
    """From the arguments of `Attention.__init__`. Raises if the layer must not be served."""
    unmended, drafter = spec_of_arguments(config, layer, arguments), _is_drafter(config)
    reference = None if drafter else _counterpart(config, arguments.get("prefix", ""), unmended)
    asked = spec = unmended
    findings: list[Finding] = []
    unknown: tuple[str, ...] = ()
    if reference is not None:
        unknown = comparison.not_compared(unmended, reference)
        asked = spec = _with_spans(config, unmended, reference)
        if not spec.mask.bidirectional_prompt:
            unmended = spec
        # The reading sees only the spans that come from token types.
        if (
            spec.mask.spans
            and not spec.mask.bidirectional_prompt
            and not _both_have_spans(config.model_config)
        ):
            unknown += ("spans",)
        if reference.spec.mask.spans:  # even if the engine was told to keep none
            asked = replace(asked, mask=replace(asked.mask, spans=True))
        if reference.dispute:
            findings.append(dispute(reference.dispute))
        for difference in _differences(config, spec, reference, arguments):
            if finding := judge(config.model_config, difference, unmended, type(layer).__name__, arguments):
                findings.append(finding)
                if finding.outcome is not Outcome.DISPUTED:
                    asked = difference.cured(asked)
                if finding.outcome is Outcome.MENDED:
                    spec = difference.cured(spec)
    elif not drafter and _ignores_is_causal(config, unmended):
        text = "The checkpoint says is_causal=False, and vLLM builds causal attention"
        findings.append(refused("direction", text, OTHER_CODE))
    problems = refusals_for(findings)
    treatment = treat(config, spec, drafter)
    if treatment.kernel and arguments.get("query_pre_quantized") and spec.kv_dtype.itemsize == 1:
        problem = NotImplementedError(
            f"This model quantises its queries to fp8, which the {treatment.kernel} kernel does not take. "
            "Set --kv-cache-dtype to auto, or name no kernel."
        )
        problems.append(refusal("fp8_query", problem))
    if not drafter:
        problems += unproven_rules(config, spec, treatment)
    refuse(problems)
    if treatment.kernel and not drafter and choose(config).kernel is None:
        validate(config, Choice(treatment.kernel, treatment.reason))  # the configuration did not reveal it
    log_findings(findings)
    compared = reference is not None
    return BuiltLayer(unmended, asked, spec, treatment, drafter, compared, tuple(findings), unknown)


def _differences(
    config: VllmConfig, built: LayerSpec, reference: ReferenceLayer, arguments: dict[str, Any]
) -> Iterator[comparison.Difference]:
    yield from comparison.differences(built, reference, config.model_config.max_model_len)
    if _both_have_spans(config.model_config) and layers_opt_out_of_spans():
        yield from comparison.span_differences(built, reference)
    if built.scores.alibi:
        yield from comparison.slope_differences(
            [float(slope) for slope in arguments["alibi_slopes"]], reference
        )
    if config.model_config.using_transformers_backend():
        yield from comparison.head_differences(built, reference, config.parallel_config.tensor_parallel_size)


def _is_drafter(config: VllmConfig) -> bool:
    if config.speculative_config is None:
        return config.model_config.runner_type == "draft"
    from vllm.compilation import backends  # which takes seconds to import

    return backends.model_tag != "backbone"


def _counterpart(config: VllmConfig, name: str, built: LayerSpec) -> ReferenceLayer | None:
    model = config.model_config
    sees_ahead = built.mask.direction is Direction.BIDIRECTIONAL
    reference = reading_of(model).counterpart(name, built.head_size, cross=sees_ahead and built.cached)
    if reference is None:
        return None
    # An image or audio tower is no layer of the text model, though it may look like one.
    heads = built.num_heads * config.parallel_config.tensor_parallel_size
    encodes = not built.cached and reference.spec.mask.direction is not Direction.BIDIRECTIONAL
    return None if model.is_multimodal_model and (encodes or heads != reference.spec.num_heads) else reference


def _ignores_is_causal(config: VllmConfig, built: LayerSpec) -> bool:
    """Without a reference, that is too little to mend a layer by."""
    model = config.model_config
    asks = model.runner_type == "pooling" and getattr(model.hf_text_config, "is_causal", True) is False
    return asks and built.mask.direction is Direction.CAUSAL


def _with_spans(config: VllmConfig, built: LayerSpec, reference: ReferenceLayer) -> LayerSpec:
    """vLLM decides on spans for the whole model. Before 0.36 it hands them to layers only as it runs."""
    model, asked, mask = config.model_config, reference.spec.mask, built.mask
    if asked.bidirectional_prompt and runs_prompt_as_span(model):
        mask = prompt_as_span(model, replace(mask, bidirectional_prompt=True, clamp_spans=asked.clamp_spans))
    elif _both_have_spans(model):
        spans = mask.spans and (asked.spans or layers_opt_out_of_spans())
        mask = replace(mask, spans=spans, longest_span=asked.longest_span)
    return replace(built, mask=mask)


def _both_have_spans(model: ModelConfig) -> bool:
    return model.is_mm_prefix_lm and any(each.spans for each in reading_of(model).masks)
