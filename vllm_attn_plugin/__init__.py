"""The attention that the model asks for, or a clear error before serving."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vllm_attn_plugin.visibility.rule import Visibility

if TYPE_CHECKING:
    from vllm_attn_plugin.kernels.api import Plan, attention

__all__ = ["Plan", "Visibility", "attention"]


def __getattr__(name: str) -> Any:
    # Entry points and `vllm-attn doctor` import this package, and must not need torch.
    if name in __all__:
        return getattr(import_module("vllm_attn_plugin.kernels.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
