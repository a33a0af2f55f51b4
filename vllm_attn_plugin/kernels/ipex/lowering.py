"""From a batch to a few calls of IPEX's operator."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.kernels.lowering import Lowering, NoKeys, Operands, Rearranged
from vllm_attn_plugin.kernels.piecewise import (
    PieceCalls,
    ScratchPages,
    block_rows,
    parts_of,
    with_positive_scale,
)
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import HostBatch, starts_of
from vllm_attn_plugin.visibility.pieces import Pieces, to_pieces

SCRATCH_BLOCK_SIZE = 64


def lower(batch: HostBatch, device: torch.device, block_table: torch.Tensor | None) -> Lowering:
    if not (groups := to_pieces(batch)):
        return NoKeys()
    if block_table is not None:
        return PagedPieces(batch, groups, block_table)
    pages = ScratchPages.of(batch, SCRATCH_BLOCK_SIZE, device)
    return Rearranged(pages, PagedPieces(batch, groups, pages.block_table))


@dataclass(frozen=True, eq=False)
class PagedPieces(Lowering):
    """Runs pieces over a paged cache. Each run builds its calls, as their tables depend on the cache."""

    batch: HostBatch
    groups: list[Pieces]
    block_table: torch.Tensor

    def run(self, operands: Operands) -> None:
        key, value = operands.key.transpose(1, 2), operands.value.transpose(1, 2)
        # IPEX may follow entries that no row sees, and those may name freed blocks.
        table = self.block_table[:, : -(-int(self.batch.key_lens.max()) // key.shape[2])].clamp(
            0, len(key) - 1
        )
        # IPEX ignores strides, so from any other layout the blocks in use are copied.
        if not (key.is_contiguous() and value.is_contiguous()):
            used, table = table.unique(return_inverse=True)
            key, value = key[used].contiguous(), value[used].contiguous()
        calls = [
            (pieces[part], IpexCall(pieces[part], table))
            for pieces in self.groups
            for part in parts_of(len(pieces), self.batch.num_rows, table)
        ]
        PieceCalls.of(self.batch, calls, key.device).run(operands._replace(key=key, value=value))


class IpexCall(NamedTuple):
    pieces: Pieces
    block_table: torch.Tensor  # the batch's

    def attend(self, operands: Operands) -> torch.Tensor:
        if self.pieces.band.left == 0:
            return _attend_from_self(self.pieces, self.block_table, operands)
        return _attend(self.pieces, block_rows(self.block_table, self.pieces), operands)


def _attend(pieces: Pieces, table: torch.Tensor, operands: Operands) -> torch.Tensor:
    from intel_extension_for_pytorch.llm.modules import PagedAttention

    query, key, value, out, scoring = operands
    query, scale = with_positive_scale(query, scoring.scale)
    if not out.is_contiguous():
        out = query.new_empty(query.shape)
    left, right = pieces.band
    PagedAttention.flash_attn_varlen_func(
        out,
        query.contiguous(),
        key,
        value,
        to_device(starts_of(pieces.query_lens), query.device),
        to_device(starts_of(pieces.key_lens), query.device),
        int(pieces.query_lens.max()),
        int(pieces.key_lens.max()),
        scale,
        right == 0,  # causal
        table.int(),
        None,  # ALiBi
        window_size_left=left or -1,
        window_size_right=right or -1,
        softcap=scoring.softcap or -1.0,
    )
    return out


def _attend_from_self(pieces: Pieces, table: torch.Tensor, operands: Operands) -> torch.Tensor:
    """Attend where no row sees a key before its own, as under a window of one token.

    IPEX would read that left edge of 0 as no window. So each row lists its keys, as blocks of one key.
    """
    rows, position = pieces.single_rows(), pieces.positions
    ends = rows.key_lens
    keys = np.minimum(position[:, None] + np.arange((ends - position).max()), ends[:, None] - 1)
    block_size = operands.key.shape[2]
    blocks = table.numpy()[rows.sequence[:, None], keys // block_size].astype(np.int64)
    slots = blocks * block_size + keys % block_size
    used, table = torch.from_numpy(slots).unique(return_inverse=True)
    key, value = (
        cache[used // block_size, :, used % block_size, None].contiguous()
        for cache in (operands.key, operands.value)
    )
    return _attend(replace(rows, key_lens=ends - position), table, operands._replace(key=key, value=value))
