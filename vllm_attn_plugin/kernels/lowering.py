"""What a kernel makes of a batch: data that every layer of one shape can run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from vllm_attn_plugin.kernels.shape import Scoring


class Operands(NamedTuple):
    """What one layer brings. The query and the output have one row for each row of the batch."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    out: torch.Tensor
    scoring: Scoring


class Lowering(ABC):
    @abstractmethod
    def run(self, operands: Operands) -> None:
        """Fill every row of `operands.out`. The operands are trusted to fit."""

    def with_table(self, block_table: torch.Tensor) -> "Lowering | None":
        """The same work over other pages, or None if that takes lowering the batch again."""
        return None


@dataclass(frozen=True)
class NoKeys(Lowering):
    """Zeroes the output, for a batch in which no row sees a key."""

    def run(self, operands: Operands) -> None:
        operands.out.zero_()


class KeyArrangement(Protocol):
    def arrange(self, source: torch.Tensor) -> torch.Tensor:
        """A layer's keys or values, in another order or layout."""


@dataclass(frozen=True, eq=False)
class Rearranged(Lowering):
    """Rearranges the keys and values as `inner` needs them, then runs `inner`."""

    keys: KeyArrangement
    inner: Lowering

    def run(self, operands: Operands) -> None:
        key, value = self.keys.arrange(operands.key), self.keys.arrange(operands.value)
        self.inner.run(operands._replace(key=key, value=value))
