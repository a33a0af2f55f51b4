"""The kernels that Intel compiled into vllm-xpu-kernels 0.1.16.2, for both Xe2 and Xe3.

For any other, its wrapper runs a Python loop, which is slow and gets some windows wrong.
"""

from bisect import bisect_left
from enum import Enum

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.features import Feature

MAX_HEAD_SIZE = 512


class Mask(Enum):
    FULL = "bidirectional"
    CAUSAL = "causal"
    WINDOW = "windowed"


_FULL, _CAUSAL, _WINDOW = Mask

# A head size rounds up to a bucket. Prefill on Xe2 has one more than decode.
_PREFILL_BUCKETS = (64, 80, 96, 128, 192, 256, 512)
_DECODE_BUCKETS = (64, 96, 128, 192, 256, 512)

# The buckets of each prefill kernel, by (paged, mask, sinks).
_PREFILL = {
    (False, _FULL, False): (64, 80, 96, 128, 256),
    (False, _CAUSAL, False): (64, 128, 192, 256),
    (True, _FULL, False): (64, 128),
    (True, _CAUSAL, False): (64, 96, 128, 192, 256, 512),
    (True, _WINDOW, False): (64, 96, 128, 256),
    (True, _FULL, True): (64, 128),
    (True, _CAUSAL, True): (64, 128),
    (True, _WINDOW, True): (64, 128),
}

# The buckets of each decode kernel, by (key tile, over 8 query heads per KV head, window, sinks).
_DECODE = {
    (64, False, False, False): _DECODE_BUCKETS,
    (64, False, True, False): (64, 96, 128, 256),
    (64, False, False, True): (64, 128),
    (64, False, True, True): (64,),
    (64, True, False, False): (64, 128, 256),
    (64, True, True, False): (128,),
    (32, False, False, False): (128, 512),
    (32, False, True, False): (256,),
    (32, True, False, False): (64,),
    (16, False, False, False): (64, 128),
    (16, False, True, False): (96, 128),
    (16, True, False, False): (64, 128),
    (16, True, True, False): (128,),
}


def has_prefill(layer: LayerShape, mask: Mask) -> bool:
    kind = (layer.paged, mask, Feature.SINKS in layer.features)
    return _bucket(layer, _PREFILL_BUCKETS) in _PREFILL.get(kind, ())


def has_decode(layer: LayerShape, windowed: bool) -> bool:
    """Decode kernels take paged sequences of one row."""
    if layer.block_size is None:
        return False
    tile = 64 if layer.block_size % 64 == 0 else 32 if layer.block_size == 32 else 16
    kind = (tile, layer.group > 8, windowed, Feature.SINKS in layer.features)
    return _bucket(layer, _DECODE_BUCKETS) in _DECODE.get(kind, ())


def prefill_for(layer: LayerShape, mask: Mask) -> Mask | None:
    """The prefill kernel that can apply `mask`: its own, or the windowed one with its edges far away."""
    return next((kernel for kernel in (mask, _WINDOW) if has_prefill(layer, kernel)), None)


def _bucket(layer: LayerShape, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, layer.head_size)]
