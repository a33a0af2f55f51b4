"""Keys end to end, for calls that cannot read the cache in place. No key is copied twice."""

from dataclasses import replace

import numpy as np
import torch

from vllm_attn_plugin.kernels.cache import CacheReader
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import HostBatch, Ints, ranges, starts_of
from vllm_attn_plugin.visibility.pieces import Pieces


class PackedKeys:
    """A batch's keys end to end: sequence `i` keeps `lengths[i]` of them, from row `starts[i]`.

    `groups` are the pieces over the kept keys. With `by_band`, sequences that share a call become neighbours.
    Otherwise they keep their order.
    """

    def __init__(
        self,
        batch: HostBatch,
        groups: list[Pieces],
        layer: LayerShape,
        block_table: torch.Tensor | None,
        by_band: bool,
    ) -> None:
        # Skip the keys behind a window, whose blocks may have been freed. Bands are measured from the last
        # key, so they do not move.
        first = _first_seen(batch, groups) if layer.paged else np.zeros_like(batch.key_lens)
        self.groups = [replace(each, key_lens=each.key_lens - first[each.sequence]) for each in groups]
        self.lengths = np.zeros_like(batch.key_lens)
        for pieces in self.groups:
            np.maximum.at(self.lengths, pieces.sequence, pieces.key_lens)
        order = np.concatenate([pieces.sequence for pieces in groups]) if by_band else np.arange(len(batch))
        lengths = self.lengths[order]
        self.starts = np.zeros_like(batch.key_lens)
        self.starts[order] = starts_of(lengths)[:-1]

        self._count = int(lengths.sum())
        self._read: CacheReader | None = None
        self._rows: torch.Tensor | None = None
        if block_table is not None and layer.block_size is not None:
            columns, offsets = np.divmod(ranges(first[order], lengths), layer.block_size)
            index = np.stack([np.repeat(order, lengths), columns, offsets])[..., None]
            on_device = to_device(index, layer.device, torch.int64)
            self._read = CacheReader(block_table[on_device[0], on_device[1]].long(), on_device[2])
        elif (self.starts != batch.key_starts[:-1])[self.lengths > 0].any():
            self._rows = to_device(ranges(batch.key_starts[order], lengths), layer.device, torch.int64)

    def __repr__(self) -> str:
        return f"PackedKeys(count={self._count})"

    def arrange(self, source: torch.Tensor) -> torch.Tensor:
        if self._read is not None:
            return self._read(source).squeeze(2)
        if self._rows is not None:
            return source.index_select(0, self._rows)
        return source[: self._count].contiguous()


def _first_seen(batch: HostBatch, groups: list[Pieces]) -> Ints:
    first = batch.key_lens.copy()
    for pieces in groups:
        left = pieces.key_lens if pieces.band.left is None else pieces.band.left
        np.minimum.at(first, pieces.sequence, np.maximum(pieces.key_lens - pieces.query_lens - left, 0))
    return first
