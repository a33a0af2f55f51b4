"""Cuts a batch into tiles of rows, and stacks tiles of similar size so that one call serves many."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.kernels.cache import CacheReader
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.torch.decodes import Decode, long_decode_rows, to_decodes
from vllm_attn_plugin.kernels.torch.prompts import Prompt, are_long_prompts
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import Bools, HostBatch, Ints, ranges
from vllm_attn_plugin.visibility.intervals import Intervals, to_intervals

MIN_TILE_ROWS, MAX_TILE_ROWS = 32, 256
# Elements in the scores of one tile, and in the scores or keys of a stack of several.
TILE_BUDGET, STACK_BUDGET = 2**26, 2**21
# Padding is accepted while it costs fewer multiply-adds than starting another call would.
CALL_COST = 2**22
# Fetching a key costs about as much as scoring it against this many rows.
FETCH_ROWS = 8
# Masks and indices are kept from layer to layer up to this many elements, and beyond that are rebuilt.
KEPT_MASK_BUDGET = 2**22


class Keys(NamedTuple):
    """The keys of a stack. A short tile repeats its last key, so no unseen slot is ever read."""

    positions: torch.Tensor  # [tiles, keys]
    read: CacheReader
    mask: torch.Tensor | None  # [tiles, rows, keys], 0 or -inf; None if every row sees every key


class Stack:
    """Tiles padded to one shape. A short tile repeats its last row, which only rewrites that result."""

    def __init__(
        self,
        tiles: Ints,
        seen: Intervals,
        batch: HostBatch,
        layer: LayerShape,
        block_table: torch.Tensor | None,
    ) -> None:
        first, row_counts, prefix_end, skipped, key_counts = tiles
        rows = first[:, None] + np.minimum(np.arange(row_counts.max()), row_counts[:, None] - 1)
        self.num_keys = int(key_counts.max())
        self._layer, self._block_table = layer, block_table
        # Bounds count a tile's own keys, which leave out those between its prefix and its interval.
        lo, hi = (
            np.where(b > prefix_end[:, None], b - skipped[:, None], b) for b in (seen.lo[rows], seen.hi[rows])
        )
        per_row = np.stack([rows, seen.position[rows], seen.prefix_end[rows], lo, hi])
        self.rows, self.positions, self._prefix_end, self._lo, self._hi = to_device(
            per_row, layer.device, torch.int64
        )
        sequence = seen.sequence[first]
        per_tile = np.stack([sequence, batch.key_starts[sequence], prefix_end, skipped, key_counts])
        self._per_tile = to_device(per_tile[:, :, None], layer.device, torch.int64)
        # Every row sees the keys between these columns, so only the others need comparing.
        self._edges = [
            edge for edge in ((0, int(lo.max())), (int(hi.min()), self.num_keys)) if edge[0] < edge[1]
        ]
        self._kept: Keys | None = None

    def __repr__(self) -> str:
        return f"Stack(tiles={len(self.rows)}, rows={self.rows.shape[1]}, keys={self.num_keys})"

    def keep_keys(self) -> None:
        self._kept = self.keys()

    def keys(self) -> Keys:
        if self._kept is not None:
            return self._kept
        sequence, key_start, prefix_end, skipped, count = self._per_tile
        column = torch.arange(self.num_keys, device=sequence.device)
        real = torch.minimum(column, count - 1)
        positions = torch.where(real < prefix_end, real, real + skipped)
        if self._block_table is None or (block_size := self._layer.block_size) is None:
            return Keys(positions, CacheReader(key_start + positions, 0), self._mask(column))
        blocks = self._block_table[sequence, positions // block_size].long()
        return Keys(positions, CacheReader(blocks, positions % block_size), self._mask(column))

    def _mask(self, column: torch.Tensor) -> torch.Tensor | None:
        if not self._edges:
            return None
        mask = torch.zeros(*self.rows.shape, self.num_keys, dtype=self._layer.dtype, device=column.device)
        prefix_end, lo, hi = (bound[..., None] for bound in (self._prefix_end, self._lo, self._hi))
        for start, end in self._edges:
            edge = column[start:end]
            mask[..., start:end].masked_fill_((edge >= prefix_end) & ((edge < lo) | (edge >= hi)), -torch.inf)
        return mask


def to_tiles(
    batch: HostBatch, layer: LayerShape, block_table: torch.Tensor | None
) -> tuple[list[Stack], list[Prompt | Decode], bool]:
    """The stacks, the sequences that need no tiles, and whether any row sees no key."""
    seen, untiled = to_intervals(batch), are_long_prompts(batch, layer)
    sighted = (seen.hi > 0) | (seen.prefix_end > 0)
    tiled, decoding = sighted & ~untiled[seen.sequence], long_decode_rows(batch, seen, layer)
    tiled[decoding] = False
    first, row_counts = _cut_rows(batch, seen, tiled, layer)
    last = first + row_counts - 1
    prefix_end = seen.prefix_end[last]
    skipped = np.maximum(seen.lo[first] - prefix_end, 0)
    key_counts = np.maximum(seen.hi[last] - skipped, prefix_end)
    tiles = np.stack([first, row_counts, prefix_end, skipped, key_counts])
    stacks = [
        Stack(tiles[:, members], seen, batch, layer, block_table)
        for members in _similar_tiles(row_counts, key_counts, layer)
    ]
    budget = KEPT_MASK_BUDGET
    for stack in reversed(stacks):
        budget -= (stack.rows.numel() + len(stack.rows) * layer.num_kv_heads) * stack.num_keys
        if budget >= 0:
            stack.keep_keys()
    prompts = [Prompt(batch, sequence, layer, block_table) for sequence in np.flatnonzero(untiled)]
    return stacks, [*prompts, *to_decodes(decoding, batch, seen, layer, block_table)], not sighted.all()


def _cut_rows(batch: HostBatch, seen: Intervals, wanted: Bools, layer: LayerShape) -> tuple[Ints, Ints]:
    """Each tile's first row and its number of rows. The `wanted` rows of a sequence are its last."""
    row_counts = np.bincount(seen.sequence[wanted], minlength=len(batch))
    widest = np.zeros(len(batch), np.int64)
    np.maximum.at(widest, seen.sequence, seen.hi - seen.lo + seen.prefix_end)
    affordable = TILE_BUDGET // (layer.num_heads * np.maximum(widest, 1))
    # A tile reads its window plus its own height, so a narrow window wants low tiles.
    height = np.clip(np.minimum(batch.window // 2, affordable), MIN_TILE_ROWS, MAX_TILE_ROWS)
    tile_counts = -(-row_counts // height)
    sequence = np.repeat(np.arange(len(batch)), tile_counts)
    ends, height = batch.query_starts[sequence + 1], height[sequence]
    first = ends - row_counts[sequence] + ranges(np.zeros_like(tile_counts), tile_counts) * height
    return first, np.minimum(height, ends - first)


def _similar_tiles(row_counts: Ints, key_counts: Ints, layer: LayerShape) -> Iterator[Ints]:
    """Groups of tiles worth padding to one shape, largest first."""
    size_class = np.ceil(np.log2(row_counts))
    order = np.lexsort((-key_counts, -size_class))
    while len(order):
        tallest, keys = 2 ** int(size_class[order[0]]), int(key_counts[order[0]])
        elements = keys * max(tallest * layer.num_heads, layer.num_kv_heads * layer.head_size)
        members = order[: max(STACK_BUDGET // elements, 1)]
        members = members[size_class[members] == size_class[order[0]]]
        padded_keys = np.cumsum(keys - key_counts[members])
        padding_cost = padded_keys * (tallest + FETCH_ROWS) * layer.num_heads * layer.head_size
        members = members[padding_cost <= CALL_COST]
        yield members
        order = order[len(members) :]
