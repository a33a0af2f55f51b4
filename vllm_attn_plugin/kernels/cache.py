"""Reading and writing paged caches in plain torch, on any device and with any strides."""

from math import gcd
from typing import NamedTuple

import torch

from vllm_attn_plugin.kernels.shape import FP8_DTYPES, Scoring

_NARROWEST_PART = 8


class CacheWrite(NamedTuple):
    """Row `i` of `key` and `value` goes to slot `slots[i]`, unless that is negative."""

    key: torch.Tensor
    value: torch.Tensor
    key_cache: torch.Tensor  # [blocks, block_size, kv_heads, head_size]. It may be strided or fp8
    value_cache: torch.Tensor
    slots: torch.Tensor
    scoring: Scoring


def quantise(rows: torch.Tensor, dtype: torch.dtype, scale: float) -> torch.Tensor:
    """`rows` as a cache of `dtype` stores them. fp8 saturates, where a plain cast would give NaN."""
    if dtype not in FP8_DTYPES:
        return rows.to(dtype)
    limit = torch.finfo(dtype).max
    return (rows.float() / scale).clamp(-limit, limit).to(dtype)


def store_rows(slots: torch.Tensor, *writes: tuple[torch.Tensor, torch.Tensor, float]) -> None:
    """For each `(rows, cache, scale)`, store `rows[i]` in slot `slots[i]`, unless that is negative."""
    if len(slots) == 0:
        return
    source: slice | torch.Tensor = slice(None)
    real = None
    if not slots.is_cpu or slots.min() < 0:
        # Filtering out the padding would wait for the device, so padding repeats a real row's write.
        source = torch.where(slots >= 0, torch.arange(len(slots), device=slots.device), slots.argmax())
        real, slots = (slots[source] >= 0)[:, None], slots[source].clamp(min=0)
    block_size = writes[0][1].shape[1]
    places = CacheReader(slots.long() // block_size, slots % block_size)
    for rows, cache, scale in writes:
        flat, index = places.locate(cache)  # [kv_heads, rows, parts]
        rows = _indexable(quantise(rows[source], cache.dtype, scale)).transpose(0, 1)
        if real is not None:
            rows = torch.where(real, rows, flat.index_select(0, index.flatten()).view(rows.shape))
        flat.index_copy_(0, index.flatten(), rows.reshape(-1, flat.shape[1]))


class CacheReader:
    """`cache[blocks, offsets]` for int64 indices `[..., keys]`, as `[..., kv_heads, keys, head_size]`.

    It selects whole rows from a flat view of the cache. That is several times faster than general
    indexing, for which torch-npu would first copy all of a strided cache.
    """

    def __init__(self, blocks: torch.Tensor, offsets: torch.Tensor | int) -> None:
        self._blocks, self._offsets = blocks, offsets
        self._known: dict[tuple, tuple[torch.Tensor, tuple, tuple]] = {}  # most caches are laid out alike

    def __call__(self, cache: torch.Tensor) -> torch.Tensor:
        flat, index = self.locate(cache)
        return flat.index_select(0, index.flatten()).view(*index.shape[:-1], cache.shape[3]).view(cache.dtype)

    def locate(self, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A flat view of `cache`, and the rows of it that hold each head: `[..., kv_heads, keys, parts]`."""
        if (layout := (cache.shape, cache.stride())) not in self._known:
            self._known[layout] = self._rows(cache)
        index, shape, strides = self._known[layout]
        return _indexable(cache).as_strided(shape, strides), index

    def _rows(self, cache: torch.Tensor) -> tuple[torch.Tensor, tuple, tuple]:
        """The rows to read, then the flat view's shape and strides."""
        heads, head_size = cache.shape[2:]
        unit = gcd(head_size, *cache.stride()[:3])
        # The flat view is contiguous if its rows are one unit wide. A head may then span several rows, as
        # when keys lie beside narrower values. No engine's cache has a unit too small for this to pay.
        width = unit if unit >= _NARROWEST_PART and cache.stride(3) == 1 else head_size
        parts = torch.arange(head_size // width, device=cache.device)
        steps = [stride // unit for stride in cache.stride()[:3]]
        count = len(parts) + sum((size - 1) * step for size, step in zip(cache.shape, steps, strict=False))
        head_rows = torch.arange(heads, device=cache.device)[:, None] * steps[2]
        index = (self._key_rows(*steps[:2]).unsqueeze(-2) + head_rows).unsqueeze(-1)
        return index + parts if len(parts) > 1 else index, (count, width), (unit, cache.stride(3))

    def _key_rows(self, block_step: int, key_step: int) -> torch.Tensor:
        return self._blocks * block_step + self._offsets * key_step


class RangeReader(CacheReader):
    """Reads the slice `keys` of `blocks` laid end to end. `offsets` is `arange(block_size)`."""

    def __init__(self, blocks: torch.Tensor, offsets: torch.Tensor, keys: slice) -> None:
        super().__init__(blocks, offsets)
        self._keys = keys

    def _key_rows(self, block_step: int, key_step: int) -> torch.Tensor:
        return (self._blocks.long()[:, None] * block_step + self._offsets * key_step).flatten()[self._keys]


def _indexable(tensor: torch.Tensor) -> torch.Tensor:
    # Not every device indexes fp8.
    return tensor.view(torch.uint8) if tensor.dtype in FP8_DTYPES else tensor
