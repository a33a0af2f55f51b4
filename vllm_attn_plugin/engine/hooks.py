"""The two points where we step into vLLM on every platform: its configuration, and its choice of backend."""

import os
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention import selector

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.choice import choose
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.names import backend_name, backend_path, kernel_of
from vllm_attn_plugin.engine.platforms.host import current_host
from vllm_attn_plugin.engine.validation import validate
from vllm_attn_plugin.patches.wrapping import wrap


def attach() -> None:
    if os.environ.get("VLLM_ATTENTION_BACKEND"):
        logger.warning_once(
            "vLLM no longer reads VLLM_ATTENTION_BACKEND. Use --attention-backend or %s instead.",
            settings.BACKEND_VARIABLE,
        )
    wrap(VllmConfig, "try_verify_and_update_config", _configure)
    wrap(type(current_platform), "get_attn_backend_cls", _backend_path, ["attn_selector_config"])
    current_host().attach()


def _configure(model_hooks: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    """Runs before the engine's own checks, and before a model's hook can replace the user's choice."""
    if config.model_config is None or getattr(config.model_config, "config_updated", False):
        model_hooks(config)
        return
    choice = choose(config)
    validate(config, choice)
    chosen = backend_name(choice.kernel) if choice.kernel else "the engine's own backend"
    logger.info("vllm-attn-plugin: attention runs on %s, because %s.", chosen, choice.reason)
    # The selector remembers its answers by layer shape, but ours depend on the whole model.
    selector._cached_get_attn_backend.cache_clear()
    if choice.kernel is None:
        model_hooks(config)
        return
    # Models' hooks force, or insist on, a stock backend that knows their rule. Ours know every rule.
    asked, config.attention_config.backend = config.attention_config.backend, None
    model_hooks(config)
    config.attention_config.backend = asked
    if config.model_config.is_mm_prefix_lm and config.scheduler_config.is_multimodal_model:
        config.scheduler_config.disable_chunked_mm_input = True


def _backend_path(
    stock: Callable[..., str],
    platform: type,
    selected_backend: Any,
    attn_selector_config: Any,
    *args: Any,
    **kwargs: Any,
) -> str:
    from vllm_attn_plugin.engine.backend import backend_class

    is_dense = not (attn_selector_config.use_mla or attn_selector_config.use_sparse)
    kernel = choose(get_current_vllm_config(), selected_backend).kernel if is_dense else None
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
