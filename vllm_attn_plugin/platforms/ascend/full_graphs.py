"""Which of the plugin's layers can decode inside vllm-ascend's full graphs. Asking needs no device."""

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.kernels.ascend.contract import takes_strides
from vllm_attn_plugin.kernels.ascend.graphs import why_not_captured
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.models.spec import Direction, LayerSpec
from vllm_attn_plugin.platforms.ascend import release
from vllm_attn_plugin.visibility.features import Feature

# The runner replays a decode graph for at most one new token of a prompt, which a span cannot change.
_NOT_IN_DECODING = frozenset({Feature.SPANS, Feature.WIDE_SPANS})


def why_not(config: VllmConfig, kernel: str, spec: LayerSpec) -> str | None:
    """Why this layer keeps the model out of full graphs when it runs on `kernel`, or None."""
    if kernel != KERNEL.name:
        return f"the {kernel} kernel cannot be captured on Ascend"
    if not release.updates_any_backend():
        return "this release of vllm-ascend gives new lengths only to its own backend's captured calls"
    if not spec.cached or spec.mask.direction is not Direction.CAUSAL or spec.mask.chunk:
        return "only causal decoding is captured"
    layer = spec.shape(KERNEL, torch.device("cpu"))
    if limit := KERNEL.unsupported(layer, spec.features - _NOT_IN_DECODING):
        return f"the {KERNEL.name} kernel cannot run this attention: {limit}"
    if config.model_config.is_hybrid and not takes_strides(layer):
        return "a hybrid model's pages are padded, and this layer's operator takes no strides"
    return why_not_captured(layer, spec.mask.window, rows=1 + config.num_speculative_tokens)
