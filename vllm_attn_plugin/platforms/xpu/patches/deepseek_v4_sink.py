"""DeepSeek V4 on XPU: the attention sink joins the softmax."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

_KERNEL = "triton_bf16_mla_sparse_interface"
# The running layer's sinks. vLLM has no argument that would carry them to the kernel's call.
_sinks: ContextVar[torch.Tensor] = ContextVar("deepseek_v4_sinks")


def _needed(kernel: ModuleType) -> bool:
    return "attn_sink" not in inspect.signature(member(kernel, _KERNEL)).parameters


def _as_running_layer(forward: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    token = _sinks.set(layer.attn_sink)
    try:
        forward(layer, *args, **kwargs)
    finally:
        _sinks.reset(token)


def _with_sinks(attend: Callable[..., tuple], *args: Any, **kwargs: Any) -> tuple:
    out, max_logits, lse = attend(*args, **kwargs)
    # The keys keep exp(lse) / (exp(lse) + exp(sink)) of the weight.
    out *= torch.sigmoid(lse - _sinks.get()[: lse.shape[1]])[..., None]
    return out, max_logits, lse


def _edit_caller(module: ModuleType) -> None:
    wrap(module, _KERNEL, _with_sinks)


def _edit_layer(module: ModuleType) -> None:
    _edit_caller(module)
    for method in ("_forward_decode", "_forward_prefill"):
        wrap(member(module, "DeepseekV4XPUAttention"), method, _as_running_layer)


PATCH = Patch(
    "deepseek_v4_sink",
    purpose="DeepSeek V4 keeps its attention sink on XPU",
    reason="vLLM loads the sink, but its XPU kernel has no argument for it, so every layer's output is too "
    "large",
    scope="XPU, where vLLM's sparse MLA kernel takes no sink (0.30)",
    exit="Once every supported vLLM's kernel takes a sink",
    edits={
        "vllm.v1.attention.ops.xpu_mla_sparse": lambda kernel: None,  # not edited, as V3.2 shares it
        "vllm.models.deepseek_v4.xpu.xpu_sparse_decode_fp8": _edit_caller,
        "vllm.models.deepseek_v4.xpu.xpu_sparse": _edit_layer,
    },
    needed=_needed,
    model_types=("deepseek_v4",),
)
