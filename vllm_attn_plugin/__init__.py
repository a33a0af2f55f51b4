"""The attention that the model asks for, or a clear error before serving."""

from typing import TYPE_CHECKING, Any

from vllm_attn_plugin.visibility.rule import Visibility

if TYPE_CHECKING:
    from vllm_attn_plugin.kernels.attention import attention

__all__ = ["Visibility", "attention"]


def __getattr__(name: str) -> Any:
    # Entry points and `vllm-attn doctor` import this package, and must not need torch.
    if name == "attention":
        from vllm_attn_plugin.kernels.attention import attention

        return attention
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
