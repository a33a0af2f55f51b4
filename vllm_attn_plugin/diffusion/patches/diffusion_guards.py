"""Refuses metadata that vllm-omni's `Attention` layer would drop or misread before any backend saw it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _edit(module: ModuleType) -> None:
    wrap(member(module, "Attention"), "_forward_impl", _guarded, ["query", "key", "value", "attn_metadata"])


def _guarded(
    original: Callable[..., torch.Tensor],
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_metadata: Any = None,
) -> torch.Tensor:
    if attn_metadata is not None:
        strategy = layer._get_active_parallel_strategy()
        if layer.use_ring and strategy is not layer._no_parallel_strategy:
            _check_ring(attn_metadata)
        if hasattr(layer.attention, "kernel"):
            _check_strategy(strategy, attn_metadata)
    return original(layer, query, key, value, attn_metadata)


def _check_ring(metadata: Any) -> None:
    """Ring attention bypasses every backend, so this holds for vllm-omni's own too."""
    joint_mask = metadata.joint_attn_mask
    for name, given in (
        ("full_attn_spans", metadata.full_attn_spans is not None),
        ("attn_mask", metadata.attn_mask is not None),
        ("joint_attn_mask", joint_mask is not None and not _hides_nothing(joint_mask)),
    ):
        if given:
            raise ValueError(
                f"Ring attention bypasses the attention backend, and cannot honour this model's {name}. "
                "Set ring_degree to 1, and use Ulysses sequence parallelism instead."
            )


def _hides_nothing(mask: torch.Tensor) -> bool:
    return not mask.any() if mask.is_floating_point() else bool(mask.all())


def _check_strategy(strategy: Any, metadata: Any) -> None:
    joint = (metadata.joint_query, metadata.joint_key, metadata.joint_value, metadata.joint_attn_mask)
    if not strategy.enabled and any(tensor is not None for tensor in joint):
        raise NotImplementedError(
            "vllm-omni joins joint_query, joint_key, joint_value and joint_attn_mask to the sequence only "
            "under sequence parallelism, which this layer is not under. Concatenate them in the model."
        )
    for mask in (metadata.attn_mask, metadata.joint_attn_mask) if strategy.name == "ulysses" else ():
        if mask is not None and mask.dim() == 2 and mask.is_floating_point():
            raise ValueError(
                "Ulysses casts 2D masks to bool, which would invert this floating, additive one. "
                "Pass a boolean mask to keep keys, or mask[:, None, None] to add it."
            )


PATCH = Patch(
    "diffusion_guards",
    purpose="Masks and joint tensors that the layer would drop or misread are refused",
    reason="Ring attention bypasses every backend, and the layer joins tensors only under sequence "
    "parallelism",
    scope="vllm-omni",
    exit="Once the layer refuses them itself",
    edits={"vllm_omni.diffusion.attention.layer": _edit},
)
