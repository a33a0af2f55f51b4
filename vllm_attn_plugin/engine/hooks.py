"""The two points where we step into vLLM on every platform: its configuration, and its choice of backend."""

import os
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import spans
from vllm_attn_plugin.engine.choice import choose, is_configured
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.model_rules import is_encoder, layer_kinds
from vllm_attn_plugin.engine.names import backend_name, backend_path, kernel_of
from vllm_attn_plugin.engine.platforms.host import current_host
from vllm_attn_plugin.engine.validation import check_encoder_layer, validate
from vllm_attn_plugin.patches.wrapping import wrap
from vllm_attn_plugin.visibility.features import Feature


def attach() -> None:
    if os.environ.get(settings.RETIRED_VARIABLE):
        logger.warning_once(settings.RETIRED_VARIABLE_ADVICE)
    wrap(VllmConfig, "try_verify_and_update_config", _configure)
    wrap(type(current_platform), "get_attn_backend_cls", _backend_path, ["attn_selector_config"])
    current_host().attach()


def _configure(model_hooks: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    """Runs before the engine's own checks, and before a model's hook can replace the user's choice."""
    if config.model_config is None or is_configured(config):
        model_hooks(config)
        return
    choice = choose(config)
    validate(config, choice)
    chosen = backend_name(choice.kernel) if choice.kernel else "the engine's own backend"
    logger.info("vllm-attn-plugin: attention runs on %s, because %s.", chosen, choice.reason)
    # The selector remembers its answers by layer shape, but ours depend on the whole model.
    selector._cached_get_attn_backend.cache_clear()
    if spans.has_spans(config):
        config.scheduler_config.disable_chunked_mm_input = True  # vLLM sets it on CUDA and ROCm alone
    if is_encoder(config.model_config):
        _prefill_whole_sequences(config)
    if choice.kernel and (kinds := layer_kinds(config)):
        _run_shielded(model_hooks, config)
        if any(
            Feature.SPANS in kind.features and kind.rule.window and not kind.rule.clamp_spans
            for kind in kinds
        ):
            spans.keep_long_spans(config.model_config)
    else:
        model_hooks(config)


def _prefill_whole_sequences(config: VllmConfig) -> None:
    """In an encoder, the start of a sequence depends on its end. vLLM only warns about these options."""
    for section, option, off in (
        (config.cache_config, "enable_prefix_caching", False),
        (config.scheduler_config, "enable_chunked_prefill", False),
        (config.scheduler_config, "long_prefill_token_threshold", 0),
    ):
        if getattr(section, option):
            setattr(section, option, off)
            logger.warning(
                "vllm-attn-plugin: turning %s off, because a bidirectional encoder must see each sequence "
                "whole and can never reuse a prefix.",
                option,
            )


def _run_shielded(model_hooks: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    """Models' hooks force, or insist on, a stock backend that knows their rule. Ours know every rule."""
    media = config.model_config.multimodal_config
    for_vision = media and media.mm_encoder_attn_backend
    asked, config.attention_config.backend = config.attention_config.backend, None
    model_hooks(config)
    config.attention_config.backend = asked
    if media and media.mm_encoder_attn_backend not in current_platform.get_supported_vit_attn_backends():
        media.mm_encoder_attn_backend = for_vision


def _backend_path(
    stock: Callable[..., str],
    platform: type,
    selected_backend: Any,
    attn_selector_config: Any,
    *args: Any,
    **kwargs: Any,
) -> str:
    from vllm_attn_plugin.engine.backend import backend_class

    config = get_current_vllm_config()
    if attn_selector_config.attn_type == AttentionType.ENCODER_ONLY:
        check_encoder_layer(config)
    is_dense = not (attn_selector_config.use_mla or attn_selector_config.use_sparse)
    kernel = choose(config, selected_backend).kernel if is_dense else None
    if kernel is None:
        selected_backend = None if kernel_of(selected_backend) else selected_backend
        return stock(platform, selected_backend, attn_selector_config, *args, **kwargs)
    backend = backend_class(kernel)
    if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
        raise ValueError(
            f"{backend.get_name()} cannot serve this model: {'; '.join(reasons)}. Change those options, "
            f"or set {settings.BACKEND_VARIABLE}=off to use the engine's own backend."
        )
    return backend_path(kernel)
