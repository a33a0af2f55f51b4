"""From a batch to a few calls of Intel's operator."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from vllm_attn_plugin.kernels.base import Run
from vllm_attn_plugin.kernels.layer import Layer, Scoring
from vllm_attn_plugin.kernels.piecewise import Call, ScratchPages, block_rows, run_pieces
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.kernels.xpu import operators
from vllm_attn_plugin.kernels.xpu.compiled import Mask, has_decode, has_prefill, prefill_for
from vllm_attn_plugin.kernels.xpu.dispatch import mask_of, needs_single_rows, steer
from vllm_attn_plugin.kernels.xpu.live import LiveRun, is_plain
from vllm_attn_plugin.visibility.batch import Batch, starts_of
from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.pieces import Pieces, to_pieces

# The block size for which Intel compiles the most kernels.
SCRATCH_BLOCK_SIZE = 64


def missing_kernel(layer: Layer, features: Features) -> str | None:
    """The kernel that `lower` might need for such a batch, and that Intel did not compile."""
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


def lower(batch: Batch, layer: Layer, block_table: torch.Tensor | None) -> Run:
    if block_table is not None and is_plain(batch):
        return LiveRun(batch, layer, block_table)
    if batch.live.causal is not None:
        return _under_either_flag(batch, batch.live.causal, layer, block_table)
    batch = batch.on_host()
    groups = to_pieces(batch)
    if block_table is not None:
        return _paged(batch, groups, layer, block_table)
    if all(_fits_packed(batch, pieces, layer) for pieces in groups):
        return run_pieces(
            batch, [(pieces, _packed_call(batch, pieces, layer)) for pieces in groups], layer.device
        )
    pages = ScratchPages(batch, SCRATCH_BLOCK_SIZE, layer.device)
    return pages.feeding(
        _paged(batch, groups, replace(layer, block_size=SCRATCH_BLOCK_SIZE), pages.block_table)
    )


def _paged(batch: Batch, groups: list[Pieces], layer: Layer, block_table: torch.Tensor) -> Run:
    assert layer.block_size is not None
    block_table = block_table[:, : -(-int(batch.key_lens.max()) // layer.block_size)]
    calls: list[tuple[Pieces, Call]] = []
    for pieces in groups:
        if needs_single_rows(layer, pieces.band):
            pieces = _single_rows(pieces)
        call = partial(
            operators.attend,
            cu_seqlens_q=to_device(starts_of(pieces.query_lens), layer.device),
            seqused_k=to_device(pieces.key_lens, layer.device),
            block_table=block_rows(block_table, pieces),
            max_seqlen_k=int(pieces.key_lens.max()),
            **steer(layer, pieces.band, pieces.query_lens),
        )
        calls.append((pieces, call))
    return run_pieces(batch, calls, layer.device)


def _single_rows(pieces: Pieces) -> Pieces:
    """Bidirectional pieces as one piece for each row, which the decode kernel takes."""
    sequence, key_lens = (column.repeat(pieces.query_lens) for column in (pieces.sequence, pieces.key_lens))
    return Pieces(pieces.band, sequence, pieces.rows, np.ones_like(sequence), key_lens)


def _fits_packed(batch: Batch, pieces: Pieces, layer: Layer) -> bool:
    """A packed call gives each sequence one piece, over all of its keys."""
    whole = (pieces.key_lens == batch.key_lens[pieces.sequence]).all() and np.diff(pieces.sequence).all()
    return bool(whole) and has_prefill(layer, mask_of(pieces.band))


def _packed_call(batch: Batch, pieces: Pieces, layer: Layer) -> Call:
    # The other sequences stay in the call with no rows, so that it steps over their keys.
    query_lens = np.zeros_like(batch.query_lens)
    query_lens[pieces.sequence] = pieces.query_lens
    return partial(
        operators.attend,
        cu_seqlens_q=to_device(starts_of(query_lens), layer.device),
        cu_seqlens_k=to_device(batch.key_starts, layer.device),
        max_seqlen_q=int(query_lens.max()),
        max_seqlen_k=int(batch.key_lens.max()),
        causal=pieces.band.right == 0,
    )


def _under_either_flag(
    batch: Batch, flags: torch.Tensor, layer: Layer, block_table: torch.Tensor | None
) -> Run:
    """Pieces depend on the flags, which only the device knows. So run both ways, and let it choose."""
    unflagged = replace(batch, live=replace(batch.live, causal=None))
    causal, both_ways = (
        lower(replace(unflagged, causal=np.full(len(batch), flag)), layer, block_table)
        for flag in (True, False)
    )
    sequence = to_device(np.arange(len(batch)).repeat(batch.query_lens), layer.device)

    def run(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor, scoring: Scoring
    ) -> None:
        around = torch.empty_like(out)
        causal(query, key, value, out, scoring)
        both_ways(query, key, value, around, scoring)
        torch.where(flags.index_select(0, sequence)[:, None, None] != 0, out, around, out=out)

    return run
