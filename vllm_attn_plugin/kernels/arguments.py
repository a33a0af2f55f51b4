"""Checks on the arguments of `attention()`. Each error names the argument."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vllm_attn_plugin.kernels.layer import FLOAT_DTYPES, FP8_DTYPES, Scoring
from vllm_attn_plugin.visibility.batch import Batch, ranges
from vllm_attn_plugin.visibility.intervals import to_intervals
from vllm_attn_plugin.visibility.rule import Visibility


def check_tensors(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, paged: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_tensor(name, tensor, query)
    if query.dim() != 3 or 0 in query.shape[1:]:
        raise ValueError(f"query must be [tokens, heads, dim], got {list(query.shape)}")
    if key.dim() != (4 if paged else 3) or 0 in key.shape[1:]:
        raise ValueError(
            "key must be [tokens, kv_heads, dim] without a block_table and [blocks, block_size, kv_heads, "
            f"dim] with one, got {list(key.shape)} and {'a' if paged else 'no'} block_table"
        )
    if value.shape != key.shape:
        raise ValueError(f"value must have key's shape {list(key.shape)}, got {list(value.shape)}")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have query's head size {query.shape[-1]}, got {key.shape[-1]}")
    if query.shape[1] % key.shape[-2]:
        raise ValueError(f"key's {key.shape[-2]} heads must divide query's {query.shape[1]} heads")
    if query.dtype not in FLOAT_DTYPES:
        raise ValueError(f"query must have a dtype in {FLOAT_DTYPES}, got {query.dtype}")
    if key.dtype not in (query.dtype, *FP8_DTYPES):
        raise ValueError(f"key must have query's dtype {query.dtype} or one of {FP8_DTYPES}, got {key.dtype}")
    if value.dtype != key.dtype:
        raise ValueError(f"value must have key's dtype {key.dtype}, got {value.dtype}")


def checked_batch(
    rules: Sequence[Visibility], query: torch.Tensor, key: torch.Tensor, block_table: torch.Tensor | None
) -> Batch:
    if not isinstance(rules, Sequence) or not all(isinstance(rule, Visibility) for rule in rules):
        raise ValueError("batch must be a sequence of Visibility, such as [Visibility(query_len, key_len)]")
    batch = Batch.of(rules)
    if batch.num_rows != len(query):
        raise ValueError(
            f"batch's query_len values add up to {batch.num_rows}, but query has {len(query)} rows"
        )
    if block_table is not None:
        _check_tensor("block_table", block_table, query)
        _check_block_table(block_table, batch, *key.shape[:2])
    elif (keys := batch.key_starts[-1]) != len(key):
        raise ValueError(f"batch's key_len values add up to {keys}, but key has {len(key)} rows")
    return batch


def checked_scoring(
    query: torch.Tensor,
    key: torch.Tensor,
    *,
    scale: Any,
    softcap: Any,
    sinks: Any,
    alibi_slopes: Any,
    k_scale: Any,
    v_scale: Any,
) -> Scoring:
    for name, given in (("k_scale", k_scale), ("v_scale", v_scale)):
        if given is not None and key.dtype not in FP8_DTYPES:
            raise ValueError(f"{name} dequantises fp8, but key and value are {key.dtype}: leave it out")
    return Scoring(
        scale=query.shape[-1] ** -0.5 if scale is None else _finite("scale", scale),
        softcap=None if softcap is None else _positive("softcap", softcap),
        sinks=_per_head("sinks", sinks, query),
        alibi_slopes=_per_head("alibi_slopes", alibi_slopes, query),
        k_scale=1.0 if k_scale is None else _positive("k_scale", k_scale),
        v_scale=1.0 if v_scale is None else _positive("v_scale", v_scale),
    )


def _check_tensor(name: str, tensor: Any, query: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.device != query.device:
        raise ValueError(f"{name} must be on query's device {query.device}, got {tensor.device}")


def _check_block_table(table: torch.Tensor, batch: Batch, num_blocks: int, block_size: int) -> None:
    if table.dtype != torch.int32:
        raise ValueError(f"block_table must be int32, got {table.dtype}")
    width = -(-int(batch.key_lens.max(initial=0)) // block_size)
    if table.dim() != 2 or len(table) != len(batch) or table.shape[1] < width:
        raise ValueError(
            f"block_table must have {len(batch)} rows (one per sequence) of at least {width} blocks, "
            f"got {list(table.shape)}"
        )
    # Reading a table back from an accelerator would stall it, so there the ids are trusted.
    if table.device.type == "cpu":
        ids = table.detach().numpy()[_seen_blocks(batch, block_size)]
        if len(bad := ids[(ids < 0) | (ids >= num_blocks)]):
            raise ValueError(f"block_table names block {bad[0]}, but key has {num_blocks} blocks")


def _seen_blocks(batch: Batch, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The table entries that hold a key which some row sees. The others may have been freed."""
    seen = to_intervals(batch)
    sequences = np.flatnonzero(batch.query_lens)
    first, last = batch.query_starts[sequences], batch.query_starts[sequences + 1] - 1
    starts = np.concatenate([np.zeros_like(first), seen.lo[first] // block_size])
    ends = -(-np.concatenate([seen.prefix_end[last], seen.hi[last]]) // block_size)
    return np.repeat(np.tile(sequences, 2), ends - starts), ranges(starts, ends - starts)


def _finite(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    # Kernels multiply these together in float32.
    if number != 0 and not 1e-15 <= abs(number) <= 1e15:
        raise ValueError(f"{name} must be one number, of a size from 1e-15 to 1e15, got {value!r}")
    return number


def _positive(name: str, value: Any) -> float:
    if (number := _finite(name, value)) <= 0:
        raise ValueError(f"{name} must be positive or None, got {number}")
    return number


def _per_head(name: str, values: Any, query: torch.Tensor) -> torch.Tensor | None:
    if values is None:
        return None
    expected = f"{name} must hold one number for each of the {query.shape[1]} heads"
    if isinstance(values, np.ndarray):  # whose strides may be negative
        values = values.tolist()
    try:
        tensor = torch.as_tensor(values, dtype=torch.float32, device=query.device)
    except (TypeError, ValueError):
        raise ValueError(f"{expected}, got {values!r}") from None
    if tensor.shape != (query.shape[1],):
        raise ValueError(f"{expected}, got shape {list(tensor.shape)}")
    return tensor.contiguous()
