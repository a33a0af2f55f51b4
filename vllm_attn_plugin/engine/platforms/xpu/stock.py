"""Where vLLM's own attention on XPU is wrong, refuses a layer, or leaves the fused kernel."""

import torch

from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.xpu.compiled import MAX_HEAD_SIZE, Mask, has_decode, has_prefill
from vllm_attn_plugin.visibility.features import Feature, Features

# What the flash backend accepts and then computes without.
IGNORED_BY_FLASH = (Feature.SOFTCAP, Feature.ALIBI, Feature.SPANS)

_RULES = {
    Feature.DEVICE_FLAGS: "vLLM's flash backend refuses causal and bidirectional sequences in one batch",
    Feature.SPANS: "vLLM leaves the fused kernel for image spans",
    Feature.PREFIX: "vLLM's flash backend cannot keep a prefix beside the window",
}


def shortcoming(layer: Layer, features: Features) -> str | None:
    """How the stock backend fails such a layer, or None if it serves it well."""
    for feature, reason in _RULES.items():
        if feature in features:
            return reason
    if layer.dtype == torch.float32:  # vLLM's Triton backend is right, and no fused kernel could replace it
        return None
    for feature in IGNORED_BY_FLASH:
        if feature in features:
            return f"vLLM's flash backend ignores {feature.value}"
    if layer.head_size <= MAX_HEAD_SIZE and not _is_compiled(layer, features):
        return f"vLLM's flash backend would run a Python loop at head size {layer.head_size}"
    return None


def _is_compiled(layer: Layer, features: Features) -> bool:
    """vLLM passes each layer's own mask, and lets every paged batch use the decode kernel."""
    windowed = Feature.WINDOW in features
    mask = Mask.WINDOW if windowed else Mask.CAUSAL if Feature.CAUSAL in features else Mask.FULL
    return has_prefill(layer, mask) and (not layer.paged or has_decode(layer, windowed))
