"""The rule that says which keys each query of one sequence sees."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any

# A position plus a window must fit in the int32 that kernels compute with.
MAX_LENGTH = 2**29


@dataclass(frozen=True)
class Visibility:
    """Which keys each query of one sequence sees.

    Query row `i` sits at position `p = key_len - query_len + i`, and sees key `k` when::

        near    = window is None or abs(p - k) < window
        base    = (k <= p or not causal) and (near or k < prefix)
        shared  = p and k lie in the same span
        visible = base or (shared and (not clamp_spans or window is None or p - k < window))

    Spans are half-open `(start, end)` ranges of key positions, and must not overlap.
    """

    query_len: int
    key_len: int
    _: KW_ONLY
    causal: bool = True
    window: int | None = None
    spans: Sequence[tuple[int, int]] = ()
    clamp_spans: bool = False
    prefix: int = 0

    def __post_init__(self) -> None:
        key_len = _integer("key_len", self.key_len, 0, MAX_LENGTH)
        checked = {
            "query_len": _integer("query_len", self.query_len, 0, MAX_LENGTH),
            "key_len": key_len,
            "causal": checked_flag("causal", self.causal),
            "window": None if self.window is None else _integer("window", self.window, 1),
            "spans": _ordered_spans(self.spans, key_len),
            "clamp_spans": checked_flag("clamp_spans", self.clamp_spans),
            "prefix": _integer("prefix", self.prefix, 0),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _index(value: Any) -> int:
    # Under `torch.compile`, `operator.index` would tie the graph to one length.
    return value if type(value) is int else operator.index(value)


def _integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = _index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number


def checked_flag(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _ordered_spans(spans: Iterable[tuple[int, int]], key_len: int) -> tuple[tuple[int, int], ...]:
    try:
        ordered = sorted((_index(start), _index(end)) for start, end in spans)
    except (TypeError, ValueError):
        raise ValueError(f"spans must be (start, end) pairs of integers, got {spans!r}") from None
    for start, end in ordered:
        if start >= end:
            raise ValueError(f"spans are half-open and need start < end, got ({start}, {end})")
        if start < 0 or end > key_len:
            raise ValueError(f"spans must lie within the {key_len} keys, got ({start}, {end})")
    for earlier, later in pairwise(ordered):
        if later[0] < earlier[1]:
            raise ValueError(f"spans must not overlap, got {earlier} and {later}")
    return tuple(ordered)
