"""What the model's rule demands of the configuration, before any layer is built."""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import spans
from vllm_attn_plugin.engine.audit.deployed_reading import stated_query_scaling, takes_images
from vllm_attn_plugin.engine.audit.forecast import has_bidirectional_prompt, is_encoder
from vllm_attn_plugin.engine.audit.outcomes import mended, refusals_for, refused
from vllm_attn_plugin.engine.compat import share_spans_with_text_model
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.refusals import refusal
from vllm_attn_plugin.engine.state import forecast_of, is_drafter, state_of
from vllm_attn_plugin.models.disputes import dispute
from vllm_attn_plugin.models.findings import Finding, Outcome
from vllm_attn_plugin.models.spec import Direction


def audit_model(config: VllmConfig) -> list[Finding]:
    """Compare what vLLM sets for the whole model with the reference, and mend the configuration."""
    model, forecast, prompt = config.model_config, forecast_of(config), has_bidirectional_prompt(config)
    findings = [*map(dispute, _disputes(model)), *_keep_query_scaling(model)]
    if any(mask.spans for mask in forecast.reading.masks) and not model.is_mm_prefix_lm:
        findings.append(_turn_spans_on(model, "spans", "an image's tokens to see one another"))
    elif spans.has_spans(config) and not takes_images(model) and not prompt:
        _set_spans(model, False)  # vLLM keeps spans on while any modality is on, and 0.23 always does
    if prompt and model.is_multimodal_model:
        findings.append(_turn_spans_on(model, "bidirectional_prompt", "a bidirectional prompt"))
        if findings[-1].outcome is Outcome.MENDED:
            forecast.prompt_is_span = True
            spans.keep_long_spans(model)
    if (is_encoder(config) or prompt) and not settings.skips("whole_prompts"):
        _prefill_whole_prompts(config)
    return findings


def keep_images_whole(config: VllmConfig) -> None:
    """Keep a prefill chunk from ending inside an image. vLLM does so on CUDA and ROCm alone."""
    if spans.has_spans(config) and not settings.skips("whole_images"):
        config.scheduler_config.disable_chunked_mm_input = True


def deliver_spans(config: VllmConfig) -> None:
    """Make vLLM hand every span, even one longer than the window, to the layers whose spans we run."""
    masks = [spec.mask for spec in forecast_of(config).our_spans]
    if masks:
        share_spans_with_text_model(config.model_config)
    if any(mask.window and not mask.clamp_spans for mask in masks):
        spans.keep_long_spans(config.model_config)


def unchecked_problems(reason: str | None) -> Iterator[Exception]:
    """Warn of an unchecked model, or in strict mode yield its refusal."""
    if reason is None:
        return
    problem = f"The model is unchecked, so its attention may be wrong: {reason.rstrip('.')}."
    if settings.strict():
        cure = f"Test it with `vllm-attn verify --model`, or unset {settings.STRICT_VARIABLE}."
        yield refusal("unchecked", RuntimeError(f"{problem} {cure}"))
    else:
        logger.warning_once("vllm-attn-plugin: %s", problem)


def _disputes(model: ModelConfig) -> Iterator[str]:
    """The disputes that show in no layer's arguments."""
    if model.is_diffusion and model.get_sliding_window():
        yield "canvas_window"


def _keep_query_scaling(model: ModelConfig) -> Iterator[Finding]:
    """vLLM's Llama 4 drops the checkpoint's scaling of far queries, up to a `max_model_len` of 32,768."""
    text, option = model.hf_text_config, "attn_temperature_tuning"
    if not getattr(text, option, False) or model.using_transformers_backend():
        return
    if not stated_query_scaling(model) and text.floor_scale <= model.max_model_len <= 2**15:
        asked = f"queries scaled from position {text.floor_scale - 1} on"
        yield (finding := mended("query_scaling", f"The model asks for {asked}, and vLLM turns that off"))
        if finding.outcome is Outcome.MENDED:
            model.override_generation_config = model.override_generation_config | {option: True}


def _turn_spans_on(model: ModelConfig, name: str, asked: str) -> Finding:
    text = f"The model asks for {asked}, and vLLM builds causal attention"
    if getattr(model.hf_config, "is_mm_prefix_lm", None) is False:
        text_only = f", or {spans.TEXT_ONLY}" * (name == "spans")
        return refused(name, text, f"Take is_mm_prefix_lm=False out of the configuration{text_only}")
    if (finding := mended(name, text)).outcome is Outcome.MENDED:
        _set_spans(model, True)
    return finding


def _set_spans(model: ModelConfig, on: bool) -> None:
    # vLLM derives `model_arch_config` from `hf_config` whenever it copies the configuration, so set both.
    model.hf_config.is_mm_prefix_lm = model.model_arch_config.is_mm_prefix_lm = on
    vars(model).pop("is_mm_prefix_lm", None)  # a cached property


