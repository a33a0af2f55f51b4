"""What torch-npu's operators take in the TND layout, and the splitting of calls that would exceed it."""

from collections.abc import Iterator

import numpy as np
import torch

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.batch import Ints, starts_of
from vllm_attn_plugin.visibility.pieces import Band, Pieces

HALF = (torch.float16, torch.bfloat16)
MAX_HEADS = 256
MAX_HEAD_SIZE = 768
# The one pair of unequal key and value sizes that the inference operator takes.
UNEQUAL_SIZES = (192, 128)
MAX_TOKENS = 1_000_000  # query rows in one call, and likewise packed keys
MAX_INFERENCE_SEQUENCES = 4096
MAX_TRAINING_SEQUENCES = 1024
BLOCK_SIZE = 128
BLOCK_SIZES = (128, 256, 384, 512)


def suits_inference(layer: LayerShape) -> bool:
    """Whether the inference operator takes this layer's dtype and heads."""
    return (
        layer.dtype in HALF
        and layer.head_size % 16 == 0
        and layer.head_size <= 256
        and (layer.value_size == layer.head_size or (layer.head_size, layer.value_size) == UNEQUAL_SIZES)
        and layer.group <= 64
        and layer.num_kv_heads * layer.head_size <= 65535
    )


def reads_pages(layer: LayerShape) -> bool:
    return layer.block_size in BLOCK_SIZES and suits_inference(layer)


def takes_strides(layer: LayerShape) -> bool:
    """Whether this layer's call allows a stride between blocks. Only the plain `InferenceCall` does."""
    return suits_inference(layer) and not (layer.softcap or layer.alibi)


def has_dense_blocks(*caches: torch.Tensor) -> bool:
    """Whether the operators can use these caches in place: they allow a stride on the block axis alone."""
    return all(cache[:1].is_contiguous() for cache in caches)


def split(pieces: Pieces, max_sequences: int, key_starts: Ints | None = None) -> Iterator[Pieces]:
    """`pieces` in as few calls as the limits allow.

    For packed keys, `key_starts` holds each sequence's first row, and a call's keys must be one slice.
    """
    tokens, breaks = pieces.query_lens, np.zeros(0, np.int64)
    if key_starts is not None:
        tokens, starts = np.maximum(tokens, pieces.key_lens), key_starts[pieces.sequence]
        breaks = 1 + np.flatnonzero(starts[1:] != (starts + pieces.key_lens)[:-1])
    before, first = starts_of(tokens), 0
    for stop in (*breaks.tolist(), len(pieces)):
        while first < stop:
            fitting = int(np.searchsorted(before, before[first] + MAX_TOKENS, "right")) - 1
            end = min(stop, first + max_sequences, fitting)
            if end == first:
                end += 1
                yield from _split_rows(pieces[first:end])
            else:
                yield pieces[first:end]
            first = end


def _split_rows(piece: Pieces) -> Iterator[Pieces]:
    """Split one piece that has too many rows for a call."""
    rows, (left, right) = int(piece.query_lens[0]), piece.band
    for start in range(0, rows, MAX_TOKENS):
        later = max(rows - start - MAX_TOKENS, 0)
        # Bands are measured from the bottom-right corner, which moves if a cut drops fewer keys than rows.
        unseen = 0 if right is None else max(later - right, 0)
        shift = later - unseen
        band = Band(None if left is None else left + shift, None if right is None else right - shift)
        count = piece.query_lens - start - later
        yield Pieces(band, piece.sequence, piece.first_row + start, count, piece.key_lens - unseen)
