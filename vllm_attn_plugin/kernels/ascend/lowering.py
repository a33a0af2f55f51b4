"""Which operator runs a batch's pieces, and where it reads their keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from vllm_attn_plugin.kernels.ascend import limits
from vllm_attn_plugin.kernels.ascend.operators import InferenceCall, TrainingCall
from vllm_attn_plugin.kernels.ascend.packing import PackedKeys
from vllm_attn_plugin.kernels.lowering import Lowering, NoKeys, Operands, Rearranged
from vllm_attn_plugin.kernels.piecewise import Call, PieceCalls, ScratchPages, block_rows
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.pieces import Pieces, to_pieces


def lower(batch: HostBatch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
    if not (groups := to_pieces(batch)):
        return NoKeys()
    if block_table is None or layer.block_size not in limits.BLOCK_SIZES or not limits.suits_inference(layer):
        return _over_packed_keys(batch, groups, layer, block_table)
    return InPlaceIfDense(_over_pages(batch, groups, layer, block_table), (batch, groups, layer, block_table))


@dataclass(frozen=True, eq=False)
class InPlaceIfDense(Lowering):
    """Only the layer's tensors tell whether the operator can read its cache. If not, the keys are copied."""

    in_place: Lowering
    source: tuple[HostBatch, list[Pieces], LayerShape, torch.Tensor] = field(repr=False)

    @cached_property
    def copying(self) -> Lowering:
        return _over_packed_keys(*self.source)

    def run(self, operands: Operands) -> None:
        is_dense = limits.has_dense_blocks(operands.key, operands.value)
        (self.in_place if is_dense else self.copying).run(operands)


def _over_pages(
    batch: HostBatch, groups: list[Pieces], layer: LayerShape, block_table: torch.Tensor
) -> Lowering:
    calls = [
        (part, InferenceCall.of(part, layer, block_rows(block_table, part).contiguous()))
        for pieces in groups
        for part in limits.split(pieces, limits.MAX_INFERENCE_SEQUENCES)
    ]
    return PieceCalls.of(batch, calls, layer.device)


def _over_packed_keys(
    batch: HostBatch, groups: list[Pieces], layer: LayerShape, block_table: torch.Tensor | None
) -> Lowering:
    overlapping = np.bincount(np.concatenate([pieces.sequence for pieces in groups])).max() > 1
    too_long = batch.key_lens.max() > limits.MAX_TOKENS
    keys = PackedKeys(batch, groups, layer, block_table, by_band=not (overlapping or too_long))
    if (overlapping or too_long) and limits.suits_inference(layer):
        pages = ScratchPages.of(replace(batch, key_lens=keys.lengths), limits.BLOCK_SIZE, layer.device)
        return Rearranged(keys, Rearranged(pages, _over_pages(batch, keys.groups, layer, pages.block_table)))
    if (longest := keys.lengths.max()) > limits.MAX_TOKENS:
        raise ValueError(
            f"For this dtype and head size, the ascend kernel takes {limits.MAX_TOKENS} keys in a sequence, "
            f"not {longest}. Use the torch kernel."
        )
    return Rearranged(keys, PieceCalls.of(batch, _packed_calls(keys, layer), layer.device))


def _packed_calls(keys: PackedKeys, layer: LayerShape) -> Iterator[tuple[Pieces, Call]]:
    """Pieces of one sequence overlap in their keys, so each gets a call of its own, and no copy."""
    inference = limits.suits_inference(layer)
    most = limits.MAX_INFERENCE_SEQUENCES if inference else limits.MAX_TRAINING_SEQUENCES
    for pieces in keys.groups:
        for part in limits.split(pieces, most, keys.starts):
            start = int(keys.starts[part.sequence[0]])
            rows = slice(start, start + int(part.key_lens.sum()))
            yield part, (InferenceCall if inference else TrainingCall).of(part, layer, rows)
