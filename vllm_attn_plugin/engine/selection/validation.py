"""Refuses, before weights load, a configuration that cannot work. Reports all its problems at once."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import spans
from vllm_attn_plugin.engine.audit.forecast import is_encoder
from vllm_attn_plugin.engine.audit.layer_arguments import require_readable_cache
from vllm_attn_plugin.engine.audit.model_audit import model_problems
from vllm_attn_plugin.engine.audit.outcomes import refusals_for
from vllm_attn_plugin.engine.layers import BuiltLayer, Selection
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.engine.selection.selector import select_model
from vllm_attn_plugin.engine.selection.untested import per_step_rules, unproven
from vllm_attn_plugin.engine.state import forecast_of, state_of
from vllm_attn_plugin.kernels.route import FallbackError, choose_route, get_kernel
from vllm_attn_plugin.models.findings import Outcome
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.patching.registry import installed
from vllm_attn_plugin.visibility.features import Feature


def validate_model(config: VllmConfig, selection: Selection) -> None:
    """Refuse a configuration under which the model cannot be served as selected."""
    refuse(
        chain(
            _context_parallelism(config, selection),
            _token_budget(config),
            _strict_fallbacks(config),
            _unreadable_cache(config),
            _remote_hits(config),
            _foreign_scheduler(config),
            _draft_metadata(config, selection),
            model_problems(config),
            _untested_release(config),
            _lost_patches(config),
            state_of(config).policy.problems(config, selection),
        )
    )


def validate_layer(config: VllmConfig, layer: BuiltLayer, arguments: dict[str, Any]) -> None:
    """Refuse a layer for the problems that could not be seen in the configuration."""
    problems, kernel = refusals_for(layer.findings), layer.selection.kernel
    if kernel and arguments.get("query_pre_quantized") and layer.spec.kv_dtype.itemsize == 1:
        problem = NotImplementedError(
            f"This model quantises its queries to fp8, which the {kernel} kernel does not take. "
            "Set --kv-cache-dtype to auto, or name no kernel."
        )
        problems.append(refusal("fp8_query", problem))
    if not layer.drafter:
        problems += _unproven_rules(config, layer.spec, layer.selection)
    refuse(problems)
    if kernel and not layer.drafter and select_model(config).kernel is None:
        validate_model(config, layer.selection)  # so far it was validated only for the stock backend


def check_encoder_layer(config: VllmConfig) -> None:
    """Refuse what no ENCODER_ONLY layer can run under. The configuration may not reveal such a layer."""
    refuse(_sharded_encoder(config))


def _sharded_encoder(config: VllmConfig) -> Iterator[Exception]:
    if (size := config.parallel_config.prefill_context_parallel_size) > 1:
        problem = NotImplementedError(
            f"prefill_context_parallel_size={size} is not supported with ENCODER_ONLY attention: each rank "
            "would see only its own shard of a bidirectional sequence. Set it to 1, and use tensor or data "
            "parallelism instead."
        )
        yield refusal("sharded_encoder", problem)


def _context_parallelism(config: VllmConfig, selection: Selection) -> Iterator[Exception]:
    unsupported = ["prefill_context_parallel_size", "decode_context_parallel_size"]
    if is_encoder(config):
        yield from _sharded_encoder(config)
        unsupported.remove("prefill_context_parallel_size")
    for setting in unsupported:
        if (
            selection.kernel
            and (size := getattr(config.parallel_config, setting)) > 1
            and forecast_of(config).kinds
        ):
            problem = NotImplementedError(
                f"{setting}={size} is not supported by the {selection.kernel} kernel, which needs all of a "
                "sequence's keys on one rank. Set it to 1, and use tensor parallelism instead."
            )
            yield refusal("context_parallelism", problem)


def _token_budget(config: VllmConfig) -> Iterator[Exception]:
    model, budget = config.model_config, config.scheduler_config.max_num_batched_tokens
    if spans.has_spans(config):
        for text in spans.chunk_problems(config, "image", spans.image_tokens(model)):
            yield refusal("image_budget", ValueError(text))
    if is_encoder(config) and budget < model.max_model_len:
        problem = ValueError(
            f"max_num_batched_tokens={budget} is below max_model_len={model.max_model_len}, but a "
            "bidirectional encoder cannot be prefilled in chunks. Raise the first, or lower the second."
        )
        yield refusal("encoder_budget", problem)


def _strict_fallbacks(config: VllmConfig) -> Iterator[Exception]:
    device = state_of(config).policy.device
    for spec, selection in forecast_of(config).selections.items():
        if selection.kernel and settings.strict():
            kernel = get_kernel(selection.kernel)
            try:
                choose_route(kernel, spec.shape(kernel, device), spec.features, strict=True)
            except FallbackError as problem:
                yield problem


def _unreadable_cache(config: VllmConfig) -> Iterator[Exception]:
    if any(spec.cached and selection.kernel for spec, selection in forecast_of(config).selections.items()):
        try:
            require_readable_cache(config.cache_config.cache_dtype)
        except NotImplementedError as problem:
            yield problem


def _remote_hits(config: VllmConfig) -> Iterator[Exception]:
    """Refuse a KV connector for long spans: `long_span_cache_hits` can shorten only the engine's own hits."""
    connected = config.kv_transfer_config and config.kv_transfer_config.kv_connector
    if connected and any(Feature.WIDE_SPANS in spec.features for spec in forecast_of(config).our_spans):
        problem = ValueError(
            "This model's images are longer than its window, so a KV connector's hit could end inside one "
            "without the keys that the rest of it sees. Leave --kv-transfer-config out."
        )
        yield refusal("remote_span_hits", problem)


