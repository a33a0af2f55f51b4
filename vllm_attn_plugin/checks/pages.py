"""Where a test's keys lie in a paged cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vllm_attn_plugin.checks.case import shuffled_pages
from vllm_attn_plugin.visibility.rule import Visibility


class Pages(NamedTuple):
    table: torch.Tensor
    slots: torch.Tensor  # of each packed key
    blocks: int  # in the cache

    @classmethod
    def of(cls, batch: Sequence[Visibility], block_size: int, blocks: int | None) -> "Pages":
        """In shuffled order. Given a larger cache of `blocks`, they are spread up to its last."""
        table, slots, needed = shuffled_pages([rule.key_len for rule in batch], block_size)
        if blocks is None or not 1 < needed < blocks:
            return cls(table, slots, needed)
        spread = torch.arange(needed) * (blocks - 1) // (needed - 1)
        return cls(spread[table].int(), spread[slots // block_size] * block_size + slots % block_size, blocks)
