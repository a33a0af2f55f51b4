"""One call of latent attention, as either kernel takes it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class Listed(NamedTuple):
    """Each row sees the first `lengths[row]` of its `slots`. One outside the cache, like -1, is padding."""

    cache: torch.Tensor
    slots: torch.Tensor  # `[rows, most]`, int32
    lengths: torch.Tensor | None = None  # by default, all


class Paged(NamedTuple):
    """Each row sees the first `lengths[row]` tokens of the sequence `sequences[row]`."""

    cache: torch.Tensor
    block_table: torch.Tensor
    lengths: torch.Tensor
    sequences: torch.Tensor


@dataclass(frozen=True, eq=False)
class LatentCall:
    """The result is `[rows, heads, value_size]`. A row that sees nothing gives zeros."""

    # `[rows, heads, width]`, or else the channels that are values and then the others
    query: torch.Tensor | tuple[torch.Tensor, torch.Tensor]
    sources: tuple[Paged] | tuple[Listed] | tuple[Listed, Listed]  # two caches have one format
    scale: float
    value_size: int
    sinks: torch.Tensor | None = None
    cache_scale: float = 1.0  # by which a plain fp8 cache's vectors are multiplied

    @property
    def query_parts(self) -> tuple[torch.Tensor, ...]:
        return self.query if isinstance(self.query, tuple) else (self.query,)


def slots_of(positions: torch.Tensor, tables: torch.Tensor, block_size: int) -> torch.Tensor:
    """The slots of `[rows, most]` positions, given each row's block table. A position of -1 stays -1."""
    blocks = tables.gather(1, (positions.long() // block_size).clamp(0, tables.shape[1] - 1))
    return (blocks * block_size + positions % block_size).where(positions >= 0, -1).int()
