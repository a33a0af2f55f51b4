"""Inputs whose result spells out exactly which keys each row saw."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch

from vllm_attn_plugin.visibility.rule import Visibility


def seen_keys(
    attend: Callable[[torch.Tensor], torch.Tensor],
    batch: Sequence[Visibility],
    kv_heads: int,
    value_size: int,
) -> list[torch.Tensor]:
    """Each sequence's `[query_len, key_len]` grid of the keys that `attend` gave weight to.

    `attend` takes packed float32 values and must score all keys alike, as a zero query does. The
    values are one-hot, so each call reveals `kv_heads * value_size` keys of every sequence.
    """
    positions = torch.cat([torch.arange(rule.key_len) for rule in batch])
    width, columns = kv_heads * value_size, []
    for first in range(0, max(1, *(rule.key_len for rule in batch)), width):
        one_hot = (positions[:, None] == first + torch.arange(width)).float()
        weighted = attend(one_hot.unflatten(1, (kv_heads, value_size))).cpu() != 0
        columns.append(weighted.unflatten(1, (kv_heads, -1)).any(2).flatten(1))
    grids = torch.cat(columns, 1).split([rule.query_len for rule in batch])
    return [grid[:, : rule.key_len] for grid, rule in zip(grids, batch, strict=True)]


def describe_keys(row: torch.Tensor) -> str:
    """A row of such a grid in words: `0..3, 7`."""
    runs = [
        [key for _, key in run]
        for _, run in groupby(enumerate(row.nonzero().flatten().tolist()), lambda pair: pair[1] - pair[0])
    ]
    return ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs) or "none"
