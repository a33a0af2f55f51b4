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
    sequence = np.repeat(np.arange(len(batch)), batch.query_lens)
    position = ranges(batch.key_lens - batch.query_lens, batch.query_lens)
    window = batch.window[sequence]
    reach = np.where(batch.causal[sequence], np.maximum(position + 1, 0), batch.key_lens[sequence])
    lo = np.maximum(position - window + 1, 0)
    hi = np.clip(position + window, 0, reach)
    span_lo, span_hi = span_bounds(batch)
    return Intervals(
        sequence=sequence,
        position=position,
        prefix_end=np.minimum(batch.prefix[sequence], reach),
        lo=np.minimum(lo, span_lo),
        hi=np.maximum(hi, span_hi),
    )


def span_bounds(batch: HostBatch) -> NDArray[np.int32]:
    """`[2, rows]`: how far down a row's span takes its `lo`, and how far up its `hi`."""
    bounds = np.zeros((2, batch.num_rows), np.int32)
    bounds[0] = np.iinfo(np.int32).max
    sequence, start, end = batch.spans.T
    first_position = (batch.key_lens - batch.query_lens)[sequence]
    first_queried = np.maximum(start, first_position)
    counts = np.maximum(end - first_queried, 0)
    rows = ranges(batch.query_starts[sequence] + first_queried - first_position, counts)
    bounds[0, rows] = np.repeat(np.where(batch.clamp_spans[sequence], end, start), counts)
    bounds[1, rows] = np.repeat(end, counts)
    return bounds
