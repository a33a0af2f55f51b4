"""What the engine must do for a model whose image tokens see one another."""

from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin.engine.compat import largest_inputs

# Set on a model or its config, this attribute only stops the runner from discarding spans longer than the
# window. The same attribute on a layer says whether that layer clamps them.
_KEEP_LONG_SPANS = "mm_prefix_clamp_sliding_window"
# The cure for any fault that needs an image.
TEXT_ONLY = "serve text alone with --language-model-only"


def keeps_long_spans(model_or_config: Any) -> bool:
    return getattr(model_or_config, _KEEP_LONG_SPANS, False)


def keep_long_spans(model: ModelConfig) -> None:
    setattr(model.hf_text_config, _KEEP_LONG_SPANS, True)


def has_spans(config: VllmConfig) -> bool:
    return config.model_config.is_mm_prefix_lm and config.model_config.is_multimodal_model


def chunk_problems(config: VllmConfig, modality: str, tokens: int) -> Iterator[str]:
    """A message for each setting that is too small to prefill an item of `tokens` tokens in one chunk."""
    for setting in ("max_num_batched_tokens", "max_num_scheduled_tokens", "long_prefill_token_threshold"):
        if 0 < (limit := getattr(config.scheduler_config, setting) or 0) < tokens:
            yield (
                f"{setting}={limit} is too small for one {modality} of {tokens} tokens, which see one "
                f"another and so must be prefilled together. Raise it to at least {tokens}."
            )


def image_tokens(model: ModelConfig) -> int:
    """How many tokens the largest image takes, or 0 if the model takes no images.

    The engine sizes its encoder's budget by the same calls, so an error here would have stopped it too.
    """
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.utils.torch_utils import set_default_torch_num_threads

    if model.skip_tokenizer_init:  # no processor to ask, but each request is still checked
        return 0
    with set_default_torch_num_threads(1):  # a thread pool would hang the engine's fork
        processor = MULTIMODAL_REGISTRY.create_processor(model)
        if not processor.info.allowed_mm_limits.get("image"):
            return 0
        if known := processor.info.get_mm_max_tokens_per_item(model.max_model_len, {"image": 1}):
            return known.get("image", 0)
        places = largest_inputs(processor, model, {"image": 1})["mm_placeholders"]["image"]
        return max(place.length for place in places)
