"""Checks on the arguments of `attention()` and `Plan`. Each error names the argument."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, FP8_DTYPES, Scoring
from vllm_attn_plugin.kernels.transfer import is_capturing
from vllm_attn_plugin.visibility.batch import HostBatch, ranges
from vllm_attn_plugin.visibility.intervals import to_intervals
from vllm_attn_plugin.visibility.rule import Visibility


class Options(NamedTuple):
    """The score options as the caller gave them: unchecked, and None if left out."""

    scale: Any = None
    softcap: Any = None
    sinks: Any = None
    alibi_slopes: Any = None
    k_scale: Any = None
    v_scale: Any = None


def check_types(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")


def check_tensors(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, paged: bool) -> None:
    _check_device("key", key, query)
    _check_device("value", value, query)
    if query.dim() != 3 or 0 in query.shape[1:]:
        raise ValueError(f"query must be [tokens, heads, dim], got {list(query.shape)}")
    if key.dim() != (4 if paged else 3) or 0 in key.shape[1:]:
        raise ValueError(
            "key must be [tokens, kv_heads, dim] without a block_table and [blocks, block_size, kv_heads, "
            f"dim] with one, got {list(key.shape)} and {'a' if paged else 'no'} block_table"
        )
    if value.shape[:-1] != key.shape[:-1] or value.shape[-1] == 0:
        raise ValueError(
            f"value must have key's shape {list(key.shape)}, with any head size, got {list(value.shape)}"
        )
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


def checked_batch(rules: Sequence[Visibility], block_table: Any) -> HostBatch:
    if not isinstance(rules, Sequence) or not all(isinstance(rule, Visibility) for rule in rules):
        raise ValueError("batch must be a sequence of Visibility, such as [Visibility(query_len, key_len)]")
    if block_table is not None:
        check_types(block_table=block_table)
        if block_table.dtype != torch.int32:
            raise ValueError(f"block_table must be int32, got {block_table.dtype}")
    return HostBatch.of(rules)


def check_fit(
    batch: HostBatch, query: torch.Tensor, key: torch.Tensor, block_table: torch.Tensor | None
) -> None:
    if batch.num_rows != len(query):
        raise ValueError(
            f"batch's query_len values add up to {batch.num_rows}, but query has {len(query)} rows"
        )
    if block_table is not None:
        _check_device("block_table", block_table, query)
        _check_block_table(block_table, batch, *key.shape[:2])
    elif (keys := batch.key_starts[-1]) != len(key):
        raise ValueError(f"batch's key_len values add up to {keys}, but key has {len(key)} rows")


def check_out(out: Any, query: torch.Tensor, shape: tuple[int, ...]) -> None:
    check_types(out=out)
    _check_device("out", out, query)
    if out.shape != shape or out.dtype != query.dtype:
        raise ValueError(f"out must be {query.dtype} {list(shape)}, got {out.dtype} {list(out.shape)}")
    if not out.is_contiguous() and any(
        size > 1 and not step for size, step in zip(shape, out.stride(), strict=True)
    ):
        raise ValueError(f"out must not be an expanded view, got strides {out.stride()}")


def shares_memory(out: torch.Tensor, inputs: Iterable[torch.Tensor | None]) -> bool:
    """Whether `out`'s storage overlaps an input's. Two can, if they wrap one NumPy or DLPack buffer."""
    storage = out.untyped_storage()
    start = storage.data_ptr()
    for tensor in inputs:
        if tensor is not None:
            other = tensor.untyped_storage()
            if -other.nbytes() < other.data_ptr() - start < storage.nbytes():
                return True
    return False


def checked_scoring(query: torch.Tensor, key: torch.Tensor, options: Options) -> Scoring:
    scale, softcap, sinks, alibi_slopes, k_scale, v_scale = options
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


def _check_device(name: str, tensor: torch.Tensor, query: torch.Tensor) -> None:
    if tensor.device != query.device:
        raise ValueError(f"{name} must be on query's device {query.device}, got {tensor.device}")


def _check_block_table(table: torch.Tensor, batch: HostBatch, num_blocks: int, block_size: int) -> None:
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


def _seen_blocks(batch: HostBatch, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The table entries that hold a key which some row sees. The others may have been freed."""
    seen = to_intervals(batch)
    sequences = np.flatnonzero(batch.query_lens)
    first, last = batch.query_starts[sequences], batch.query_starts[sequences + 1] - 1
    starts = np.concatenate([np.zeros_like(first), seen.lo[first] // block_size])
    ends = -(-np.concatenate([seen.prefix_end[last], seen.hi[last]]) // block_size)
    return np.repeat(np.tile(sequences, 2), ends - starts), ranges(starts, ends - starts)


def _finite(name: str, value: Any) -> float:
    expected = f"{name} must be one real number, of a size from 1e-15 to 1e15"
    try:
        number = math.nan if isinstance(value, np.complexfloating) else float(value)
    except OverflowError:
        raise ValueError(f"{expected}, got one too large for a float") from None
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    # Kernels multiply the scales and the cap together in float32, so each needs a bounded size.
    if number != 0 and not 1e-15 <= abs(number) <= 1e15:
        raise ValueError(f"{expected}, got {value!r}")
    return number


def _positive(name: str, value: Any) -> float:
    if (number := _finite(name, value)) <= 0:
        raise ValueError(f"{name} must be positive or None, got {number}")
    return number


def _per_head(name: str, values: Any, query: torch.Tensor) -> torch.Tensor | None:
    if values is None:
        return None
    expected = f"{name} must hold one real number for each of the {query.shape[1]} heads"
    if isinstance(values, np.ndarray):  # whose strides may be negative
        values = values.tolist()
    try:
        given = (
            values
            if isinstance(values, torch.Tensor)
            else torch.tensor(values, dtype=torch.float32, device="cpu")
        )
    except OverflowError:
        raise ValueError(f"{expected}, got one too large for a float") from None
    except (TypeError, ValueError):
        raise ValueError(f"{expected}, got {values!r}") from None
    if given.is_complex():
        raise ValueError(f"{expected}, got {given.dtype}")
    if given.shape != (query.shape[1],):
        raise ValueError(f"{expected}, got shape {list(given.shape)}")
    if given.is_cpu:
        _check_numbers(name, given)
    elif not is_capturing(given.device):
        _check_on_device(name, given, None if given.is_inference() else given._version)
    return given.to(query.device, query.dtype if given.dtype == query.dtype else torch.float32).contiguous()


def _check_numbers(name: str, values: torch.Tensor) -> None:
    for number in values.float().tolist():
        if not math.isfinite(number) and (name, number) != ("sinks", -math.inf):
            raise ValueError(f"{name} must be finite{' or -inf' * (name == 'sinks')}, got {number}")


@lru_cache(maxsize=512)
def _check_on_device(name: str, values: torch.Tensor, version: int | None) -> None:
    """`_check_numbers`, cached by tensor and `version`, since reading a tensor waits for the device."""
    _check_numbers(name, values)
