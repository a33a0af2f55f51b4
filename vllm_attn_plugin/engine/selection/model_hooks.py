"""Runs the hooks in which vLLM lets a model edit the configuration. Some of them force a stock backend."""

from collections.abc import Callable
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_attn_plugin.engine.layers import Selection
from vllm_attn_plugin.engine.state import forecast_of, state_of


def run(config: VllmConfig, hooks: Callable[[VllmConfig], None]) -> None:
    """Run the model's hooks. They may force a backend only if the plugin replaces and mends no layer."""
    forecast, named = forecast_of(config), config.attention_config.backend
    if any(selection.is_ours for selection in forecast.selections.values()):
        return _run_shielded(config, hooks)
    hooks(config)
    if (forced := config.attention_config.backend) not in (named, None):
        reason = f"vLLM forces {forced.name} for this model"
        state_of(config).requests[forced.name] = Selection(None, reason)
        forecast.selections = {
            spec: replace(each, reason=reason) for spec, each in forecast.selections.items()
        }
    return None


def _run_shielded(config: VllmConfig, hooks: Callable[[VllmConfig], None]) -> None:
    """Run the hooks with no backend named, since some reject any but a stock one. Undo what they force."""
    media = config.model_config.multimodal_config
    for_vision = media and media.mm_encoder_attn_backend
    named, config.attention_config.backend = config.attention_config.backend, None
    hooks(config)
    config.attention_config.backend = named
    if media and media.mm_encoder_attn_backend not in current_platform.get_supported_vit_attn_backends():
        media.mm_encoder_attn_backend = for_vision
