"""Short pieces as one sequence for each row, for the operators that decode."""

import numpy as np

from vllm_attn_plugin.visibility.batch import Ints, ranges
from vllm_attn_plugin.visibility.pieces import CAUSAL, FULL, Pieces

# A token and its drafts. vllm-ascend's own limit is the same.
MAX_DECODE_ROWS = 16


def short_and_long(pieces: Pieces) -> tuple[Pieces, Pieces]:
    """The pieces that decode without a window, and the rest. Either may be empty."""
    is_short = (pieces.query_lens <= MAX_DECODE_ROWS) & (pieces.band in (CAUSAL, FULL))
    columns = (pieces.sequence, pieces.first_row, pieces.query_lens, pieces.key_lens)
    short, long = (Pieces(pieces.band, *(each[kept] for each in columns)) for kept in (is_short, ~is_short))
    return short, long


def positions(pieces: Pieces) -> Ints:
    """Of each row, among its piece's keys."""
    return ranges(pieces.key_lens - pieces.query_lens, pieces.query_lens)


def single_rows(pieces: Pieces) -> Pieces:
    """Each row as a piece that has just the keys which it sees, and so needs no mask."""
    counts = pieces.query_lens
    key_lens = positions(pieces) + 1 if pieces.band == CAUSAL else pieces.key_lens.repeat(counts)
    return Pieces(FULL, pieces.sequence.repeat(counts), pieces.rows, np.ones_like(key_lens), key_lens)