def _foreign_scheduler(config: VllmConfig) -> Iterator[Exception]:
    """Refuse a scheduler that `cut_images` cannot watch: it sees only vLLM's and its subclasses."""
    scheduler = config.scheduler_config
    if not (scheduler.scheduler_cls and scheduler.enable_chunked_prefill and spans.has_spans(config)):
        return
    bases = {f"{base.__module__}.{base.__name__}" for base in scheduler.get_scheduler_cls().__mro__}
    if "vllm.v1.core.sched.scheduler.Scheduler" not in bases:
        problem = NotImplementedError(
            "This model's image tokens see one another, and --scheduler-cls names no subclass of vLLM's "
            "Scheduler, so nothing keeps it from cutting an image in two. Leave that out, pass "
            f"--no-enable-chunked-prefill, or {spans.TEXT_ONLY}."
        )
        yield refusal("image_scheduler", problem)


def _draft_metadata(config: VllmConfig, selection: Selection) -> Iterator[Exception]:
    """Refuse several drafts on ROCm's V1 runner, whose drafters accept only listed metadata classes."""
    speculation = config.speculative_config
    if not (selection.kernel and speculation and current_platform.is_rocm()):
        return
    if getattr(config, "use_v2_model_runner", True) or speculation.num_speculative_tokens == 1:
        return
    if speculation.use_eagle() or speculation.uses_draft_model():
        problem = NotImplementedError(
            f"On this platform, the V1 model runner cannot draft several tokens on the {selection.kernel} "
            "kernel. Set VLLM_USE_V2_MODEL_RUNNER=1, or num_speculative_tokens to 1."
        )
        yield refusal("draft_metadata", problem)


def _untested_release(config: VllmConfig) -> Iterator[Exception]:
    for spec, selection in forecast_of(config).selections.items():
        yield from _unproven_rules(config, spec, selection)


def _unproven_rules(config: VllmConfig, spec: LayerSpec, selection: Selection) -> Iterator[Exception]:
    """On an untested release, refuse per-step rules, unless vLLM builds and runs them without us."""
    is_mended = any(each.outcome is Outcome.MENDED for each in forecast_of(config).findings)
    if selection.is_ours or is_mended:
        for rule in per_step_rules(spec.mask):
            yield from unproven(config, rule, state_of(config).policy.packages)


def _lost_patches(config: VllmConfig) -> Iterator[Exception]:
    for patch in installed():
        if config.model_config.hf_config.model_type in patch.model_types:
            yield from patch.lost_modules()
