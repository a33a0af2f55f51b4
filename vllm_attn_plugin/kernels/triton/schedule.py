"""Which program computes which rows: the host's half of the lowering."""

from typing import NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.triton import tuning
from vllm_attn_plugin.kernels.triton.tile import Tile
from vllm_attn_plugin.visibility.batch import HostBatch, Ints, largest, ranges


class Grid(NamedTuple):
    """One launch: a program for each work item, KV head and split of the keys."""

    tile: Tile
    items: int
    splits: int  # the most: the device decides how many of them each item needs
    # `[items, 2]`: a sequence and one of its tiles. A uniform batch needs no list, so that its launch
    # depends only on its shape, and a captured graph can replay it.
    work: Ints | torch.Tensor | None = None
    uniform_query_len: int = 0


def schedule(batch: HostBatch, most_keys: int, layer: LayerShape) -> list[Grid]:
    """The grids that compute `batch`, in which no row sees more than `most_keys` keys.

    `batch` may be an estimate, as its key lengths only order the work.
    """
    tall, flat = tuning.tiles_for(layer)
    longest, num_rows = largest(batch.query_lens), batch.num_rows
    tall_programs = num_rows * layer.num_heads / tall.rows
    if (
        most_keys <= tuning.SHORT_PROMPT_KEYS
        and tall_programs <= tuning.card_of(layer.device).compute_units / 4
    ):
        tall = flat

    def grid(tile: Tile, items: int, work: Ints | None = None) -> Grid:
        return Grid(
            tile, items, splits_for(tile, items, most_keys, layer), work, longest if work is None else 0
        )

    # The first `num_rows // longest` sequences hold all rows only if they are equally long, which makes the
    # batch uniform. Empty sequences may follow, as padding.
    if batch.query_starts[num_rows // longest] == num_rows:
        tile = flat if longest * layer.group <= 2 * flat.rows else tall
        return [grid(tile, len(batch) * -(-longest * layer.group // tile.rows))]

    rows = batch.query_lens * layer.group
    is_flat = rows <= 2 * flat.rows
    lists = [
        (tile, _heavy_first(batch, np.where(members, -(-rows // tile.rows), 0), tile.rows / layer.group))
        for tile, members in ((tall, ~is_flat), (flat, is_flat))
        if members.any()
    ]
    return [grid(tile, len(work), work) for tile, work in lists if len(work)]


def splits_for(tile: Tile, items: int, most_keys: int, layer: LayerShape) -> int:
    """The number of key splits: enough to fill the device, but no more than `share_of_keys` could use."""
    units = items * layer.num_kv_heads
    shortest = min(tile.split_keys[0] * -(-units // tuning.IDLE_PROGRAMS), tile.split_keys[1])
    if most_keys <= 2 * shortest:
        return 1
    wanted = tile.programs_per_unit * tuning.card_of(layer.device).compute_units // units
    return max(min(wanted, -(-most_keys // shortest), tuning.MAX_SPLITS), 1)


def _heavy_first(batch: HostBatch, tile_counts: Ints, tokens_per_tile: float) -> Ints:
    """Every tile, those with the most keys first, so that light ones fill the end of the launch."""
    sequence = np.repeat(np.arange(len(batch)), tile_counts)
    tile = ranges(np.zeros_like(tile_counts), tile_counts)
    key_lens = batch.key_lens[sequence]
    causal_keys = key_lens - batch.query_lens[sequence] + (tile + 1) * tokens_per_tile
    keys = np.minimum(np.where(batch.causal[sequence], causal_keys, key_lens), batch.window[sequence])
    return np.stack([sequence, tile], axis=1)[np.argsort(-keys)]
