"""Grids that a graph can replay with other query lengths: the device makes their lists of work."""

import torch

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.triton import tuning
from vllm_attn_plugin.kernels.triton.schedule import Grid, splits_for
from vllm_attn_plugin.kernels.triton.tile import Tile
from vllm_attn_plugin.visibility.device_batch import DeviceBatch


def schedule_any_lengths(batch: DeviceBatch, most_keys: int, layer: LayerShape) -> list[Grid]:
    """Grids large enough for any query lengths. Short sequences get flat tiles, as in `schedule`."""
    tall, flat = tuning.tiles_for(layer)
    all_rows, flat_rows = batch.num_rows * layer.group, 2 * flat.rows
    rows = batch.query_starts.diff() * layer.group

    def grid(tile: Tile, members: torch.Tensor, items: int) -> Grid:
        work = _work(members * ((rows + (tile.rows - 1)) // tile.rows), items, beyond=all_rows)
        return Grid(tile, items, splits_for(tile, items, most_keys, layer), work)

    # A sequence's last tile may be partly empty, and its others are full.
    grids = [grid(flat, rows <= flat_rows, len(batch) + min(len(batch), all_rows // (flat.rows + 1)))]
    if most_tall := min(len(batch), all_rows // (flat_rows + 1)):
        grids.append(grid(tall, rows > flat_rows, most_tall + all_rows // tall.rows))
    return grids


def _work(tile_counts: torch.Tensor, items: int, beyond: int) -> torch.Tensor:
    """The list of work, `[items, 2]`. A spare item names the tile `beyond`, which has no rows to compute."""
    ends = tile_counts.cumsum(0, dtype=torch.int32)
    item = torch.arange(items, dtype=torch.int32, device=ends.device)
    sequence = torch.searchsorted(ends[:-1], item, right=True, out_int32=True)
    tile = ends[sequence] - 1 - item  # a sequence's last tile has the most keys, so it goes first
    return torch.stack([sequence, tile.masked_fill(tile < 0, beyond)], dim=1)
