"""Binds a schedule and a layer's tensors to the device program."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.transfer import is_capturing, to_device_together
from vllm_attn_plugin.kernels.triton import tuning
from vllm_attn_plugin.kernels.triton.any_lengths import schedule_any_lengths
from vllm_attn_plugin.kernels.triton.compiled import Program, device_scales, tensor_maps
from vllm_attn_plugin.kernels.triton.constants import Variant, constants_for, padded
from vllm_attn_plugin.kernels.triton.schedule import Grid, schedule
from vllm_attn_plugin.kernels.triton.tile import Tile
from vllm_attn_plugin.visibility.batch import HostBatch, largest
from vllm_attn_plugin.visibility.device_batch import Batch, DeviceBatch
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.intervals import span_bounds

# Passed instead of a shared value when each sequence has its own, in a tensor.
PER_SEQUENCE = -1
# Some callers' strides change with every batch. Forgetting a signature costs a search, not a compilation.
MAX_SIGNATURES = 256

_programs: dict[tuple, dict[Tile, Program]] = {}


class RuleArguments(NamedTuple):
    """The rule, as `attend_tile`'s arguments. A dummy of the same dtype stands in for an unused tensor."""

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


class Queue(NamedTuple):
    """Where launches go. Those in one queue run one after another."""

    device: int
    stream: int
    capturing: bool

    @classmethod
    def current(cls, device: torch.device) -> "Queue":
        if device.type == "cpu":
            return cls(0, 0, False)
        index = (driver := triton.runtime.driver.active).get_current_device()
        return cls(index, driver.get_current_stream(index), is_capturing(device))


