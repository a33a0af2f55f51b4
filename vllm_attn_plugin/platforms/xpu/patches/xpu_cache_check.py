"""Checks each cache as vLLM binds it to a layer, and finds one that Intel's kernels would misread."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.kernels.guarded import around
from vllm_attn_plugin.kernels.xpu.tensors import unsupported_padding
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _bind_checked(bind: Callable[..., None], layer: Any, kv_cache: torch.Tensor) -> None:
    impl: Any = getattr(layer, "impl", None)
    route = getattr(impl, "route", None)
    # Check the kernel that was asked for: even after a fallback, simple steps may still run on it.
    if route is not None and route.asked.checks_tensors:
        key, value = impl.split_cache(kv_cache)
        if cause := route.asked.unsupported_tensors(key, value, impl.sinks, impl.spec.dtype):
            impl.route = around(route, cause)
    elif (
        _is_stock_flash(layer)
        and kv_cache.dim() == 4
        and (cause := unsupported_padding(kv_cache.transpose(1, 2)))
    ):
        problem = (
            f"vLLM's flash backend would read the wrong keys: {cause}. vLLM pads pages so beside layers, or "
            f"a drafter, of another width. Set {settings.BACKEND_VARIABLE}=triton."
        )
        refuse([refusal("xpu_padded_pages", ValueError(problem))])
    bind(layer, kv_cache)


def _is_stock_flash(layer: Any) -> bool:
    """Whether a stock backend runs Intel's kernel for this layer. An unknown backend is assumed to."""
    from vllm.model_executor.layers.attention import Attention

    from vllm_attn_plugin.platforms.xpu.stock import KNOWN

    is_stock = isinstance(layer, Attention) and not hasattr(layer.impl, "route")
    return is_stock and getattr(KNOWN.get(layer.attn_backend.get_name()), "uses_flash", True)


def _edit(module: ModuleType) -> None:
    wrap(member(module, "AttentionLayerBase"), "bind_kv_cache", _bind_checked, ["kv_cache"])


PATCH = Patch(
    "xpu_cache_check",
    purpose="A cache or sinks that Intel's kernels would misread are found before serving. A layer on `xpu` "
    "moves to `triton`, and one on vLLM's flash backend is refused",
    reason="vLLM pads some pages to a stride that Intel's kernels round down. `xpu` would fail on the first "
    "request, and flash would read other keys",
    scope="XPU",
    exit="Once vLLM shows a backend its cache before serving",
    edits={"vllm.model_executor.layers.attention_layer_base": _edit},
)
