"""What the vendors' kernels share: running a batch's pieces as a few varlen calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.shape import FP8_DTYPES
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import HostBatch, ranges, starts_of
from vllm_attn_plugin.visibility.pieces import Pieces

# One call's block table may always have this many entries, or this many for each row of the batch.
TABLE_ENTRIES, TABLE_ENTRIES_PER_ROW = 2**16, 32


class PieceCall(Protocol):
    """One call of a vendor's operator, with every argument that layers share."""

    def attend(self, operands: Operands) -> torch.Tensor:
        """The result: `operands.out` if the operator could write there, or else a tensor of its own."""


@dataclass(frozen=True, eq=False)
class PieceCalls(Lowering):
    """Gives each call its rows of the query, and puts its result in their place."""

    calls: list[tuple[slice | torch.Tensor, PieceCall]]
    has_blind_rows: bool

    @classmethod
    def of(
        cls, batch: HostBatch, calls: Iterable[tuple[Pieces, PieceCall]], device: torch.device
    ) -> "PieceCalls":
        placed: list[tuple[slice | torch.Tensor, PieceCall]] = []
        covered = 0
        for pieces, call in calls:
            count, first = int(pieces.query_lens.sum()), int(pieces.first_row[0])
            adjacent = pieces.first_row[-1] + pieces.query_lens[-1] - first == count
            rows = slice(first, first + count) if adjacent else to_device(pieces.rows, device, torch.int64)
            placed.append((rows, call))
            covered += count
        return cls(placed, has_blind_rows=covered < batch.num_rows)

    def run(self, operands: Operands) -> None:
        query, out = operands.query, operands.out
        if self.has_blind_rows:
            out.zero_()
        for rows, call in self.calls:
            if isinstance(rows, slice):
                target = out[rows]
                if (result := call.attend(operands._replace(query=query[rows], out=target))) is not target:
                    target.copy_(result)
            else:
                scratch = out.new_empty(len(rows), *out.shape[1:])
                _scatter(
                    call.attend(operands._replace(query=query.index_select(0, rows), out=scratch)), rows, out
                )


def _scatter(result: torch.Tensor, rows: torch.Tensor, out: torch.Tensor) -> None:
    # torch moves one element at a time, so wide elements are several times faster.
    aligned = out.shape[-1] % 4 == 0 and out.storage_offset() % 4 == 0 and result.storage_offset() == 0
    if aligned and out.is_contiguous() and result.is_contiguous():
        result, out = result.view(torch.int64), out.view(torch.int64)
    out.index_copy_(0, rows, result)


def block_rows(block_table: torch.Tensor, pieces: Pieces) -> torch.Tensor:
    """One table row per piece. Pieces repeat their sequence's row, so no key is copied."""
    return block_table.index_select(0, to_device(pieces.sequence, block_table.device))


def parts_of(count: int, rows: int, block_table: torch.Tensor) -> list[slice]:
    """Split `count` pieces into calls, so that each call's table grows with the batch, not its square."""
    entries = max(TABLE_ENTRIES, TABLE_ENTRIES_PER_ROW * rows, 4 * block_table.numel())
    step = entries // max(block_table.shape[1], 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def with_positive_scale(query: torch.Tensor, scale: float) -> tuple[torch.Tensor, float]:
    """A query and a positive scale that give the same scores.

    Flash kernels scale after they mask, so a zero or negative scale would undo the mask.
    """
    if scale > 0:
        return query, scale
    return (-query, -scale) if scale < 0 else (torch.zeros_like(query), 1.0)


@dataclass(frozen=True, eq=False)
class ScratchPages:
    """Pages for packed keys. Pieces overlap in their keys, which vendors' packed calls cannot express."""

    blocks: int
    block_size: int
    slots: torch.Tensor = field(repr=False)
    block_table: torch.Tensor = field(repr=False)

    @classmethod
    def of(cls, batch: HostBatch, block_size: int, device: torch.device) -> "ScratchPages":
        blocks = -(-batch.key_lens // block_size)
        first_block = starts_of(blocks)
        slots = to_device(ranges(first_block[:-1] * block_size, batch.key_lens), device, torch.int64)
        column = np.arange(blocks.max())
        table = np.where(column < blocks[:, None], first_block[:-1, None] + column, 0)
        return cls(int(first_block[-1]), block_size, slots, to_device(table, device))

    def arrange(self, source: torch.Tensor) -> torch.Tensor:
        """Packed rows as `[blocks, block_size, kv_heads, head_size]`, with zeros in the unused slots."""
        pages = source.new_zeros(self.blocks, self.block_size, *source.shape[1:])
        bits = torch.uint8 if source.dtype in FP8_DTYPES else source.dtype  # not every device indexes fp8
        pages.flatten(0, 1).view(bits)[self.slots] = source.view(bits)
        return pages
