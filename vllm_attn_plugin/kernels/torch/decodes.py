"""Long decodes on the CPU. Each is worth a call of its own, so it needs no padding and no mask."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm_attn_plugin.kernels.cache import CacheReader, RangeReader
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.piecewise import with_positive_scale
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.batch import HostBatch, Ints
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.intervals import Intervals

# A row gets its own call from this many multiply-adds in its scores. Smaller rows gain by sharing a call.
MIN_SIZE = 2**20


class Decode(NamedTuple):
    row: int
    read: CacheReader

    def __repr__(self) -> str:
        return f"Decode(row={self.row})"

    def attend(self, operands: Operands) -> None:
        """Write this row's result, from paged keys. The query heads of a KV head become rows of one head."""
        query, key, value, out, scoring = operands
        q = query[self.row].reshape(1, key.shape[2], -1, query.shape[2])
        q, scale = with_positive_scale(q, scoring.scale * scoring.k_scale)
        k, v = (self.read(cache).to(q.dtype)[None] for cache in (key, value))
        result = scaled_dot_product_attention(q, k, v, scale=scale).flatten(0, 2)
        out[self.row] = result if scoring.v_scale == 1 else result * scoring.v_scale


def long_decode_rows(batch: HostBatch, seen: Intervals, layer: LayerShape) -> Ints:
    if layer.device.type != "cpu" or layer.features - {Feature.FP8, Feature.VALUE_SIZE}:
        return np.zeros(0, np.int64)
    rows = batch.query_starts[:-1][batch.query_lens == 1]
    is_long = (seen.hi[rows] - seen.lo[rows]) * (layer.num_heads * layer.head_size) >= MIN_SIZE
    has_one_range = (seen.prefix_end[rows] == 0) | (seen.lo[rows] == 0)
    return rows[is_long & has_one_range]


def to_decodes(
    rows: Ints, batch: HostBatch, seen: Intervals, layer: LayerShape, block_table: torch.Tensor | None
) -> list[Decode]:
    size = layer.block_size or 1
    decodes, offsets = [], torch.arange(size, device=layer.device)
    bounds = np.stack([rows, seen.sequence[rows], seen.lo[rows], seen.hi[rows]], 1)
    for row, sequence, lo, hi in bounds.tolist():
        if block_table is None:
            pages = torch.arange(lo, hi, device=layer.device) + int(batch.key_starts[sequence])
        else:
            pages = block_table[sequence, lo // size : -(-hi // size)]
        decodes.append(Decode(row, RangeReader(pages, offsets, slice(lo % size, lo % size + hi - lo))))
    return decodes
