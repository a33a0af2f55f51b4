"""Asks vLLM's loader whether it reorders a layer's query channels, to suit another layout of rotation."""

from contextlib import suppress
from typing import Any

import torch

from vllm_attn_plugin.models.weightless import CPU

_FUSED_NAMES = ("qkv_proj", "q_proj", "q_b_proj")


class _LoadedError(BaseException):
    """Carries what the loader would have stored. Loaders' own handlers must not catch it."""


def channel_order(model: Any, block: torch.nn.Module, head_size: int, heads: int) -> torch.Tensor | None:
    """For each of a head's channels in the checkpoint, the engine's channel. None if that is unknown.

    `heads` is their number over all ranks. No weight is changed.
    """
    name = next((name for name in _FUSED_NAMES if getattr(block, name, None) is not None), None)
    if name is None or not hasattr(model, "load_weights"):
        return None
    path = next(path for path, module in model.named_modules() if module is getattr(block, name))
    leaf, parameter = next(getattr(block, name).named_parameters(), ("", None))
    if parameter is None or leaf not in ("weight", "weight_packed"):  # other formats transpose it
        return None
    with CPU:
        numbered = torch.arange(heads * head_size, dtype=torch.float32)[:, None].expand(
            -1, parameter.shape[1]
        )
        stated = f"{path.replace('qkv_proj', 'q_proj')}.{leaf}"
        loaded = _as_loaded(model, parameter, stated, numbered)
        if loaded is None or loaded.shape != numbered.shape:
            return None
        channels, order = loaded[:head_size, 0].sort()
        return order if channels.tolist() == list(range(head_size)) else None


def _as_loaded(model: Any, parameter: Any, name: str, weight: torch.Tensor) -> torch.Tensor | None:
    def intercept(_: Any, loaded: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        raise _LoadedError(loaded)

    loader = getattr(parameter, "weight_loader", None)
    parameter.weight_loader = intercept
    try:
        with suppress(Exception):  # it expects other names than these
            model.load_weights(iter([(name, weight)]))
    except _LoadedError as stored:
        return stored.args[0]
    finally:
        parameter.weight_loader = loader
    return None
