"""Where vLLM and transformers disagree, and we follow vLLM. docs/model-rules.md gives the reasons."""

from dataclasses import replace

from vllm_attn_plugin.models.spec import MaskRule

# By the model type of the text's configuration. No code can say who is right, so this is a list.
_ONE_KEY_WIDER = ("cohere2", "cohere2_moe")
_UNCLAMPED = ("gemma3_text",)

DISPUTES = {
    "cohere_window": "vLLM's window is one key wider than transformers', to match how Cohere trained it",
    "gemma3_long_span": "vLLM keeps an image that is longer than the window whole; transformers clamps it",
    "canvas_window": "In vLLM a canvas token sees the keys within its window; in transformers, all the canvas",
    "unread_window": "The checkpoint states a window, which vLLM applies and transformers never reads",
}


def followed_rule(model_type: str, mask: MaskRule) -> tuple[MaskRule, str | None]:
    """The rule that we follow where transformers has `mask`, and the dispute if that makes a difference."""
    if model_type in _ONE_KEY_WIDER and mask.window:
        return replace(mask, window=mask.window + 1), "cohere_window"
    if model_type in _UNCLAMPED and mask.clamp_spans and mask.window:
        matters = mask.longest_span > mask.window
        return replace(mask, clamp_spans=False), "gemma3_long_span" if matters else None
    return mask, None
