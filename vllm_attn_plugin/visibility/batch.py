"""The rule for a whole batch, as one array per field rather than one object per sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.rule import MAX_LENGTH, Visibility

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# The window of a sequence that has none: wider than any sequence.
UNBOUNDED = 2 * MAX_LENGTH


@dataclass(frozen=True, eq=False)
class Live:
    """An engine's device tensors, which it rewrites in place between replays of a graph.

    Where one is set it is the truth, and the batch's host array is at best a copy.
    """

    query_starts: torch.Tensor | None = None  # int32 [sequences + 1]
    key_lens: torch.Tensor | None = None  # int32 [sequences]
    causal: torch.Tensor | None = None  # bool or int32 [sequences]; has no host copy
    prefix: torch.Tensor | None = None  # int32 [sequences]; has no host copy
    # Under speculative decoding the host's key lengths are only upper bounds.
    host_key_lens_exact: bool = True
    # The engine's own bound on the key lengths, which covers a graph's replays.
    most_keys: int = 0


@dataclass(frozen=True, eq=False)
class Batch:
    """The fields of `Visibility`, one entry per sequence. Its makers vouch for the values."""

    query_lens: Ints
    key_lens: Ints
    causal: Bools
    window: Ints
    prefix: Ints
    clamp_spans: Bools
    spans: Ints  # rows of (sequence, start, end), in order
    live: Live = field(default_factory=Live)

    @classmethod
    def of(cls, rules: Sequence[Visibility]) -> "Batch":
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
        live: Live | None = None,
    ) -> "Batch":
        """Sequences that differ only in their lengths, their spans and what `live` holds."""
        count = len(query_lens)
        return cls(
            query_lens=query_lens,
            key_lens=key_lens,
            causal=np.full(count, causal),
            window=np.full(count, min(window or UNBOUNDED, UNBOUNDED), np.int64),
            prefix=np.zeros(count, np.int64),
            clamp_spans=np.full(count, clamp_spans),
            spans=np.asarray(spans, np.int64).reshape(-1, 3),
            live=live or Live(),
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
        """What a kernel must express to run this batch. Reads nothing from the device."""
        flags_on_device = self.live.causal is not None
        windowed = self.window < UNBOUNDED
        any_window = windowed.any()
        used = {
            Feature.CAUSAL: flags_on_device or self.causal.any(),
            Feature.BIDIRECTIONAL: flags_on_device or not self.causal.all(),
            Feature.DEVICE_FLAGS: flags_on_device,
            Feature.WINDOW: any_window,
            Feature.SPANS: len(self.spans) > 0,
            Feature.WIDE_SPANS: len(self.spans) > 0 and self._has_wide_spans(),
            Feature.PREFIX: any_window and (self.live.prefix is not None or self.prefix[windowed].any()),
        }
        return frozenset(feature for feature, is_used in used.items() if is_used)

    def _has_wide_spans(self) -> bool:
        sequence, start, end = self.spans.T
        queried = end > (self.key_lens - self.query_lens)[sequence]
        return bool((queried & (end - start > self.window[sequence]) & ~self.clamp_spans[sequence]).any())

    def on_host(self) -> "Batch":
        """This batch with exact host arrays. Waits for the device if only it knows a value."""
        live = self.live
        known: dict = {"live": Live()}
        if live.causal is not None:
            known["causal"] = live.causal.cpu().numpy() != 0
        if live.prefix is not None:
            known["prefix"] = live.prefix.cpu().numpy().astype(np.int64)
        if live.key_lens is not None and not live.host_key_lens_exact:
            known["key_lens"] = live.key_lens.cpu().numpy().astype(np.int64)
        return replace(self, **known)


def starts_of(lengths: Ints) -> Ints:
    """Where each run starts when runs of these lengths are laid end to end, then the total."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def ranges(first: Ints, lengths: Ints) -> Ints:
    """`range(first[i], first[i] + lengths[i])` for every `i`, concatenated."""
    starts = starts_of(lengths)
    return np.arange(starts[-1]) + np.repeat(first - starts[:-1], lengths)
