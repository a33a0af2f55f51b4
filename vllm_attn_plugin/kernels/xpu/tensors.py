"""What Intel's kernels assume of their tensors, mostly unchecked. Each check says why one does not fit."""

import math
import re
from functools import cache, lru_cache

import torch

from vllm_attn_plugin.kernels.shape import dtype_name
from vllm_attn_plugin.kernels.transfer import is_capturing
from vllm_attn_plugin.kernels.xpu import wheel
from vllm_attn_plugin.kernels.xpu.inventory import key_tile

# Xe's 2D block loads keep the height of a surface in 24 bits. From this release, Xe2's kernels split
# taller ones. We could not confirm that for Xe3, and no self-check would see a wrapped address.
SURFACE_ROWS = 2**24
_SPLITS_SURFACES = (0, 1, 12)
# The largest cache of values that `widened` may copy for each call.
MAX_COPIED_BYTES = 2**26


def is_loadable(tensor: torch.Tensor) -> bool:
    """Whether 2D block loads can read `tensor`."""
    *steps, last = tensor.stride()
    aligned = math.gcd(*steps) * tensor.element_size() % 16 == 0 and tensor.data_ptr() % 16 == 0
    return aligned and last == 1 and min(steps) >= tensor.shape[-1]


def loadable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_loadable(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def unsupported_cache(key: torch.Tensor, value: torch.Tensor) -> str | None:
    """Why Intel's kernels cannot read these paged caches, or None.

    The kernels address both caches as rows one token apart, gaps between their blocks included.
    """
    if not (is_loadable(key) and is_loadable(value)):
        return (
            "it needs each key and value contiguous, and at a multiple of 16 bytes, "
            f"but the caches' strides are {key.stride()} and {value.stride()}"
        )
    rows_per_block = key.stride(0) // key.stride(1)
    if not all(cache.stride(0) == rows_per_block * cache.stride(1) for cache in (key, value)):
        return (
            "it needs the blocks of keys and of values the same whole number of rows apart, "
            f"but their strides are {key.stride()} and {value.stride()}"
        )
    if reason := unsupported_padding(key):
        return reason
    if (rows := len(key) * rows_per_block) > SURFACE_ROWS and rows > (most := _most_rows(key.device)):
        return f"the cache has {len(key)} blocks, and on this card it can address {most // rows_per_block}"
    too_large = len(key) * key.stride(0) * key.element_size() > MAX_COPIED_BYTES
    if too_large and not _has_room(value, key.shape[-1]):
        return "in a cache of this size, it needs each narrower value stored beside its key"
    return None


def unsupported_padding(cache: torch.Tensor) -> str | None:
    """Why the distance between the cache's blocks does not suit Intel's kernels, or None.

    The kernels count that distance in tiles of keys, and silently drop the remainder.
    """
    rows, tile = cache.stride(0) // cache.stride(1), key_tile(cache.shape[1])
    if rows % tile:
        return f"the cache's blocks are {rows} rows apart, and Intel's kernels need a multiple of {tile}"
    return None


def _most_rows(device: torch.device) -> int:
    is_xe2 = getattr(torch.ops._xpu_C, "is_xe2_arch", None)
    fixed = _release(wheel.installed().version) >= _SPLITS_SURFACES
    card = -1 if device.index is None else device.index
    return 2**31 - 1 if fixed and is_xe2 is not None and is_xe2(card) else SURFACE_ROWS


@cache
def _release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))


def widened(value: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """`value` as the last columns of rows as wide as the keys.

    The other columns may hold anything: they affect only output columns that the caller drops.
    """
    extra = key.shape[-1] - value.shape[-1]
    if _has_room(value, key.shape[-1]):
        return value.as_strided(key.shape, value.stride(), value.storage_offset() - extra)
    wide = key.new_empty_strided(key.shape, key.stride())
    wide[..., extra:] = value
    return wide


def _has_room(value: torch.Tensor, size: int) -> bool:
    """Whether `value` can be viewed `size` wide with no copy, as when vLLM stores it after its key."""
    return int(value.storage_offset()) >= size - value.shape[-1] and min(value.stride()[:-1]) >= size


def unsupported_sinks(sinks: torch.Tensor, dtype: torch.dtype) -> str | None:
    """Why `sinks` would not survive rounding to the query's `dtype`, or None.

    The kernels take sinks in that dtype, and a sink's weight is exponential in its value.
    """
    if sinks.dtype == dtype:
        return None
    if sinks.is_cpu:
        return _spoilt_sink(sinks, dtype)
    try:
        return _spoilt_sink_on_device(sinks, dtype, None if sinks.is_inference() else sinks._version)
    except _CannotRead:
        return f"it takes sinks in {dtype_name(dtype)}, and these were not seen before the graph's capture"


class _CannotRead(Exception):
    """Raised during a capture, since `lru_cache` would remember a returned value but not an exception."""


@lru_cache(maxsize=512)
def _spoilt_sink_on_device(sinks: torch.Tensor, dtype: torch.dtype, version: int | None) -> str | None:
    """`_spoilt_sink`, cached by tensor and `version`, since reading a tensor waits for the device."""
    if is_capturing(sinks.device):
        raise _CannotRead
    return _spoilt_sink(sinks.cpu(), dtype)


def _spoilt_sink(sinks: torch.Tensor, dtype: torch.dtype) -> str | None:
    # An error of this size moves an output by about its own rounding. Every sink under 8 in size passes.
    allowed = 2 * torch.finfo(dtype).eps
    for sink, rounded in zip(sinks.tolist(), sinks.to(dtype).tolist(), strict=True):
        if abs(sink - rounded) > allowed:
            return f"it takes sinks in {dtype_name(dtype)}, which would turn {sink:g} into {rounded:g}"
    return None
