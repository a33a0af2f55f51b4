"""Where a test's keys lie in a paged cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm_attn_plugin.visibility.rule import Visibility


class ShuffledPages(NamedTuple):
    table: torch.Tensor
    slots: torch.Tensor  # of each packed key
    blocks: int  # in the cache. Block 0 stays unused

    @classmethod
    def of(cls, batch: Sequence[Visibility], block_size: int, blocks: int | None = None) -> "ShuffledPages":
        """Shuffled pages for `batch`. If `blocks` is more than it needs, they spread up to the last block."""
        lengths = torch.tensor([rule.key_len for rule in batch], dtype=torch.int64)
        counts = -(-lengths // block_size)
        ids = 1 + torch.randperm(int(counts.sum()), generator=torch.Generator().manual_seed(0))
        blocks = max(blocks or 0, 1 + len(ids)) if len(ids) else 1
        ids = ids * (blocks - 1) // max(len(ids), 1)
        firsts = block_size * torch.arange(max([1, *counts.tolist()]))  # each column's first key
        held = lengths[:, None] - firsts
        table = torch.zeros(held.shape, dtype=torch.int32).masked_scatter_(held > 0, ids.int())
        offsets = torch.arange(block_size)
        return cls(table, (ids[:, None] * block_size + offsets)[offsets < held[held > 0][:, None]], blocks)
