"""Which keys each row of a `[samples, rows]` query sees, before any mask."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vllm_attn_plugin.visibility.batch import HostBatch, Ints, ranges
from vllm_attn_plugin.visibility.intervals import to_intervals
from vllm_attn_plugin.visibility.rule import Visibility

Rows = tuple[tuple[int, ...], ...]


class Rule(NamedTuple):
    """One call's shapes and metadata. Equal rules share their plans, so nothing is checked until `bounds`."""

    samples: int
    query_len: int
    key_len: int
    causal: bool
    spans: tuple[Rows, ...] | None = None  # each sample's (start, end); rows outside them are causal
    query_ranges: Rows | None = None  # (local_start, local_end, global_start)
    documents: Rows | None = None  # the cumulative query lengths, then the cumulative key lengths
    valid_keys: int | None = None  # the keys after these are padding

    @property
    def is_whole(self) -> bool:
        """Whether each sample is one sequence, whose rows end where its keys do."""
        in_place = self.query_ranges is None or np.array_equal(self._positions(), self._last_positions())
        return in_place and self.documents is None and self.valid_keys in (None, self.key_len)

    def batch(self, query_len: int) -> HostBatch:
        """Each sample as one sequence of `query_len` rows."""
        if self.spans is not None and len(self.spans) != self.samples:
            raise ValueError(
                f"full_attn_spans needs one list for each of {self.samples} samples, got {len(self.spans)}"
            )
        causal = self.causal or self.spans is not None
        return HostBatch.of(
            [
                Visibility(query_len, self.key_len, causal=causal, spans=[(a, b) for a, b in spans if a != b])
                for spans in self.spans or [()] * self.samples
            ]
        )

    def bounds(self) -> tuple[Ints, Ints]:
        """`lo` and `hi`, each `[samples, query_len]`: a row sees keys `[lo, hi)` of its sample."""
        lo, hi = self._sample_bounds() if self.documents is None else self._document_bounds(*self.documents)
        if self.valid_keys is None:
            return lo, hi
        if not 0 <= self.valid_keys <= self.key_len:
            raise ValueError(f"valid_kv_length must be within the {self.key_len} keys, got {self.valid_keys}")
        return np.minimum(lo, self.valid_keys), np.minimum(hi, self.valid_keys)

    def _sample_bounds(self) -> tuple[Ints, Ints]:
        rows = max(self.query_len, self.key_len)
        hi = to_intervals(self.batch(rows)).hi.reshape(self.samples, rows)
        hi = hi[:, self._positions() + rows - self.key_len]
        return np.zeros_like(hi), hi

    def _document_bounds(self, *cumulative: tuple[int, ...]) -> tuple[Ints, Ints]:
        if self.samples != 1 or self.spans is not None:
            raise ValueError("packed lengths (cu_seqlens) need a batch of one, and no full_attn_spans")
        if len(cumulative[0]) != len(cumulative[1]):
            raise ValueError("cu_seqlens_q and cu_seqlens_k must list the same number of documents")
        # With query ranges this rank has a part of the query, and the lengths may be of all of it.
        is_local = self._has_local_lengths(*cumulative)
        whole_query = self.query_ranges is None or is_local
        totals = {
            "cu_seqlens_q": self.query_len if whole_query else self.key_len,
            "cu_seqlens_k": self.key_len,
        }
        for ends, (name, total) in zip(cumulative, totals.items(), strict=True):
            if ends[:1] != (0,) or any(a > b for a, b in pairwise((*ends, total))):
                raise ValueError(f"{name} must rise from 0 to at most {total}, got {list(ends)}")
        # Rows after the last document form one more, which has no keys.
        query_starts = np.array([*cumulative[0], totals["cu_seqlens_q"]])
        key_starts = np.array([*cumulative[1], cumulative[1][-1]])
        rows = np.arange(self.query_len) if whole_query else self._positions()
        document = np.searchsorted(query_starts, rows, side="right") - 1
        lo, hi = key_starts[document], key_starts[document + 1]
        if self.causal and is_local:
            hi = np.clip(self._positions() + 1, lo, hi)
        elif self.causal:
            hi = np.maximum(hi - (query_starts[document + 1] - 1 - rows), lo)
        return lo[None], hi[None]

    def _has_local_lengths(self, *cumulative: tuple[int, ...]) -> bool:
        """Whether the cumulative query lengths count only this rank's rows.

        From vllm-omni 0.32, AllGather-KV cuts the query's lengths down to them, and leaves the keys' whole.
        """
        query_ends, key_ends = cumulative
        if self.query_ranges is None or query_ends == key_ends:
            return False
        return list(query_ends) == np.searchsorted(np.sort(self._positions()), key_ends).tolist()

    def _last_positions(self) -> Ints:
        return np.arange(self.key_len - self.query_len, self.key_len)

    def _positions(self) -> Ints:
        if self.query_ranges is None:
            return self._last_positions()
        start, end, first = np.array(self.query_ranges, np.int64).reshape(-1, 3).T
        if [*start, self.query_len] != [0, *end] or (end < start).any():
            raise ValueError(
                f"query_ranges must tile the query's {self.query_len} rows in order, got {self.query_ranges}"
            )
        positions = ranges(first, end - start)
        if ((positions < 0) | (positions >= self.key_len)).any():
            raise ValueError(f"query_ranges must lie within the {self.key_len} keys, got {self.query_ranges}")
        return positions
