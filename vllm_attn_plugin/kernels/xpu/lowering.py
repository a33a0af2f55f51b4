"""From a batch to a few calls of Intel's operator."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vllm_attn_plugin.kernels.lowering import Lowering, Operands, Rearranged
from vllm_attn_plugin.kernels.piecewise import PieceCall, PieceCalls, ScratchPages, block_rows, parts_of
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.kernels.xpu.direct import DirectCalls, is_plain
from vllm_attn_plugin.kernels.xpu.dispatch import mask_of, needs_single_rows, steer
from vllm_attn_plugin.kernels.xpu.inventory import Mask, has_decode, has_prefill, prefill_for
from vllm_attn_plugin.kernels.xpu.one_launch import can_launch_once
from vllm_attn_plugin.kernels.xpu.operators import GatheringCall, VarlenCall
from vllm_attn_plugin.visibility.batch import HostBatch, starts_of
from vllm_attn_plugin.visibility.device_batch import Batch, DeviceBatch
from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.pieces import Pieces, to_pieces

# The block size for which Intel compiles the most kernels.
SCRATCH_BLOCK_SIZE = 64


def missing_kernel(layer: LayerShape, features: Features) -> str | None:
    """Names a kernel that `lower` might need for `features` and that Intel did not compile, if any."""
    needed = {
        Mask.WINDOW: Feature.WINDOW in features,
        Mask.CAUSAL: Feature.CAUSAL in features,
        Mask.FULL: Feature.BIDIRECTIONAL in features or Feature.SPANS in features,
    }
    masks = [mask for mask, is_needed in needed.items() if is_needed]
    if masks == [Mask.FULL] and has_prefill(layer, Mask.FULL):
        return None
    paged = layer if layer.paged else replace(layer, block_size=SCRATCH_BLOCK_SIZE)
    for mask in masks:
        if prefill_for(paged, mask) or (mask is Mask.FULL and has_decode(paged, windowed=False)):
            continue
        shape = f"head size {layer.head_size}"
        if Feature.SINKS in features:
            shape += " with sinks"
        elif mask is Mask.FULL:
            shape += f" with {layer.group} query heads per KV head and blocks of {paged.block_size}"
        return f"Intel compiled no {mask.value} kernel for {shape}"
    return None


def lower(batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
    if isinstance(batch, DeviceBatch):
        if block_table is not None and is_plain(batch):
            has_flags = isinstance(batch.causal, torch.Tensor)
            one_launch = has_flags and can_launch_once(layer, windowed=batch.window is not None)
            return DirectCalls.of(batch, layer, block_table, one_launch)
        if isinstance(batch.causal, torch.Tensor):
            causal, both_ways = (
                lower(replace(batch, causal=flag), layer, block_table) for flag in (True, False)
            )
            sequence = to_device(np.arange(len(batch)).repeat(batch.query_lens), layer.device)
            return UnderEitherFlag(causal, both_ways, batch.causal, sequence)
    batch = batch.to_host()
    groups = to_pieces(batch)
    if block_table is not None:
        return _paged(batch, groups, layer, block_table)
    if all(_fits_packed(batch, pieces, layer) for pieces in groups):
        calls = [(pieces, _packed_call(batch, pieces, layer)) for pieces in groups]
        return PieceCalls.of(batch, calls, layer.device)
    pages = ScratchPages.of(batch, SCRATCH_BLOCK_SIZE, layer.device)
    return Rearranged(
        pages, _paged(batch, groups, replace(layer, block_size=SCRATCH_BLOCK_SIZE), pages.block_table)
    )


def _paged(batch: HostBatch, groups: list[Pieces], layer: LayerShape, block_table: torch.Tensor) -> Lowering:
    assert layer.block_size is not None
    block_table = block_table[:, : -(-int(batch.key_lens.max()) // layer.block_size)]
    calls: list[tuple[Pieces, PieceCall]] = []
    for pieces in groups:
        if needs_single_rows(layer, pieces.band):
            pieces = pieces.single_rows()
        parts = [pieces[part] for part in parts_of(len(pieces), batch.num_rows, block_table)]
        for part in parts:
            options: dict[str, Any] = steer(layer, part.band, part.query_lens) | {
                "cu_seqlens_q": to_device(starts_of(part.query_lens), layer.device),
                "seqused_k": to_device(part.key_lens, layer.device),
                "max_seqlen_k": int(part.key_lens.max()),
            }
            if len(pieces) > len(batch) and options["max_seqlen_q"] > 1:
                options["max_seqlen_q"] += 1  # or Intel's wrapper copies short pieces' tables for each row
            if len(parts) == 1:  # all layers can share a table that is small enough to keep
                calls.append((part, VarlenCall(options | {"block_table": block_rows(block_table, part)})))
            else:
                calls.append(
                    (part, GatheringCall(options, block_table, to_device(part.sequence, layer.device)))
                )
    return PieceCalls.of(batch, calls, layer.device)


def _fits_packed(batch: HostBatch, pieces: Pieces, layer: LayerShape) -> bool:
    """Whether a packed call can run `pieces`: each sequence must be one piece, over all of its keys."""
    whole = (pieces.key_lens == batch.key_lens[pieces.sequence]).all() and np.diff(pieces.sequence).all()
    return bool(whole) and has_prefill(layer, mask_of(pieces.band))


def _packed_call(batch: HostBatch, pieces: Pieces, layer: LayerShape) -> PieceCall:
    # The other sequences stay in the call with no rows, so that it steps over their keys.
    query_lens = np.zeros_like(batch.query_lens)
    query_lens[pieces.sequence] = pieces.query_lens
    options = {
        "cu_seqlens_q": to_device(starts_of(query_lens), layer.device),
        "cu_seqlens_k": to_device(batch.key_starts, layer.device),
        "max_seqlen_q": int(query_lens.max()),
        "max_seqlen_k": int(batch.key_lens.max()),
    }
    return VarlenCall(options | {"causal": pieces.band.right == 0})


@dataclass(frozen=True, eq=False)
class UnderEitherFlag(Lowering):
    """Runs the batch as causal and as bidirectional, and picks each row by its sequence's flag.

    Pieces depend on the flags, which only the device knows.
    """

    causal: Lowering
    both_ways: Lowering
    flags: torch.Tensor
    sequence_of_rows: torch.Tensor

    def run(self, operands: Operands) -> None:
        out, around = operands.out, torch.empty_like(operands.out)
        self.causal.run(operands)
        self.both_ways.run(operands._replace(out=around))
        torch.where(
            self.flags.index_select(0, self.sequence_of_rows)[:, None, None] != 0, out, around, out=out
        )
