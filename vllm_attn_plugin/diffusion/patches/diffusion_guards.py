"""Refuses metadata that vllm-omni's `Attention` layer would drop or misread before any backend saw it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from vllm_attn_plugin.engine.refusals import refusal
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
        elif attn_metadata.full_attn_spans is not None:
            _check_stock_spans(layer, attn_metadata.attn_mask)
    return original(layer, query, key, value, attn_metadata)


def _refusal(kind: type[Exception], text: str) -> Exception:
    return refusal(PATCH.name, kind(text))


def _check_ring(metadata: Any) -> None:
    """Refuse spans and masks under ring attention, which bypasses every backend, vllm-omni's own too."""
    joint_mask = metadata.joint_attn_mask
    for name, given in (
        ("full_attn_spans", metadata.full_attn_spans is not None),
        ("attn_mask", metadata.attn_mask is not None),
        ("joint_attn_mask", joint_mask is not None and not joint_mask.all()),
    ):
        if given:
            raise _refusal(
                ValueError,
                f"Ring attention bypasses the attention backend, and cannot honour this model's {name}. "
                "Set ring_degree to 1, and use Ulysses sequence parallelism instead.",
            )


def _check_stock_spans(layer: Any, mask: torch.Tensor | None) -> None:
    """Refuse spans that the stock flash backend would ignore.

    This arises where `auto` has no kernel to mend that backend with, as on the Ascend 310P.
    """
    from vllm_omni.diffusion.attention.backends.flash_attn import FlashAttentionImpl

    from vllm_attn_plugin.diffusion.selection import VENDOR_PLATFORMS, platform_name

    is_flash = type(layer.attention) is FlashAttentionImpl and platform_name() in VENDOR_PLATFORMS
    is_paged = layer._scheduler_paged_kv and layer.paged_kv_cache_role is not None
    if is_flash and not is_paged and (mask is None or mask.dim() != 4):
        raise _refusal(
            NotImplementedError,
            "vllm-omni's flash backend ignores this model's full_attn_spans, and vllm-attn-plugin has no "
            "fused kernel for this device. Set DIFFUSION_ATTENTION_BACKEND=TORCH_SDPA.",
        )


def _check_strategy(strategy: Any, metadata: Any) -> None:
    from vllm_attn_plugin.diffusion.call import is_keep_mask
    from vllm_attn_plugin.diffusion.selection import platform_name

    joint = (metadata.joint_query, metadata.joint_key, metadata.joint_value, metadata.joint_attn_mask)
    if not strategy.enabled and any(tensor is not None for tensor in joint):
        raise _refusal(
            NotImplementedError,
            "vllm-omni joins joint_query, joint_key, joint_value and joint_attn_mask to the sequence only "
            "under sequence parallelism, which this layer is not under. Concatenate them in the model.",
        )
    # On an NPU the stock backends cast every 2D mask anyway, and checking would add a wait for the device.
    if platform_name() == "npu" or (strategy.name != "ulysses" and metadata.joint_attn_mask is None):
        return
    for mask in (metadata.attn_mask, metadata.joint_attn_mask):
        if mask is not None and mask.dim() == 2 and mask.is_floating_point() and not is_keep_mask(mask):
            raise _refusal(
                ValueError,
                "Sequence parallelism casts 2D masks to bool, which would invert this additive one. "
                "Pass a mask of 0 and 1 to keep keys, or mask[:, None, None] to add it.",
            )


PATCH = Patch(
    "diffusion_guards",
    purpose="Spans, masks and joint tensors that the layer would drop or misread are refused",
    reason="Ring attention bypasses every backend, and the layer joins tensors only under sequence "
    "parallelism",
    scope="vllm-omni",
    exit="Once the layer refuses them itself",
    edits={"vllm_omni.diffusion.attention.layer": _edit},
)