@dataclass(frozen=True, eq=False)
class Launches(Lowering):
    """One step's launches. The programs read a `DeviceBatch` in place, so nothing waits for the device."""

    layer: LayerShape
    has_prefix: bool
    query_starts: torch.Tensor
    rule: RuleArguments
    grids: list[tuple[Grid, torch.Tensor]]  # each with its list of work
    arrivals: torch.Tensor  # counters (see `splits.py`), which are zero between launches on `queue`
    queue: Queue

    @classmethod
    def of(cls, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> "Launches":
        has_prefix = Feature.PREFIX in batch.features
        host = batch.estimate if isinstance(batch, DeviceBatch) else batch
        most_keys = max(largest(host.key_lens), batch.most_keys if isinstance(batch, DeviceBatch) else 0)
        arrays, shared = _arrays_and_shared(batch, host, layer)
        if not has_prefix:
            most_keys = min(most_keys, shared.get("window") or largest(host.window))
        if isinstance(batch, DeviceBatch) and batch.query_lens_vary:
            grids = schedule_any_lengths(batch, most_keys, layer)
        else:
            grids = schedule(host, most_keys, layer)
        arrays |= {f"work {index}": grid.work for index, grid in enumerate(grids) if grid.work is not None}
        counters = max(grid.items * layer.num_kv_heads if grid.splits > 1 else 0 for grid in grids)
        tensors = _on_device(arrays, counters, layer.device)

        starts = unused = tensors["starts"]
        causals = tensors.get("causal", unused)
        rule = RuleArguments(
            tensors.get("keys", starts),
            *((unused, 0) if block_table is None else _table_and_row(block_table)),
            shared.get("causal", -causals.element_size()),
            causals.view(torch.uint8),  # so that one program reads bool and int32
            shared.get("window", PER_SEQUENCE),
            tensors.get("window", unused),
            shared.get("prefix", PER_SEQUENCE),
            tensors.get("prefix", unused),
            tensors.get("spans", unused),
            host.num_rows if "spans" in tensors else 0,
        )
        with_work = [(grid, tensors.get(f"work {index}", unused)) for index, grid in enumerate(grids)]
        arrivals = tensors.get("arrivals", unused)
        return cls(layer, has_prefix, starts, rule, with_work, arrivals, Queue.current(layer.device))

    def with_table(self, block_table: torch.Tensor) -> "Launches":
        table, table_row = _table_and_row(block_table)
        return replace(self, rule=self.rule._replace(table=table, table_row=table_row))

    def run(self, operands: Operands) -> None:
        (query, key, value, out, scoring), layer, rule = operands, self.layer, self.rule
        k_strides, v_strides = key.stride(), value.stride()
        if not layer.paged:
            k_strides, v_strides = (0, *k_strides), (0, *v_strides)
        strides = (out.stride(), query.stride(), k_strides, v_strides)
        tensors = (out, *strides[0], query, *strides[1], key, *k_strides[:3], value, *v_strides[:3])
        numbers = (
            *(scoring.scale, scoring.softcap or 0.0, scoring.sinks, scoring.alibi_slopes),
            *(scoring.k_scale, scoring.v_scale, *device_scales(scoring, key)),
        )
        queue = Queue.current(layer.device)
        on_stream = {} if query.is_cpu else {"stream": queue.stream}
        # All that Triton's own search for a program would look at.
        signature = (
            *(layer, queue.device, self.has_prefix, scoring.scale > 0, strides),
            *[tensor.data_ptr() % 16 for tensor in (out, query, key, value)],
            *[tensor.dtype for tensor in (self.query_starts, rule.keys, rule.table, rule.prefixes)],
            *[tensor.dtype for tensor in (scoring.sinks, scoring.alibi_slopes) if tensor is not None],
        )
        for grid, work in self.grids:
            tile, size, arrivals = grid.tile, 0, self.arrivals
            if grid.splits > 1:
                # Each program's rows, then their log-sum-exps.
                row = padded(layer.value_size) + 1
                size = grid.items * layer.num_kv_heads * grid.splits * tile.rows * row
                if queue != self.queue:
                    arrivals = torch.zeros_like(arrivals)
            partials = torch.empty(size, dtype=torch.float32, device=layer.device)
            placement = (out.shape[0], self.query_starts, work, grid.uniform_query_len, partials, arrivals)
            arguments = (*tensors, *placement, *rule, *numbers)
            if (programs := _programs.get(signature)) is None:
                if len(_programs) >= MAX_SIGNATURES:
                    _programs.clear()
                programs = _programs[signature] = self._compiled(operands, arguments)
            launcher, constants = programs[tile]
            bands = layer.num_kv_heads // constants.band
            launcher[grid.items * constants.band, grid.splits, bands](
                *arguments, *tensor_maps(operands, constants), constants, **on_stream
            )

    def _compiled(self, operands: Operands, arguments: tuple) -> dict[Tile, Program]:
        key, value = operands.key, operands.value
        offsets = [
            offset
            for cache in (key, value)
            for offset in (
                cache.data_ptr(),
                *(stride * cache.element_size() for stride in cache.stride()[:-1]),
            )
        ]
        variant = Variant(
            key_strides=(key.stride(-3), key.stride(-1)),
            value_strides=(value.stride(-3), value.stride(-1)),
            aligned=not any(offset % 16 for offset in offsets),
            has_prefix=self.has_prefix,
            positive_scale=operands.scoring.scale > 0,
            strides_of_8=gcd(16, *(stride for each in operands[:4] for stride in each.stride()[:-1])) == 8,
        )
        tiles = tuning.tiles_for(self.layer)
        return {
            tile: Program.of(tile, constants_for(self.layer, tile, variant), operands, arguments)
            for tile in tiles
        }


def _table_and_row(block_table: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The table and its row stride. The programs need each row contiguous, so the table may be copied."""
    table = block_table if block_table.stride(1) == 1 else block_table.contiguous()
    return table, table.stride(0)


def _arrays_and_shared(
    batch: Batch, host: HostBatch, layer: LayerShape
) -> tuple[dict[str, Any], dict[str, int]]:
    """What differs between sequences, on the host or already on the device, and what they all share."""
    arrays: dict[str, Any]
    if isinstance(batch, DeviceBatch):
        arrays = {"starts": batch.query_starts, "keys": batch.key_lens}
        prefix = 0 if batch.prefix is None else batch.prefix
        rule = {"causal": batch.causal, "window": int(host.window[0]), "prefix": prefix}
    else:
        arrays = {"starts": host.query_starts, "keys": host.key_lens}
        rule = {name: _one_if_equal(getattr(host, name)) for name in ("causal", "window", "prefix")}
    if not layer.paged:
        packed = batch.to_host() if isinstance(batch, DeviceBatch) and not batch.bounds_are_exact else host
        del arrays["keys"]
        if packed.key_lens.tobytes() != packed.query_lens.tobytes():
            arrays["keys"] = packed.key_starts
    shared = {}
    for name, value in rule.items():
        if isinstance(value, int):
            shared[name] = int(value)  # Triton would compile another program for a bool
        else:
            arrays[name] = value
    if len(host.spans):
        arrays["spans"] = span_bounds(host)
    return arrays, shared


def _one_if_equal(values: np.ndarray) -> Any:
    return values.item(0) if values.tobytes() == values[:1].tobytes() * len(values) else values


def _on_device(arrays: dict[str, Any], counters: int, device: torch.device) -> dict[str, torch.Tensor]:
    """`arrays` on the device, plus `counters` zeroed `arrivals`. Host arrays move in one transfer."""
    on_host = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    if not on_host:
        return (
            arrays | {"arrivals": torch.zeros(counters, dtype=torch.int32, device=device)}
            if counters
            else arrays
        )
    if counters:
        on_host["arrivals"] = np.zeros(counters, np.int32)
    return arrays | dict(zip(on_host, to_device_together(on_host.values(), device), strict=True))
