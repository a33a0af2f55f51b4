"""The arguments that steer Intel's dispatcher to a kernel which it has."""

from typing import Any

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.xpu.inventory import Mask, has_decode, prefill_for
from vllm_attn_plugin.visibility.batch import Ints
from vllm_attn_plugin.visibility.pieces import CAUSAL, FULL, Band
from vllm_attn_plugin.visibility.rule import MAX_LENGTH

_NO_WINDOW = (-1, -1)


def mask_of(band: Band) -> Mask:
    return {FULL: Mask.FULL, CAUSAL: Mask.CAUSAL}.get(band, Mask.WINDOW)


def needs_single_rows(layer: LayerShape, band: Band) -> bool:
    """Whether no prefill kernel has this band, so that each token must be a decode sequence of its own."""
    return prefill_for(layer, mask_of(band)) is None


def steer(layer: LayerShape, band: Band, query_lens: Ints, prefill_only: bool = False) -> dict[str, Any]:
    """The options of a call whose sequences have these lengths."""
    longest = int(query_lens.max())
    if longest == 1 and has_decode(layer, windowed=band.left is not None):
        return {
            "max_seqlen_q": 1,
            "window_size": _NO_WINDOW if band.left is None else _edges(Band(band.left, 0)),
        }
    windowed = prefill_for(layer, mask_of(band)) is Mask.WINDOW
    decodes = not prefill_only and has_decode(layer, windowed)
    return {
        "causal": band.right == 0,
        "window_size": _edges(band) if windowed else _NO_WINDOW,
        "is_mix_batch": decodes and bool((query_lens == 1).any()),
        # Unless this is overstated, short equal sequences go to the decode kernel, compiled or not.
        "max_seqlen_q": longest if decodes else longest + 1,
    }


def _edges(band: Band) -> tuple[int, ...]:
    # Intel reads -1 as `max_seqlen_k`, which is too near for a sequence with more rows than keys.
    return tuple(MAX_LENGTH if edge is None else min(edge, MAX_LENGTH) for edge in band)
