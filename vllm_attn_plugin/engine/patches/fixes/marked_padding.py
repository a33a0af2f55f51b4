"""Padding that a tokenizer would mask never reaches the model."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

_MASK = "attention_mask"


def _pad(pad: Callable[..., Any], params: Any, tokenizer: Any, tokens: Any) -> Any:
    padded = pad(params, tokenizer, tokens)  # it rejects what cannot be padded
    return tokens if _MASK in getattr(tokenizer, "model_input_names", [_MASK]) else padded


def _construct(init: Callable[..., None], renderer: Any, *args: Any, **kwargs: Any) -> None:
    init(renderer, *args, **kwargs)
    # SigLIP's embedding is the state of its last pad token. Published checkpoints say that they take no mask,
    # but one that was saved with its tokenizer's defaults does not.
    if renderer.tokenizer is not None and renderer.model_config.hf_config.model_type.startswith("siglip"):
        renderer.tokenizer.model_input_names = ["input_ids"]


def _edit_params(module: ModuleType) -> None:
    wrap(member(module, "TokenizeParams"), "_token_padding", _pad, ["tokenizer", "tokens"])


def _edit_renderer(module: ModuleType) -> None:
    wrap(member(module, "BaseRenderer"), "__init__", _construct)


PATCH = Patch(
    "marked_padding",
    purpose="Padding that the tokenizer marks as padding is left out, so it changes no score or embedding",
    reason="vLLM pads a prompt on request, but has no attention mask, so every token sees the padding",
    scope='Requests with `padding="max_length"`, unless the tokenizer has no mask, as SigLIP\'s has none',
    exit="Once vLLM masks the padding that it adds",
    edits={"vllm.renderers.params": _edit_params, "vllm.renderers.base": _edit_renderer},
)
