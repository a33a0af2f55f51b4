"""Start-up: the choice of backend, validation, and the settings that a model's rule depends on."""

from collections.abc import Callable

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention import selector

from vllm_attn_plugin.engine import spans
from vllm_attn_plugin.engine.backend_names import backend_name
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.model_rules import is_encoder, layer_kinds
from vllm_attn_plugin.engine.selection import choose, is_configured
from vllm_attn_plugin.engine.validation import validate


def configure(model_hooks: Callable[[VllmConfig], None], config: VllmConfig) -> None:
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
            mask.spans and mask.window and not mask.clamp_spans for mask in (kind.spec.mask for kind in kinds)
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
