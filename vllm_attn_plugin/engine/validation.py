"""Refuses, before weights load, a configuration that cannot work. Reports all its problems at once."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import spans
from vllm_attn_plugin.engine.built_layer import require_readable_cache
from vllm_attn_plugin.engine.model_audit import model_problems
from vllm_attn_plugin.engine.model_rules import is_encoder, layer_kinds
from vllm_attn_plugin.engine.policy import current_policy, target_device
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.engine.selection import runs_our_spans, treat
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.engine.untested import per_step_rules, unproven
from vllm_attn_plugin.kernels.route import Choice, FallbackError, choose_route, get_kernel
from vllm_attn_plugin.models.findings import Outcome
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.patching.registry import installed
from vllm_attn_plugin.visibility.features import Feature


def validate(config: VllmConfig, choice: Choice) -> None:
    checks = (
        _context_parallelism,
        _token_budget,
        _strict_fallbacks,
        _unreadable_cache,
        _remote_hits,
        _foreign_scheduler,
        _draft_metadata,
        model_problems,
        _untested_release,
        _lost_patches,
        current_policy().problems,
    )
    refuse(problem for check in checks for problem in check(config, choice))


def check_encoder_layer(config: VllmConfig) -> None:
    """For each ENCODER_ONLY layer as it is built, since a config need not reveal that it has one."""
    refuse(_sharded_encoder(config))


def _sharded_encoder(config: VllmConfig) -> Iterator[Exception]:
    if (size := config.parallel_config.prefill_context_parallel_size) > 1:
        problem = NotImplementedError(
            f"prefill_context_parallel_size={size} is not supported with ENCODER_ONLY attention: each rank "
            "would see only its own shard of a bidirectional sequence. Set it to 1, and use tensor or data "
            "parallelism instead."
        )
        yield refusal("sharded_encoder", problem)


def _context_parallelism(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    unsupported = ["prefill_context_parallel_size", "decode_context_parallel_size"]
    if is_encoder(config.model_config):
        yield from _sharded_encoder(config)
        unsupported.remove("prefill_context_parallel_size")
    for setting in unsupported:
        if choice.kernel and (size := getattr(config.parallel_config, setting)) > 1 and layer_kinds(config):
            problem = NotImplementedError(
                f"{setting}={size} is not supported by the {choice.kernel} kernel, which needs all of a "
                "sequence's keys on one rank. Set it to 1, and use tensor parallelism instead."
            )
            yield refusal("context_parallelism", problem)


def _token_budget(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    model, budget = config.model_config, config.scheduler_config.max_num_batched_tokens
    if spans.has_spans(config):
        for text in spans.chunk_problems(config, "image", spans.image_tokens(model)):
            yield refusal("image_budget", ValueError(text))
    if is_encoder(model) and budget < model.max_model_len:
        problem = ValueError(
            f"max_num_batched_tokens={budget} is below max_model_len={model.max_model_len}, but a "
            "bidirectional encoder cannot be prefilled in chunks. Raise the first, or lower the second."
        )
        yield refusal("encoder_budget", problem)


def _strict_fallbacks(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    if choice.kernel is None or not settings.strict():
        return
    device = target_device()
    for spec in (kind.spec for kind in layer_kinds(config)):
        if name := treat(config, spec).kernel:
            kernel = get_kernel(name)
            try:
                choose_route(kernel, spec.shape(kernel, device), spec.features, strict=True)
            except FallbackError as problem:
                yield problem


def _unreadable_cache(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    if any(kind.spec.cached and treat(config, kind.spec).kernel for kind in layer_kinds(config)):
        try:
            require_readable_cache(config.cache_config.cache_dtype)
        except NotImplementedError as problem:
            yield problem


def _remote_hits(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    """`patches.long_span_cache_hits` can shorten only the engine's own hits."""
    connected = config.kv_transfer_config and config.kv_transfer_config.kv_connector
    wide = (kind.spec for kind in layer_kinds(config) if Feature.WIDE_SPANS in kind.spec.features)
    if connected and any(runs_our_spans(config, spec) for spec in wide):
        problem = ValueError(
            "This model's images are longer than its window, so a KV connector's hit could end inside one "
            "without the keys that the rest of it sees. Leave --kv-transfer-config out."
        )
        yield refusal("remote_span_hits", problem)


def _foreign_scheduler(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    """`patches.cut_images` watches only vLLM's scheduler and its subclasses."""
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


def _draft_metadata(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    """On ROCm, the V1 runner's drafters accept only the metadata classes on a list of their own."""
    speculation = config.speculative_config
    if not (choice.kernel and speculation and current_platform.is_rocm()):
        return
    if getattr(config, "use_v2_model_runner", True) or speculation.num_speculative_tokens == 1:
        return
    if speculation.use_eagle() or speculation.uses_draft_model():
        problem = NotImplementedError(
            f"On this platform, the V1 model runner cannot draft several tokens on the {choice.kernel} "
            "kernel. Set VLLM_USE_V2_MODEL_RUNNER=1, or num_speculative_tokens to 1."
        )
        yield refusal("draft_metadata", problem)


def _untested_release(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    for kind in layer_kinds(config):
        yield from unproven_rules(config, kind.spec, treat(config, kind.spec))


def unproven_rules(config: VllmConfig, spec: LayerSpec, treatment: Treatment) -> Iterator[Exception]:
    """On an untested engine. A rule that vLLM builds and runs by itself is not ours to refuse."""
    is_mended = any(each.outcome is Outcome.MENDED for each in record_of(config).model_findings)
    if treatment.kernel or treatment.corrections or is_mended:
        for rule in per_step_rules(spec.mask):
            yield from unproven(config, rule, current_policy().packages)


def _lost_patches(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    for patch in installed():
        if config.model_config.hf_config.model_type in patch.model_types:
            yield from patch.lost_modules()
