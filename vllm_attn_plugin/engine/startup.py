"""Start-up: the choice of backend, validation, and the settings that a model's rule depends on."""

from collections.abc import Callable

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention import selector

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.engine import compat, spans
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.model_audit import audit_model, fit_whole_prompts
from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.policy import current_policy
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.engine.selection import choose, is_configured, runs_our_spans, treat
from vllm_attn_plugin.engine.validation import validate


def configure(model_hooks: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    """Runs before the engine's own checks, and before a model's hook can replace the user's choice."""
    if config.model_config is None or is_configured(config):
        model_hooks(config)
        return
    if notice := releases.notice(*current_policy().packages):
        logger.warning_once("vllm-attn-plugin: %s", notice)
    audit_model(config)
    choice = choose(config)
    validate(config, choice)
    # The selector remembers its answers by layer shape, but ours depend on the whole model.
    selector._cached_get_attn_backend.cache_clear()
    if spans.has_spans(config) and not settings.skips("whole_images"):
        config.scheduler_config.disable_chunked_mm_input = True  # vLLM sets it on CUDA and ROCm alone
    specs = [kind.spec for kind in layer_kinds(config)]
    if any(each.kernel or each.corrections for each in (treat(config, spec) for spec in specs)):
        _run_shielded(model_hooks, config)
    else:
        asked = config.attention_config.backend
        model_hooks(config)
        record_of(config).backend_is_forced = config.attention_config.backend is not asked
    fit_whole_prompts(config)  # a hook may have turned chunked prefill off
    if any(runs_our_spans(config, spec) for spec in specs):
        compat.share_spans_with_text_model(config.model_config)
    outgrowing = (
        spec for spec in specs if spec.mask.spans and spec.mask.window and not spec.mask.clamp_spans
    )
    if any(runs_our_spans(config, spec) for spec in outgrowing):
        spans.keep_long_spans(config.model_config)


def _run_shielded(model_hooks: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    """Models' hooks force, or insist on, a stock backend that knows their rule. Ours know every rule."""
    media = config.model_config.multimodal_config
    for_vision = media and media.mm_encoder_attn_backend
    asked, config.attention_config.backend = config.attention_config.backend, None
    model_hooks(config)
    config.attention_config.backend = asked
    if media and media.mm_encoder_attn_backend not in current_platform.get_supported_vit_attn_backends():
        media.mm_encoder_attn_backend = for_vision
