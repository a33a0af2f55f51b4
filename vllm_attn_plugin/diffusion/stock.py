"""vllm-omni's backends for NPU and XPU, and the calls that they get wrong, fail on or run unfused.

The verdict comes from shapes and dtypes alone, so it neither waits for the device nor breaks a graph.
"""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from math import isclose
from typing import Any, ClassVar

import torch
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.flash_attn import FlashAttentionImpl
from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
from vllm_omni.diffusion.attention.backends.utils import fa

from vllm_attn_plugin.diffusion.call import Call
from vllm_attn_plugin.diffusion.selection import MINDIE_VARIABLE
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.xpu import inventory

LASER = "ascend_laser_attention"
# With fewer queries or keys than this, MindIE-SD runs its default operator instead of the laser operator.
LASER_MIN_LENGTH = 2048


class Stock(ABC):
    """One layer's stock implementation. `fault` says why a call needs our kernel, to follow "because"."""

    name: ClassVar[str]

    def __init__(self, impl: Any) -> None:
        self.impl = impl
        self.mends: tuple[str, ...] = ()

    def fault(self, call: Call) -> str | None:
        if call.spans is not None:
            return "the stock backend ignores spans"
        if call.cu_seqlens is not None:
            return "the stock backend lets packed documents see each other"
        if call.valid_keys is not None and not self._skips_padding(call):
            return "the stock backend attends to padding that has no mask"
        if call.query_ranges is not None and call.causal:
            return "the stock backend ignores where causal rows lie"
        return self._own_fault(call)

    def always_fails(self, dtype: torch.dtype) -> bool:
        return False

    def drops_mask(self, call: Call) -> bool:
        """Whether the call must go to vllm-omni's SDPA instead."""
        return False

    def attend(self, call: Call, metadata: AttentionMetadata | None) -> torch.Tensor:
        if metadata is not None and (mask := call.mask) is not None:
            metadata = replace(metadata, attn_mask=mask.bool() if mask.dim() == 4 else mask)
        return self.impl.forward(call.query, call.key, call.value, metadata)

    def _skips_padding(self, call: Call) -> bool:
        return False

    @abstractmethod
    def _own_fault(self, call: Call) -> str | None: ...


class XpuFlash(Stock):
    name = "FLASH_ATTN"

    def __init__(self, impl: FlashAttentionImpl, layer: LayerShape) -> None:
        super().__init__(impl)
        self._is_cross = impl.is_cross_attn
        # Unless a layer is marked as cross attention, a key mask also drops queries whenever there are as
        # many queries as keys. That is wrong in a cross layer that the model left unmarked.
        impl.is_cross_attn = not impl.causal
        self.mends = () if impl.causal or self._is_cross else ("key masks keep every query",)
        mask = inventory.Mask.CAUSAL if impl.causal else inventory.Mask.FULL
        fits = layer.head_size % 8 == 0 and layer.head_size <= inventory.MAX_HEAD_SIZE
        self._is_compiled = fa.HAS_FLASH_ATTN and fits and inventory.has_prefill(layer, mask)
        self._dtypes = get_kernel("xpu").dtypes

    def always_fails(self, dtype: torch.dtype) -> bool:
        return dtype not in self._dtypes or not self._is_compiled

    def _own_fault(self, call: Call) -> str | None:
        if self.always_fails(call.query.dtype) or _mixes_dtypes(call):
            return "the stock backend has no fused kernel for this dtype and head size"
        if call.mask is None:
            return None
        if not call.has_key_mask or call.mask.is_floating_point():
            return "the stock backend fails on floating, 3D and 4D masks"
        if call.causal and (self._is_cross or call.query.shape[1] != call.key.shape[1]):
            return "the stock backend misplaces causal rows among masked keys"
        return None


class MindIE(Stock):
    name = "MindIE-SD"

    def __init__(self, impl: FlashAttentionImpl, layer: LayerShape) -> None:
        super().__init__(impl)
        self._is_laser = os.environ.get(MINDIE_VARIABLE) == LASER
        # vllm-omni gives MindIE-SD no scale, so the query has to carry any but the default.
        default, self._query_scale = layer.head_size**-0.5, 1.0
        if not impl.causal and not isclose(impl.softmax_scale, default, rel_tol=1e-6):
            impl.softmax_scale, self._query_scale = default, impl.softmax_scale / default
            self.mends = ("scale",)

    def drops_mask(self, call: Call) -> bool:
        """Whether the call would reach the laser operator, which accepts a mask and never applies it."""
        if not self._is_laser or call.mask is None or call.causal or call.is_one_document:
            return False
        return min(call.query.shape[1], call.key.shape[1]) >= LASER_MIN_LENGTH

    def attend(self, call: Call, metadata: AttentionMetadata | None) -> torch.Tensor:
        if self._query_scale != 1:
            call = call._replace(query=call.query * self._query_scale)
        return super().attend(call, metadata)

    def _skips_padding(self, call: Call) -> bool:
        return call.is_one_document

    def _own_fault(self, call: Call) -> str | None:
        if _mixes_dtypes(call):
            return "the stock backend fails on mixed dtypes"
        if self.impl.causal and not call.causal:
            return "the stock backend hides a span's later keys in a causal layer"
        return _npu_mask_fault(call, "the stock backend inverts additive masks")


class NpuSdpa(Stock):
    """vllm-omni's SDPA backend on an NPU. torch-npu runs it fused, unless the mask is floating."""

    name = "TORCH_SDPA"
    impl: SDPAImpl

    def _own_fault(self, call: Call) -> str | None:
        if self.impl.causal and call.mask is not None:
            return "the stock backend fails on a mask in a causal layer"
        if call.causal and call.query.shape[1] != call.key.shape[1]:
            return "the stock backend aligns causal rows to the first key"
        return _npu_mask_fault(call, "the stock backend leaves its fused kernel for an additive mask")


def _mixes_dtypes(call: Call) -> bool:
    return not call.query.dtype == call.key.dtype == call.value.dtype


def _npu_mask_fault(call: Call, if_additive: str) -> str | None:
    if call.mask is None or call.has_key_mask:
        return None
    if call.mask.is_floating_point():
        return if_additive
    samples, rows, heads, _ = call.query.shape
    layouts = [(), (1, 1), (samples, 1), (samples, heads)]
    if tuple(call.mask.shape[:-2]) not in layouts or call.mask.shape[-2:] != (rows, call.key.shape[1]):
        return "the stock backend's operator takes no mask of this layout"
    return None
