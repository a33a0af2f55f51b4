"""Which operator runs a batch's pieces, and where it reads their keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from vllm_attn_plugin.kernels.ascend import contract, large_heads
from vllm_attn_plugin.kernels.ascend.alibi import bias_calls
from vllm_attn_plugin.kernels.ascend.large_heads import LargeHeadCall
from vllm_attn_plugin.kernels.ascend.operators import InferenceCall, TrainingCall
from vllm_attn_plugin.kernels.ascend.packing import PackedKeys
from vllm_attn_plugin.kernels.ascend.pages import Pages, block_step
from vllm_attn_plugin.kernels.ascend.rows import short_and_long
from vllm_attn_plugin.kernels.ascend.softcap import CappedCall
from vllm_attn_plugin.kernels.lowering import Lowering, NoKeys, Operands, Rearranged
from vllm_attn_plugin.kernels.piecewise import PieceCall, PieceCalls, ScratchPages, block_rows
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.pieces import Pieces, to_pieces


def lower(batch: HostBatch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
    if not (groups := to_pieces(batch)):
        return NoKeys()
    if block_table is not None:
        source = (batch, groups, layer, block_table)
        if contract.reads_pages(layer):
            return InPlaceIfDense(_over_pages(*source), source, contract.takes_strides(layer))
        if large_heads.suits(layer) and (in_place := _decoding_large_heads(*source)):
            return InPlaceIfDense(in_place, source, takes_strides=False)
    return _over_packed_keys(batch, groups, layer, block_table)


@dataclass(frozen=True, eq=False)
class InPlaceIfDense(Lowering):
    """Runs `in_place` if the operator can read the layer's cache, or else copies the keys first.

    Only the tensors' strides can tell, so the choice is made in each run.
    """

    in_place: Lowering
    source: tuple[HostBatch, list[Pieces], LayerShape, torch.Tensor] = field(repr=False)
    takes_strides: bool  # on the block axis

    @cached_property
    def copying(self) -> Lowering:
        return _over_packed_keys(*self.source)

    def run(self, operands: Operands) -> None:
        caches, layer = (operands.key, operands.value), self.source[2]
        is_readable = contract.has_dense_blocks(*caches) if self.takes_strides else block_step(*caches, layer)
        (self.in_place if is_readable else self.copying).run(operands)


@dataclass(frozen=True, eq=False)
class Joined(Lowering):
    """Runs `first`, which zeroes the rows that are not its own, then `second`, which fills some of them."""

    first: Lowering
    second: PieceCalls

    def run(self, operands: Operands) -> None:
        self.first.run(operands)
        self.second.run(operands)


def _over_pages(
    batch: HostBatch, groups: list[Pieces], layer: LayerShape, block_table: torch.Tensor
) -> Lowering:
    calls = [call for pieces in groups for call in _paged_calls(pieces, layer, block_table)]
    return PieceCalls.of(batch, calls, layer.device)


def _paged_calls(
    pieces: Pieces, layer: LayerShape, table: torch.Tensor
) -> Iterator[tuple[Pieces, PieceCall]]:
    if layer.alibi:
        yield from bias_calls(pieces, layer, table)
        return
    for part in contract.split(pieces, contract.MAX_INFERENCE_SEQUENCES):
        if layer.softcap:
            yield part, CappedCall.of(part, layer, table)
        else:
            yield part, InferenceCall.of(part, layer, block_rows(table, part).contiguous())


def _decoding_large_heads(
    batch: HostBatch, groups: list[Pieces], layer: LayerShape, block_table: torch.Tensor
) -> Lowering | None:
    """Decode in place on ATB's operator, and copy only the prefills' keys. None if no sequence decodes."""
    short, long = zip(*map(short_and_long, groups), strict=True)
    calls = [
        (part, LargeHeadCall(Pages.of(block_table, part, layer), LargeHeadCall.lengths_of(part.key_lens)))
        for pieces in filter(len, short)
        for part in contract.split(pieces.single_rows(), contract.MAX_INFERENCE_SEQUENCES)
    ]
    if not calls:
        return None
    decoding = PieceCalls.of(batch, calls, layer.device)
    if not (prefilling := list(filter(len, long))):
        return decoding
    prompts = _over_packed_keys(batch, prefilling, layer, block_table)
    return Joined(prompts, replace(decoding, has_blind_rows=False))


def _over_packed_keys(
    batch: HostBatch, groups: list[Pieces], layer: LayerShape, block_table: torch.Tensor | None
) -> Lowering:
    overlapping = np.bincount(np.concatenate([pieces.sequence for pieces in groups])).max() > 1
    too_long = batch.key_lens.max() > contract.MAX_TOKENS
    wants_pages = overlapping or too_long or layer.softcap or layer.alibi
    keys = PackedKeys(batch, groups, layer, block_table, by_band=not wants_pages)
    if wants_pages and contract.suits_inference(layer):
        pages = ScratchPages.of(replace(batch, key_lens=keys.lengths), contract.BLOCK_SIZE, layer.device)
        paged = replace(layer, block_size=contract.BLOCK_SIZE)
        return Rearranged(keys, Rearranged(pages, _over_pages(batch, keys.groups, paged, pages.block_table)))
    if (longest := keys.lengths.max()) > contract.MAX_TOKENS:
        raise ValueError(
            f"For this dtype and head size, the ascend kernel takes {contract.MAX_TOKENS} keys in a "
            f"sequence, not {longest}. Use the torch kernel."
        )
    return Rearranged(keys, PieceCalls.of(batch, _packed_calls(keys, layer), layer.device))


def _packed_calls(keys: PackedKeys, layer: LayerShape) -> Iterator[tuple[Pieces, PieceCall]]:
    """The calls over packed keys. Pieces whose keys overlap get a call each, which avoids a copy."""
    inference = contract.suits_inference(layer)
    most = contract.MAX_INFERENCE_SEQUENCES if inference else contract.MAX_TRAINING_SEQUENCES
    for pieces in keys.groups:
        for part in contract.split(pieces, most, keys.starts):
            start = int(keys.starts[part.sequence[0]])
            rows = slice(start, start + int(part.key_lens.sum()))
            yield part, (InferenceCall if inference else TrainingCall).of(part, layer, rows)
