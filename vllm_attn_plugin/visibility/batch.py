"""The rule for a whole batch, as one array per field rather than one object per sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.rule import MAX_LENGTH, Visibility

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# The window of a sequence that has none: wider than any sequence.
UNBOUNDED = 2 * MAX_LENGTH


@dataclass(frozen=True, eq=False)
class HostBatch:
    """The fields of `Visibility`, one entry per sequence. They are exact, and already checked."""

    query_lens: Ints
    key_lens: Ints
    causal: Bools
    window: Ints
    prefix: Ints
    clamp_spans: Bools
    spans: Ints  # rows of (sequence, start, end), in order

    @classmethod
    def of(cls, rules: Sequence[Visibility]) -> "HostBatch":
        spans = [(index, *span) for index, rule in enumerate(rules) for span in rule.spans]
        return cls(
            query_lens=np.array([rule.query_len for rule in rules], np.int64),
            key_lens=np.array([rule.key_len for rule in rules], np.int64),
            causal=np.array([rule.causal for rule in rules], np.bool_),
            window=np.array([min(rule.window or UNBOUNDED, UNBOUNDED) for rule in rules], np.int64),
            prefix=np.array([min(rule.prefix, rule.key_len) for rule in rules], np.int64),
            clamp_spans=np.array([rule.clamp_spans for rule in rules], np.bool_),
            spans=np.array(spans, np.int64).reshape(-1, 3),
        )

    @classmethod
    def uniform(
        cls,
        query_lens: Ints,
        key_lens: Ints,
        *,
        causal: bool,
        window: int | None = None,
        spans: ArrayLike = (),
        clamp_spans: bool = False,
    ) -> "HostBatch":
        """Sequences that differ only in their lengths and their spans."""
        count = len(query_lens)
        return cls(
            query_lens=query_lens,
            key_lens=key_lens,
            causal=np.full(count, causal),
            window=np.full(count, min(window or UNBOUNDED, UNBOUNDED), np.int64),
            prefix=np.zeros(count, np.int64),
            clamp_spans=np.full(count, clamp_spans),
            spans=np.asarray(spans, np.int64).reshape(-1, 3),
        )

    def __len__(self) -> int:
        return len(self.query_lens)

    @cached_property
    def query_starts(self) -> Ints:
        """Each sequence's first row in the packed query, then the number of rows."""
        return starts_of(self.query_lens)

    @cached_property
    def key_starts(self) -> Ints:
        """Each sequence's first row in packed keys, then the number of rows."""
        return starts_of(self.key_lens)

    @property
    def num_rows(self) -> int:
        return int(self.query_starts[-1])

    @cached_property
    def features(self) -> Features:
        """What a kernel must express to run this batch."""
        # This runs in every step, and on short arrays counting is several times faster than `any` or `all`.
        windowed, num_causal = self.window < UNBOUNDED, np.count_nonzero(self.causal)
        any_window = np.count_nonzero(windowed) > 0
        used = {
            Feature.CAUSAL: num_causal > 0,
            Feature.BIDIRECTIONAL: num_causal < len(self),
            Feature.WINDOW: any_window,
            Feature.SPANS: len(self.spans) > 0,
            Feature.WIDE_SPANS: any_window and len(self.spans) > 0 and self._has_wide_spans(),
            Feature.PREFIX: any_window and self.prefix[windowed].any(),
        }
        return frozenset(feature for feature, is_used in used.items() if is_used)

    def _has_wide_spans(self) -> bool:
        sequence, start, end = self.spans.T
        queried = end > (self.key_lens - self.query_lens)[sequence]
        return bool((queried & (end - start > self.window[sequence]) & ~self.clamp_spans[sequence]).any())

    def to_host(self) -> "HostBatch":
        return self


def largest(values: Ints) -> int:
    """The maximum of `values`. On a batch's short arrays, this is several times faster than `max`."""
    return int(values[values.argmax()])


def starts_of(lengths: Ints) -> Ints:
    """Where each run starts when runs of these lengths are laid end to end, then the total."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def ranges(first: Ints, lengths: Ints) -> Ints:
    """`range(first[i], first[i] + lengths[i])` for every `i`, concatenated."""
    starts = starts_of(lengths)
    return np.arange(starts[-1]) + np.repeat(first - starts[:-1], lengths)
