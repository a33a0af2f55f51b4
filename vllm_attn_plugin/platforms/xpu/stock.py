"""Where vLLM's own attention on XPU is wrong, refuses a layer, or leaves the fused kernel."""

import inspect
from collections.abc import Iterable

import torch

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.xpu.inventory import MAX_HEAD_SIZE, Mask, has_decode, has_prefill
from vllm_attn_plugin.visibility.features import Feature, Features

_FLASH_FAULTS = {
    Feature.DEVICE_FLAGS: "refuses causal and bidirectional sequences in one batch",
    Feature.SPANS: "ignores image spans",
    Feature.PREFIX: "ignores a prefix beside the window",
    Feature.SOFTCAP: "ignores soft cap",
    Feature.ALIBI: "ignores ALiBi",
}


def flash_fault(features: Features) -> str | None:
    """How vLLM's flash backend gets such a layer wrong, as a verb phrase, or None."""
    return next((fault for feature, fault in _FLASH_FAULTS.items() if feature in features), None)


def shortcoming(layer: LayerShape, features: Features) -> str | None:
    """How vLLM's own choice of backend fails such a layer, or None if it serves it well."""
    # vLLM's Triton backend is right for float32, and no fused kernel could replace it.
    if layer.dtype == torch.float32:
        return "vLLM drops image spans longer than the window" if Feature.WIDE_SPANS in features else None
    if fault := flash_fault(features):
        return f"vLLM's flash backend {fault}"
    if layer.head_size % 8 or layer.head_size > MAX_HEAD_SIZE:
        return f"vLLM's flash backend cannot run head size {layer.head_size}"
    if not _is_compiled(layer, features):
        return f"vLLM's flash backend would run a Python loop at head size {layer.head_size}"
    return None


def forced_off_flash(layers: Iterable[LayerShape]) -> str | None:
    """Gemma 4's hook forces TRITON_ATTN for mixed head sizes, unless it is recent enough to exempt an XPU."""
    from vllm.model_executor.models.config import Gemma4Config

    exempts_xpu = "is_xpu" in inspect.unwrap(Gemma4Config.verify_and_update_config).__code__.co_names
    if exempts_xpu or len({layer.head_size for layer in layers if layer.dtype != torch.float32}) < 2:
        return None
    return "this vLLM leaves the fused kernel for a model with two head sizes"


def _is_compiled(layer: LayerShape, features: Features) -> bool:
    """vLLM passes each layer's own mask, and lets every paged batch use the decode kernel."""
    windowed = Feature.WINDOW in features
    mask = Mask.WINDOW if windowed else Mask.CAUSAL if Feature.CAUSAL in features else Mask.FULL
    return has_prefill(layer, mask) and (not layer.paged or has_decode(layer, windowed))
