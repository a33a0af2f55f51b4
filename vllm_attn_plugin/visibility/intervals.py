"""The lowering for kernels of our own: each row sees a prefix and one interval of keys."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_attn_plugin.visibility.batch import HostBatch, Ints, ranges


@dataclass(frozen=True)
class Intervals:
    """Row `r` of the packed query sees keys `[0, prefix_end[r])` and `[lo[r], hi[r])`.

    Within a sequence no bound ever decreases, and neighbouring rows' intervals touch or overlap.
    So a run of rows sees exactly the keys from its first row's `lo` to its last row's `hi`.
    """

    sequence: Ints
    position: Ints
    prefix_end: Ints
    lo: Ints
    hi: Ints


def to_intervals(batch: HostBatch) -> Intervals:
    counts = batch.query_lens
    window = batch.window.repeat(counts)
    position = ranges(batch.key_lens - counts, counts)
    reach = np.where(batch.causal.repeat(counts), np.maximum(position + 1, 0), batch.key_lens.repeat(counts))
    lo = np.maximum(position - window + 1, 0)
    hi = np.clip(position + window, 0, reach)
    span_lo, span_hi = span_bounds(batch)
    return Intervals(
        sequence=np.arange(len(batch)).repeat(counts),
        position=position,
        prefix_end=np.minimum(batch.prefix.repeat(counts), reach),
        lo=np.minimum(lo, span_lo),
        hi=np.maximum(hi, span_hi),
    )


def span_bounds(batch: HostBatch) -> NDArray[np.int32]:
    """`[2, rows]`: the `lo` and the `hi` to which each row's span widens its interval."""
    sequence, start, end = batch.spans.T
    first_position = (batch.key_lens - batch.query_lens)[sequence, None]
    rows = batch.query_starts[sequence, None] + np.maximum(batch.spans[:, 1:] - first_position, 0)
    # The rows fall into runs: a gap, a span, a gap, and so on.
    edges = np.concatenate(([0], rows.ravel(), [batch.num_rows]))
    # An engine's spans may share a token, which goes to the later one.
    edges = np.minimum.accumulate(edges[::-1])[::-1]
    bounds = np.zeros((2, len(edges) - 1), np.int32)
    bounds[0, ::2] = np.iinfo(np.int32).max
    bounds[:, 1::2] = np.where(batch.clamp_spans[sequence], end, start), end
    return bounds.repeat(edges[1:] - edges[:-1], axis=1)
