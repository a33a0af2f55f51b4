"""Refuses, before weights load, a configuration that cannot work. Reports all its problems at once."""

from collections.abc import Iterator

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import spans
from vllm_attn_plugin.engine.model_rules import is_encoder, layer_kinds
from vllm_attn_plugin.engine.policy import current_policy
from vllm_attn_plugin.kernels.route import Choice, FallbackError, choose_route, get_kernel
from vllm_attn_plugin.patching.registry import installed
from vllm_attn_plugin.visibility.features import Feature


def validate(config: VllmConfig, choice: Choice) -> None:
    checks = (
        _context_parallelism,
        _token_budget,
        _strict_fallbacks,
        _remote_hits,
        _lost_patches,
        current_policy().problems,
    )
    # Layers of several kinds can have the same problem.
    problems = list({str(found): found for check in checks for found in check(config, choice)}.values())
    if len(problems) == 1:
        raise problems[0]
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise type(problems[0])(f"This configuration has {len(problems)} problems:{listed}")


def check_encoder_layer(config: VllmConfig) -> None:
    """For each ENCODER_ONLY layer as it is built, since a config need not reveal that it has one."""
    for problem in _sharded_encoder(config):
        raise problem


def _sharded_encoder(config: VllmConfig) -> Iterator[Exception]:
    if (size := config.parallel_config.prefill_context_parallel_size) > 1:
        yield NotImplementedError(
            f"prefill_context_parallel_size={size} is not supported with ENCODER_ONLY attention: each rank "
            "would see only its own shard of a bidirectional sequence. Set it to 1, and use tensor or data "
            "parallelism instead."
        )


def _context_parallelism(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    unsupported = ["prefill_context_parallel_size", "decode_context_parallel_size"]
    if is_encoder(config.model_config):
        yield from _sharded_encoder(config)
        unsupported.remove("prefill_context_parallel_size")
    for setting in unsupported:
        if choice.kernel and (size := getattr(config.parallel_config, setting)) > 1 and layer_kinds(config):
            yield NotImplementedError(
                f"{setting}={size} is not supported by the {choice.kernel} kernel, which needs all of a "
                "sequence's keys on one rank. Set it to 1, and use tensor parallelism instead."
            )


def _token_budget(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    model, budget = config.model_config, config.scheduler_config.max_num_batched_tokens
    if spans.has_spans(config):
        yield from map(ValueError, spans.chunk_problems(config, "image", spans.image_tokens(model)))
    if is_encoder(model) and budget < model.max_model_len:
        yield ValueError(
            f"max_num_batched_tokens={budget} is below max_model_len={model.max_model_len}, but a "
            "bidirectional encoder cannot be prefilled in chunks. Raise the first, or lower the second."
        )


def _strict_fallbacks(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    if choice.kernel is None or not settings.strict():
        return
    kernel, device = get_kernel(choice.kernel), torch.device(current_platform.device_type)
    for kind in layer_kinds(config):
        try:
            choose_route(kernel, kind.spec.shape(kernel, device), kind.spec.features, strict=True)
        except FallbackError as problem:
            yield problem


def _remote_hits(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    """`patches.long_span_cache_hits` can shorten only the engine's own hits."""
    connected = choice.kernel and config.kv_transfer_config and config.kv_transfer_config.kv_connector
    if connected and any(Feature.WIDE_SPANS in kind.spec.features for kind in layer_kinds(config)):
        yield ValueError(
            "This model's images are longer than its window, so a KV connector's hit could end inside one "
            "without the keys that the rest of it sees. Leave --kv-transfer-config out."
        )


def _lost_patches(config: VllmConfig, choice: Choice) -> Iterator[Exception]:
    for patch in installed():
        if config.model_config.hf_config.model_type in patch.model_types:
            yield from patch.lost_modules()