def _prefill_whole_prompts(config: VllmConfig) -> None:
    """Turn off each option that computes part of a prompt: a bidirectional one's start depends on its end."""
    scheduler = config.scheduler_config
    for section, option, off in (
        (config.cache_config, "enable_prefix_caching", False),
        (scheduler, "enable_chunked_prefill", False),
        (scheduler, "long_prefill_token_threshold", 0),
    ):
        if getattr(section, option):
            setattr(section, option, off)
            logger.warning(
                "vllm-attn-plugin: turning %s off, because a bidirectional model must see each prompt "
                "whole and can never reuse a prefix.",
                option,
            )
    fit_whole_prompts(config)


def fit_whole_prompts(config: VllmConfig) -> None:
    """Without chunked prefill, raise the token budget to `max_model_len`, or long prompts wait for ever."""
    scheduler, longest = config.scheduler_config, config.model_config.max_model_len
    # If vLLM itself knows that the model is an encoder, a small budget is the user's choice, and is refused.
    if scheduler.enable_chunked_prefill or config.model_config.attn_type == "encoder_only":
        return
    if scheduler.max_num_batched_tokens < longest and not settings.skips("whole_prompts"):
        logger.warning(
            "vllm-attn-plugin: raising max_num_batched_tokens from %d to max_model_len=%d, because this "
            "model prefills each prompt in one step.",
            scheduler.max_num_batched_tokens,
            longest,
        )
        scheduler.max_num_batched_tokens = longest
        scheduler.max_num_encoder_input_tokens = scheduler.encoder_cache_size = longest


def model_problems(config: VllmConfig) -> Iterator[Exception]:
    """The refusals of rules that no backend can keep under this configuration."""
    model, forecast = config.model_config, forecast_of(config)
    reading, masks = forecast.reading, forecast.reading.masks
    yield from refusals_for(forecast.findings)
    if reading.unfinished:
        problem: Exception = RuntimeError(
            f"This model cannot be checked, because {reading.problem}. Another replica might then serve "
            "other attention. Start it again once the host has time and memory to spare. If the hub is "
            "out of reach, set HF_HUB_OFFLINE=1."
        )
        yield refusal("unfinished_reading", problem)
    elif not is_drafter(config):
        yield from unchecked_problems(reading.problem)
    if (
        model.runner_type == "generate"
        and masks
        and all(m.direction is Direction.BIDIRECTIONAL for m in masks)
    ):
        problem = ValueError(
            "This model's attention is bidirectional, so it cannot generate token by token. Pass "
            "--runner pooling --convert embed, or serve a causal checkpoint."
        )
        yield refusal("bidirectional_generation", problem)
    if chunks := getattr(model.hf_text_config, "dual_chunk_attention_config", None):
        yield from _dual_chunk_problems(chunks, model.max_model_len)
    if has_bidirectional_prompt(config):
        yield from _prompt_problems(config)


def _dual_chunk_problems(chunks: Any, max_length: int) -> Iterator[Exception]:
    size = chunks.get("chunk_size") if isinstance(chunks, dict) else None
    if not isinstance(size, int) or size < 1:
        text = (
            "This checkpoint asks for dual-chunk attention, which vLLM would run as plain attention, and its "
            "dual_chunk_attention_config has no chunk_size up to which the two agree. Add that number."
        )
        yield refusal("dual_chunks", ValueError(text))
    elif max_length > size:
        text = (
            f"Beyond {size} tokens this checkpoint asks for dual-chunk attention, which vLLM "
            f"would run as plain attention. Pass --max-model-len {size}, where the two agree."
        )
        yield refusal("dual_chunks", NotImplementedError(text))


def _prompt_problems(config: VllmConfig) -> Iterator[Exception]:
    as_span = forecast_of(config).prompt_is_span
    if as_span and not state_of(config).policy.takes_prompt_spans(config):
        problem = NotImplementedError(
            "This model's prompt is bidirectional, which the V1 model runner cannot say. "
            "Set VLLM_USE_V2_MODEL_RUNNER=1."
        )
        yield refusal("prompt_runner", problem)
    budget = config.scheduler_config.max_num_scheduled_tokens
    used = {
        "--kv-transfer-config": config.kv_transfer_config and config.kv_transfer_config.kv_connector,
        # Without a span, the drafts of one step would see one another.
        "--speculative-config": config.speculative_config and not as_span,
        "--max-num-scheduled-tokens": budget and budget < config.model_config.max_model_len,
    }
    for option in (option for option, is_used in used.items() if is_used):
        problem = NotImplementedError(
            f"This model's prompt is bidirectional, and is prefilled whole. Leave {option} out."
        )
        yield refusal("prompt_sharing", problem)
