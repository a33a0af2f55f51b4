"""A cache that the xpu kernel cannot address is refused as vLLM binds it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from vllm_attn_plugin.kernels.xpu.operators import check_addressable
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _bind_checked(bind: Callable[..., None], layer: Any, kv_cache: torch.Tensor) -> None:
    route = getattr(getattr(layer, "impl", None), "route", None)
    if route is not None and route.kernel.name == "xpu":
        check_addressable(*layer.impl.split_cache(kv_cache))
    bind(layer, kv_cache)


def _edit(module: ModuleType) -> None:
    wrap(member(module, "AttentionLayerBase"), "bind_kv_cache", _bind_checked, ["kv_cache"])


PATCH = Patch(
    "xpu_cache_check",
    purpose="A cache that the `xpu` kernel cannot address is found before serving",
    reason="An eager engine has no warm-up, and would learn of it from its first request",
    scope="Layers on the `xpu` kernel",
    exit="Once vLLM shows a backend its cache before serving",
    edits={"vllm.model_executor.layers.attention_layer_base": _edit},
)
