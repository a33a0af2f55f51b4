"""Binds a schedule and a layer's tensors to the device programs."""

import math
from functools import cache

import numpy as np
import torch
import triton

from vllm_attn_plugin.kernels.layer import Layer, Scoring
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.kernels.triton.programs import attend_tile, merge_splits
from vllm_attn_plugin.kernels.triton.schedule import Grid, schedule
from vllm_attn_plugin.kernels.triton.tuning import MAX_SPLITS, MIN_SPLIT_KEYS, Tile, tiles_for
from vllm_attn_plugin.visibility.batch import Batch
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.intervals import span_bounds

# In place of a value that all sequences share: each has its own, in a tensor.
PER_SEQUENCE = -1


class Constants(str):
    """What a program is compiled for: the layer and the tile, and nothing about the batch's size.

    It is text too, because Triton turns constants into JSON for its compilation hooks, which vLLM sets.
    """

    kv_heads: int
    group: int
    dim: int
    padded_dim: int
    page: int  # 0 for packed keys
    k_stride: int  # from one key to the next
    k_dim: int
    v_stride: int
    v_dim: int
    wide_offsets: bool  # offsets within a page or a tile can pass int32
    has_prefix: bool
    positive_scale: bool
    softcap: bool
    alibi: bool
    rows: int
    keys: int
    band: int
    steady: bool
    min_split_tiles: int

    @classmethod
    def of(cls, **fields: int) -> "Constants":
        constants = cls("_".join(f"{name}{value:d}" for name, value in fields.items()))
        vars(constants).update(fields)
        return constants


@cache
def _constants(
    layer: Layer, tile: Tile, strides: tuple[int, ...], has_prefix: bool, positive_scale: bool
) -> Constants:
    padded_dim, page = max(triton.next_power_of_2(layer.head_size), 16), layer.block_size or 0
    return Constants.of(
        kv_heads=layer.num_kv_heads,
        group=layer.group,
        dim=layer.head_size,
        padded_dim=padded_dim,
        page=page,
        **dict(zip(("k_stride", "k_dim", "v_stride", "v_dim"), strides, strict=True)),
        wide_offsets=max(strides) * (max(tile.keys, page) + padded_dim) >= 2**31,
        has_prefix=has_prefix,
        positive_scale=positive_scale,
        softcap=Feature.SOFTCAP in layer.features,
        alibi=Feature.ALIBI in layer.features,
        rows=tile.rows,
        keys=tile.keys,
        band=math.gcd(layer.num_kv_heads, tile.band),
        steady=tile.steady and layer.dtype != torch.float16,  # whose weights would overflow at 2**16
        min_split_tiles=math.ceil(MIN_SPLIT_KEYS / 2 / tile.keys),
    )


_compiled: set[tuple] = set()


class Launcher:
    """A lowered batch. It reads `Live` tensors on the device, and never waits for it."""

    def __init__(self, batch: Batch, layer: Layer, block_table: torch.Tensor | None) -> None:
        self._layer, self._has_prefix = layer, Feature.PREFIX in batch.features
        live, device = batch.live, layer.device
        starts = to_device(batch.query_starts, device) if live.query_starts is None else live.query_starts
        unused = starts  # for pointers that this batch never follows
        if block_table is None:
            same_rows = np.array_equal(batch.key_lens, batch.query_lens)
            keys, table = starts if same_rows else to_device(batch.key_starts, device), (unused, 0)
        else:
            keys = to_device(batch.key_lens, device) if live.key_lens is None else live.key_lens
            block_table = block_table if block_table.stride(1) == 1 else block_table.contiguous()
            table = (block_table, block_table.stride(0))

        def field(host: np.ndarray, on_device: torch.Tensor | None = None) -> tuple[int, torch.Tensor]:
            if on_device is not None:
                return PER_SEQUENCE, on_device
            return (
                (int(host[0]), unused) if (host == host[0]).all() else (PER_SEQUENCE, to_device(host, device))
            )

        spans = (to_device(span_bounds(batch), device), batch.num_rows) if len(batch.spans) else (unused, 0)
        per_sequence = (
            *field(batch.causal, live.causal),
            *field(batch.window),
            *field(batch.prefix, live.prefix),
        )
        self._starts, self._rule = starts, (keys, *table, *per_sequence, *spans)
        self._grids = [
            (grid, unused if grid.work is None else to_device(grid.work, device))
            for grid in schedule(batch, layer)
        ]

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor, scoring: Scoring
    ) -> None:
        layer, grids = self._layer, self._grids
        k_page, k_stride, k_head, k_dim = key.stride() if layer.paged else (0, *key.stride())
        v_page, v_stride, v_head, v_dim = value.stride() if layer.paged else (0, *value.stride())
        variant = ((k_stride, k_dim, v_stride, v_dim), self._has_prefix, scoring.scale > 0)
        signature = (layer, variant, getattr(scoring.sinks, "dtype", None), scoring.live_scales is None)
        if signature not in _compiled:
            # Empty launches compile every program now, so that no later batch stalls for one.
            grids = [(Grid(tile, items=0, splits=2), self._starts) for tile in tiles_for(layer)] + grids
            _compiled.add(signature)
        inputs = (query, *query.stride(), key, k_page, k_head, value, v_page, v_head, *self._rule)
        numbers = (scoring.scale, scoring.softcap or 0.0, scoring.sinks, scoring.alibi_slopes)
        kv_scales = (scoring.k_scale, scoring.v_scale, *(scoring.live_scales or (None, None)))
        for grid, work in grids:
            tile, units = grid.tile, grid.items * layer.num_kv_heads
            constants = _constants(layer, tile, *variant)
            # Each program's rows, then their log-sum-exps.
            size = units * grid.splits * tile.rows * (constants.padded_dim + 1) if grid.splits > 1 else 0
            partials = torch.empty(size, dtype=torch.float32, device=layer.device)
            placement = (
                out,
                *out.stride(),
                len(out),
                self._starts,
                work,
                grid.uniform_query_len,
                partials,
                grid.splits,
            )
            attend_tile[(units * grid.splits,)](
                *placement, *inputs, *numbers, *kv_scales, constants, **tile.launch_options()
            )
            if grid.splits > 1:
                merge_splits[(units, tile.rows)](*placement, constants, MAX_SPLITS)
