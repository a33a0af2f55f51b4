"""Which pieces are short enough for the operators that decode."""

from vllm_attn_plugin.visibility.pieces import CAUSAL, FULL, Pieces

# A token and its drafts. vllm-ascend's own limit is the same.
MAX_DECODE_ROWS = 16


def short_and_long(pieces: Pieces) -> tuple[Pieces, Pieces]:
    """The pieces that decode without a window, and the rest. Either may be empty."""
    is_short = (pieces.query_lens <= MAX_DECODE_ROWS) & (pieces.band in (CAUSAL, FULL))
    return pieces[is_short], pieces[~is_short]
