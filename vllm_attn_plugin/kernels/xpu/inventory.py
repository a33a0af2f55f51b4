"""Whether Intel compiled the kernel that a layer needs, for every generation of card in the wheel.

For a missing kernel, Intel's wrapper runs a Python loop, which is slow and gets some windows wrong.
"""

from bisect import bisect_left
from enum import Enum

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.xpu import wheel
from vllm_attn_plugin.kernels.xpu.wheel import DecodeKernel, Prefill

MAX_HEAD_SIZE = 512


class Mask(Enum):
    FULL = "bidirectional"
    CAUSAL = "causal"
    WINDOW = "windowed"


def has_prefill(layer: LayerShape, mask: Mask) -> bool:
    kind = (layer.block_size == 16, layer.paged, mask is Mask.CAUSAL, mask is Mask.WINDOW, layer.sinks)
    return all(
        Prefill(_bucket(layer, library.prefill_buckets), *kind) in library.prefill
        for library in wheel.installed().libraries
    )


def has_decode(layer: LayerShape, windowed: bool) -> bool:
    """Whether Intel compiled a decode kernel for `layer`. Decode kernels take paged sequences of one row."""
    if layer.block_size is None:
        return False
    group, tile = 8 if layer.group <= 8 else 16, key_tile(layer.block_size)
    return all(
        DecodeKernel(group, _bucket(layer, library.decode_buckets), tile, windowed, layer.sinks)
        in library.decode
        for library in wheel.installed().libraries
    )


def prefill_for(layer: LayerShape, mask: Mask) -> Mask | None:
    """The prefill kernel that can apply `mask`: its own, or the windowed one with its edges far away."""
    return next((kernel for kernel in (mask, Mask.WINDOW) if has_prefill(layer, kernel)), None)


def key_tile(block_size: int) -> int:
    """The keys that the decode kernel loads at once. Prefill's tile divides it."""
    return 64 if block_size % 64 == 0 else 32 if block_size == 32 else 16


def _bucket(layer: LayerShape, buckets: list[int]) -> int:
    return buckets[bisect_left(buckets, layer.head_size)]
