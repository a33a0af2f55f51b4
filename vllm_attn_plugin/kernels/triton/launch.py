"""Binds a schedule and a layer's tensors to the device programs."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton

from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.kernels.triton.programs import attend_tile, merge_splits
from vllm_attn_plugin.kernels.triton.schedule import Grid, schedule
from vllm_attn_plugin.kernels.triton.tuning import MAX_SPLITS, MIN_SPLIT_KEYS, Tile, tiles_for
from vllm_attn_plugin.visibility.device_batch import Batch, DeviceBatch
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
    value_dim: int
    padded_value_dim: int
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
    layer: LayerShape, tile: Tile, strides: tuple[int, ...], has_prefix: bool, positive_scale: bool
) -> Constants:
    padded_dim, padded_value_dim = (
        max(triton.next_power_of_2(size), 16) for size in (layer.head_size, layer.value_size)
    )
    page = layer.block_size or 0
    return Constants.of(
        kv_heads=layer.num_kv_heads,
        group=layer.group,
        dim=layer.head_size,
        padded_dim=padded_dim,
        value_dim=layer.value_size,
        padded_value_dim=padded_value_dim,
        page=page,
        **dict(zip(("k_stride", "k_dim", "v_stride", "v_dim"), strides, strict=True)),
        wide_offsets=max(strides) * (max(tile.keys, page) + max(padded_dim, padded_value_dim)) >= 2**31,
        has_prefix=has_prefix,
        positive_scale=positive_scale,
        softcap=layer.softcap,
        alibi=layer.alibi,
        rows=tile.rows,
        keys=tile.keys,
        band=math.gcd(layer.num_kv_heads, tile.band),
        steady=tile.steady and layer.dtype != torch.float16,  # whose weights would overflow at 2**16
        min_split_tiles=math.ceil(MIN_SPLIT_KEYS / 2 / tile.keys),
    )


_warmed_up: set[tuple] = set()


class RuleArguments(NamedTuple):
    """As `attend_tile` takes them. Where a batch has no use for a tensor, any other stands in."""

    keys: torch.Tensor  # key lengths, or for packed keys their starts
    table: torch.Tensor
    table_row: int
    causal: int
    causals: torch.Tensor
    window: int
    windows: torch.Tensor
    prefix: int
    prefixes: torch.Tensor
    spans: torch.Tensor
    span_rows: int


@dataclass(frozen=True, eq=False)
class Launches(Lowering):
    """The programs read a `DeviceBatch` where it lies, so nothing waits for the device."""

    layer: LayerShape
    has_prefix: bool
    query_starts: torch.Tensor
    rule: RuleArguments
    grids: list[tuple[Grid, torch.Tensor]]  # each with its list of work

    @classmethod
    def of(cls, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> "Launches":
        device, has_prefix = layer.device, Feature.PREFIX in batch.features
        key_lens = causal = prefix = None
        if isinstance(batch, DeviceBatch):
            host, starts, most_keys = batch.estimate, batch.query_starts, batch.most_keys
            key_lens, causal, prefix = batch.key_lens, batch.causal, batch.prefix
        else:
            host, starts, most_keys = batch, to_device(batch.query_starts, device), 0
        unused = starts

        if block_table is None:
            packed = (
                batch.to_host() if isinstance(batch, DeviceBatch) and not batch.bounds_are_exact else host
            )
            same_rows = np.array_equal(packed.key_lens, packed.query_lens)
            keys, table = starts if same_rows else to_device(packed.key_starts, device), (unused, 0)
        else:
            keys = to_device(host.key_lens, device) if key_lens is None else key_lens
            block_table = block_table if block_table.stride(1) == 1 else block_table.contiguous()
            table = (block_table, block_table.stride(0))

        def field(values: np.ndarray, on_device: object = None) -> tuple[int, torch.Tensor]:
            if isinstance(on_device, torch.Tensor):
                return PER_SEQUENCE, on_device
            is_shared = (values == values[0]).all()
            return (int(values[0]), unused) if is_shared else (PER_SEQUENCE, to_device(values, device))

        spans = (to_device(span_bounds(host), device), host.num_rows) if len(host.spans) else (unused, 0)
        rule = RuleArguments(
            keys,
            *table,
            *field(host.causal, causal),
            *field(host.window),
            *field(host.prefix, prefix),
            *spans,
        )
        most_keys = max(int(host.key_lens.max()), most_keys)
        grids = schedule(host, most_keys if has_prefix else min(most_keys, int(host.window.max())), layer)
        with_work = [(grid, unused if grid.work is None else to_device(grid.work, device)) for grid in grids]
        return cls(layer, has_prefix, starts, rule, with_work)

    def run(self, operands: Operands) -> None:
        (query, key, value, out, scoring), layer, grids = operands, self.layer, self.grids
        k_page, k_stride, k_head, k_dim = key.stride() if layer.paged else (0, *key.stride())
        v_page, v_stride, v_head, v_dim = value.stride() if layer.paged else (0, *value.stride())
        variant = ((k_stride, k_dim, v_stride, v_dim), self.has_prefix, scoring.scale > 0)
        signature = (layer, variant, getattr(scoring.sinks, "dtype", None), scoring.device_scales is None)
        if signature not in _warmed_up:
            # Empty launches compile every program now, so that no later batch stalls for one.
            grids = [(Grid(tile, items=0, splits=2), self.query_starts) for tile in tiles_for(layer)] + grids
            _warmed_up.add(signature)
        inputs = (query, *query.stride(), key, k_page, k_head, value, v_page, v_head, *self.rule)
        numbers = (scoring.scale, scoring.softcap or 0.0, scoring.sinks, scoring.alibi_slopes)
        kv_scales = (scoring.k_scale, scoring.v_scale, *(scoring.device_scales or (None, None)))
        for grid, work in grids:
            tile, units = grid.tile, grid.items * layer.num_kv_heads
            constants = _constants(layer, tile, *variant)
            # Each program's rows, then their log-sum-exps.
            size = (
                units * grid.splits * tile.rows * (constants.padded_value_dim + 1) if grid.splits > 1 else 0
            )
            partials = torch.empty(size, dtype=torch.float32, device=layer.device)
            placement = (
                out,
                *out.stride(),
                len(out),
                self.query_starts,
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
