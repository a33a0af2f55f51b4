"""Which operator runs a batch's pieces, and where it reads their keys."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from vllm_attn_plugin.kernels.ascend import limits
from vllm_attn_plugin.kernels.ascend.operators import InferenceCall, TrainingCall
from vllm_attn_plugin.kernels.ascend.packing import PackedKeys
from vllm_attn_plugin.kernels.base import Run
from vllm_attn_plugin.kernels.layer import Layer, Scoring
from vllm_attn_plugin.kernels.piecewise import Call, ScratchPages, block_rows, run_pieces
from vllm_attn_plugin.visibility.batch import Batch
from vllm_attn_plugin.visibility.pieces import Pieces, to_pieces


def lower(batch: Batch, layer: Layer, block_table: torch.Tensor | None) -> Run:
    """Lower a batch whose host arrays are exact."""
    if not (groups := to_pieces(batch)):
        return run_pieces(batch, (), layer.device)
    if block_table is None or layer.block_size not in limits.BLOCK_SIZES or not limits.suits_inference(layer):
        return _over_packed_keys(batch, groups, layer, block_table)
    in_place = _over_pages(batch, groups, layer, block_table)
    copying = cache(partial(_over_packed_keys, batch, groups, layer, block_table))

    def run(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor, scoring: Scoring
    ) -> None:
        (in_place if limits.has_dense_blocks(key, value) else copying())(query, key, value, out, scoring)

    return run


def _over_pages(batch: Batch, groups: list[Pieces], layer: Layer, block_table: torch.Tensor) -> Run:
    calls = [
        (part, InferenceCall(part, layer, block_rows(block_table, part).contiguous()))
        for pieces in groups
        for part in limits.split(pieces, limits.MAX_INFERENCE_SEQUENCES)
    ]
    return run_pieces(batch, calls, layer.device)


def _over_packed_keys(
    batch: Batch, groups: list[Pieces], layer: Layer, block_table: torch.Tensor | None
) -> Run:
    overlapping = np.bincount(np.concatenate([pieces.sequence for pieces in groups])).max() > 1
    too_long = batch.key_lens.max() > limits.MAX_TOKENS
    keys = PackedKeys(batch, groups, layer, block_table, by_band=not (overlapping or too_long))
    if (overlapping or too_long) and limits.suits_inference(layer):
        pages = ScratchPages(replace(batch, key_lens=keys.lengths), limits.BLOCK_SIZE, layer.device)
        return keys.feeding(pages.feeding(_over_pages(batch, keys.groups, layer, pages.block_table)))
    if (longest := keys.lengths.max()) > limits.MAX_TOKENS:
        raise ValueError(
            f"For this dtype and head size, the ascend kernel takes {limits.MAX_TOKENS} keys in a sequence, "
            f"not {longest}. Use the torch kernel."
        )
    return keys.feeding(run_pieces(batch, _packed_calls(keys, layer), layer.device))


def _packed_calls(keys: PackedKeys, layer: Layer) -> Iterator[tuple[Pieces, Call]]:
    """Pieces of one sequence overlap in their keys, so each gets a call of its own, and no copy."""
    inference = limits.suits_inference(layer)
    most = limits.MAX_INFERENCE_SEQUENCES if inference else limits.MAX_TRAINING_SEQUENCES
    for pieces in keys.groups:
        for part in limits.split(pieces, most, keys.starts):
            start = int(keys.starts[part.sequence[0]])
            rows = slice(start, start + int(part.key_lens.sum()))
            yield part, InferenceCall(part, layer, rows) if inference else TrainingCall(part, layer, rows)
