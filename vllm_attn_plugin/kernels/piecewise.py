"""What the vendors' kernels share: running a batch's pieces as a few varlen calls."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from vllm_attn_plugin.kernels.base import Run
from vllm_attn_plugin.kernels.layer import FP8_DTYPES, Scoring
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import Batch, ranges, starts_of
from vllm_attn_plugin.visibility.pieces import Pieces

# call(query, key, value, out, scoring) attends one call's rows. It returns `out` if it was given one
# and could write there, and otherwise a tensor of its own.
Call = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, Scoring], torch.Tensor]


def run_pieces(batch: Batch, calls: Iterable[tuple[Pieces, Call]], device: torch.device) -> Run:
    """Give each call its pieces' rows of the query, and put its result in their place."""
    steps: list[tuple[slice | torch.Tensor, Call]] = []
    covered = 0
    for pieces, call in calls:
        count, first = int(pieces.query_lens.sum()), int(pieces.first_row[0])
        adjacent = pieces.first_row[-1] + pieces.query_lens[-1] - first == count
        rows = slice(first, first + count) if adjacent else to_device(pieces.rows, device, torch.int64)
        steps.append((rows, call))
        covered += count
    has_blind_rows = covered < batch.num_rows

    def run(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor, scoring: Scoring
    ) -> None:
        if has_blind_rows:
            out.zero_()
        for rows, call in steps:
            if isinstance(rows, slice):
                target = out[rows]
                if (result := call(query[rows], key, value, target, scoring)) is not target:
                    target.copy_(result)
            else:
                _scatter(call(query.index_select(0, rows), key, value, None, scoring), rows, out)

    return run


def _scatter(result: torch.Tensor, rows: torch.Tensor, out: torch.Tensor) -> None:
    # torch moves one element at a time, so wide elements are several times faster.
    aligned = out.shape[-1] % 4 == 0 and out.storage_offset() % 4 == 0 and result.storage_offset() == 0
    if aligned and out.is_contiguous() and result.is_contiguous():
        result, out = result.view(torch.int64), out.view(torch.int64)
    out.index_copy_(0, rows, result)


def block_rows(block_table: torch.Tensor, pieces: Pieces) -> torch.Tensor:
    """One table row per piece. Pieces repeat their sequence's row, so no key is copied."""
    return block_table.index_select(0, to_device(pieces.sequence, block_table.device))


def with_positive_scale(query: torch.Tensor, scale: float) -> tuple[torch.Tensor, float]:
    """The same scores. Flash kernels scale after they mask, so any other scale would undo the mask."""
    if scale > 0:
        return query, scale
    return (-query, -scale) if scale < 0 else (torch.zeros_like(query), 1.0)


class ScratchPages:
    """Pages for packed keys. Pieces overlap in their keys, which vendors' packed calls cannot express."""

    def __init__(self, batch: Batch, block_size: int, device: torch.device) -> None:
        blocks = -(-batch.key_lens // block_size)
        first_block = starts_of(blocks)
        self._shape = (int(first_block[-1]), block_size)
        self._slots = to_device(ranges(first_block[:-1] * block_size, batch.key_lens), device, torch.int64)
        column = np.arange(blocks.max())
        table = np.where(column < blocks[:, None], first_block[:-1, None] + column, 0)
        self.block_table = to_device(table, device)

    def fill(self, packed: torch.Tensor) -> torch.Tensor:
        """`packed` as `[blocks, block_size, kv_heads, head_size]`, with zeros in the unused slots."""
        pages = packed.new_zeros(*self._shape, *packed.shape[1:])
        bits = torch.uint8 if packed.dtype in FP8_DTYPES else packed.dtype  # not every device indexes fp8
        pages.flatten(0, 1).view(bits)[self._slots] = packed.view(bits)
        return pages

    def feeding(self, run: Run) -> Run:
        """`run`, which reads these pages, as a run that takes packed keys."""
        return lambda query, key, value, out, scoring: run(
            query, self.fill(key), self.fill(value), out, scoring
        )
