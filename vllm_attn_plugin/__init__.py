"""A vLLM plugin that gives a model the attention that it asks for, or a clear error before serving."""

from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from vllm_attn_plugin.visibility.rule import Visibility

if TYPE_CHECKING:
    from vllm_attn_plugin.kernels.api import Plan, attention

    __version__: str

__all__ = ["Plan", "Visibility", "__version__", "attention"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        try:
            return metadata.version("vllm-attn-plugin")
        except metadata.PackageNotFoundError:  # a checkout on the import path
            return "0+unknown"
    # Entry points and `vllm-attn doctor` import this package, and must not need torch.
    if name in __all__:
        return getattr(import_module("vllm_attn_plugin.kernels.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
