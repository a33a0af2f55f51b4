"""Binds a schedule and a layer's tensors to the device programs."""

import math

import numpy as np
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_attn_plugin.kernels.layer import Layer, Scoring
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.kernels.triton.programs import attend_tile, merge_splits
from vllm_attn_plugin.kernels.triton.schedule import Grid, schedule
from vllm_attn_plugin.kernels.triton.tuning import MAX_SPLITS, MIN_SPLIT_KEYS, card_of
from vllm_attn_plugin.visibility.batch import Batch
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.intervals import span_bounds

# In place of a value that all sequences share: each has its own, in a tensor.
PER_SEQUENCE = -1


class Launcher:
    """A lowered batch. It reads `Live` tensors on the device, and never waits for it."""

    def __init__(self, batch: Batch, layer: Layer, block_table: torch.Tensor | None) -> None:
        self._layer = layer
        live, device = batch.live, layer.device
        starts = to_device(batch.query_starts, device) if live.query_starts is None else live.query_starts
        unused = starts  # for pointers that this launch never follows
        most_keys = int(batch.key_lens.max())
        if block_table is None or layer.block_size is None:
            same_rows = np.array_equal(batch.key_lens, batch.query_lens)
            keys, block_table = starts if same_rows else to_device(batch.key_starts, device), unused[None]
        elif live.key_lens is None:
            keys = to_device(batch.key_lens, device)
        else:
            # A graph may replay this launch with any lengths that fit the table.
            keys, most_keys = live.key_lens, block_table.shape[1] * layer.block_size
        if Feature.WINDOW in batch.features and Feature.PREFIX not in batch.features:
            most_keys = min(most_keys, int(batch.window.max()))

        def field(host: np.ndarray, on_device: torch.Tensor | None = None) -> tuple[int, torch.Tensor]:
            if on_device is not None:
                return PER_SEQUENCE, on_device
            return (
                (int(host[0]), unused) if (host == host[0]).all() else (PER_SEQUENCE, to_device(host, device))
            )

        has_spans = len(batch.spans) > 0
        self._rule = (
            keys,
            block_table,
            *block_table.stride(),
            *field(batch.causal, live.causal),
            *field(batch.window),
            *field(batch.prefix, live.prefix),
            to_device(span_bounds(batch), device) if has_spans else unused,
            batch.num_rows if has_spans else 0,
        )
        self._starts = starts
        self._grids = [
            (grid, unused if grid.work is None else to_device(grid.work, device))
            for grid in schedule(batch, layer, card_of(device), most_keys)
        ]
        self._no_partials = torch.empty(1, dtype=torch.float32, device=device)

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor, scoring: Scoring
    ) -> None:
        layer = self._layer
        padded_dim = max(triton.next_power_of_2(layer.head_size), 16)
        if not layer.paged:  # one page, which holds every key
            key, value = key[None], value[None]
        scale = scoring.scale * scoring.k_scale
        shape = {
            "KV_HEADS": layer.num_kv_heads,
            "GROUP": layer.group,
            "DIM": layer.head_size,
            "PADDED_DIM": padded_dim,
        }
        for grid, work in self._grids:
            tile, programs = grid.tile, grid.items * layer.num_kv_heads * grid.splits
            partials = self._no_partials
            if grid.splits > 1:  # each program's rows, then their log-sum-exps
                partials = partials.new_empty(programs * tile.rows * (padded_dim + 1))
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
            attend_tile[(programs,)](
                *placement,
                query,
                *query.stride(),
                key,
                *key.stride(),
                value,
                *value.stride(),
                *self._descriptors(grid, key, value, padded_dim),
                *self._rule,
                scale,
                scoring.v_scale,
                scoring.softcap,
                scoring.sinks,
                scoring.alibi_slopes,
                PAGE=layer.block_size or 0,
                PLAIN_SCORES=scale > 0 and scoring.softcap is None and scoring.alibi_slopes is None,
                ROWS=tile.rows,
                KEYS=tile.keys,
                MIN_SPLIT_TILES=math.ceil(MIN_SPLIT_KEYS / 2 / tile.keys),
                num_warps=tile.warps,
                num_stages=tile.stages,
                **shape,
            )
            if grid.splits > 1:
                merge_splits[(grid.items * layer.num_kv_heads, tile.rows)](
                    *placement, ROWS=tile.rows, MAX_SPLITS=MAX_SPLITS, **shape
                )

    def _descriptors(
        self, grid: Grid, key: torch.Tensor, value: torch.Tensor, padded_dim: int
    ) -> tuple[TensorDescriptor | None, ...]:
        whole_tiles = (self._layer.block_size or 0) % grid.tile.keys == 0
        if not (grid.tile.descriptors and whole_tiles and _describable(key) and _describable(value)):
            return None, None
        return tuple(
            TensorDescriptor.from_tensor(cache, [1, grid.tile.keys, 1, padded_dim]) for cache in (key, value)
        )


def _describable(cache: torch.Tensor) -> bool:
    *outer, inner = cache.stride()
    aligned = math.gcd(cache.data_ptr(), *(stride * cache.element_size() for stride in outer)) % 16 == 0
    return inner == 1 and aligned and all(outer) and cache.numel() > 0
