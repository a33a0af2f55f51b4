"""Checks any attention function against one batch's rule, and describes the mismatch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from vllm_attn_plugin.checks.case import TOLERANCE
from vllm_attn_plugin.checks.sample import Rows, Sample
from vllm_attn_plugin.checks.seen_keys import describe_keys, seen_keys
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.rule import Visibility

# From a packed query, keys and values on the device to the result, `[rows, heads, value_size]`.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

# In a large batch, only this many rows and (row, key) pairs are compared. Every row must still be finite.
MOST_ROWS, MOST_PAIRS = 128, 2**21
# Listing the keys that a wrong row saw costs a call per few hundred keys, and a grid of all rows by all keys.
MOST_SPELLING_CALLS, MOST_SPELLED_PAIRS = 80, 2**26
# The error allowed where scores are large, since rounding a capped score moves its weight.
LARGE_SCORE_TOLERANCE = 0.1


class WrongKeys(NamedTuple):
    rule: Visibility
    row: int  # of its sequence's query
    seen: str
    wanted: str

    @property
    def position(self) -> int:
        return self.rule.key_len - self.rule.query_len + self.row


class WrongNumbers(NamedTuple):
    text: str


Wrong = WrongKeys | WrongNumbers


@dataclass(frozen=True, eq=False)
class RuleCheck:
    attend: Attend
    rules: tuple[Visibility, ...]
    layer: LayerShape
    scoring: Scoring  # what `attend` ought to apply
    least_tolerance: float = 0.0

    def wrong(self, large_scores: bool) -> Wrong | None:
        """The first mismatch with the reference, or None."""
        tolerance = max(TOLERANCE[self.layer.dtype], self.least_tolerance)
        marks = _Comparison(self, Sample.marks(self._batch, self.layer, self.scoring), None)
        if marks.is_wrong and (keys := self.wrong_keys()):
            return keys
        tests = [(Sample.noise, tolerance, "")]
        if large_scores:
            tests.append((Sample.large_scores, max(tolerance, LARGE_SCORE_TOLERANCE), "with large scores, "))
        for make, allowed, setting in tests:
            numbers = _Comparison(self, make(self._batch, self.layer, self.scoring), allowed)
            if numbers.is_wrong:
                return WrongNumbers(numbers.dropped_option() or setting + numbers.describe())
        return WrongNumbers(marks.dropped_option() or marks.describe()) if marks.is_wrong else None

    def wrong_keys(self) -> WrongKeys | None:
        """The first row that sees the wrong keys. None if none does, or the batch is too large to tell."""
        layer, most_keys = self.layer, int(self._batch.key_lens.max())
        calls = most_keys / (layer.num_kv_heads * layer.value_size)
        if calls > MOST_SPELLING_CALLS or most_keys * self._batch.num_rows > MOST_SPELLED_PAIRS:
            return None

        def attend(values: torch.Tensor) -> torch.Tensor:
            values = values.to(layer.device, layer.dtype)
            query = values.new_zeros(self._batch.num_rows, layer.num_heads, layer.head_size)
            return self.attend(query, values.new_zeros(*values.shape[:2], layer.head_size), values)

        grids = seen_keys(attend, self.rules, layer.num_kv_heads, layer.value_size)
        for part in self.parts:
            seen = grids[part.sequence][part.own]
            if (slopes := self.scoring.alibi_slopes) is not None:  # a far key's weight may round to zero
                seen = seen | (part.visible & (part.distances * float(slopes.max()) > 4))
            for index in (seen != part.visible).any(1).nonzero().flatten().tolist():
                keys = describe_keys(seen[index]), describe_keys(part.visible[index])
                return WrongKeys(part.rule, int(part.own[index]), *keys)
        return None

    @cached_property
    def parts(self) -> list[Rows]:
        """The rows to compare: the last, then those on an edge, then any."""
        batch = self._batch
        pairs = int(batch.key_lens.max()) * (self.layer.num_heads if self.layer.alibi else 1)
        count = max(min(MOST_ROWS, MOST_PAIRS // max(pairs, 1)), 4)
        priority = torch.rand(batch.num_rows, generator=torch.Generator().manual_seed(0))
        if batch.num_rows > count:
            priority[list(self._edge_rows())] += 1
            priority[-1] = 2
        return Rows.split(self.rules, priority.argsort(descending=True)[:count].sort().values)

    def _edge_rows(self) -> Iterator[int]:
        for rule, start in zip(self.rules, self._batch.query_starts.tolist(), strict=False):
            origin = rule.key_len - rule.query_len
            positions = [rule.window or 0, *(edge for span in rule.spans for edge in span)]
            powers = [2**bit for bit in range(4, rule.query_len.bit_length())]
            for edge in (0, rule.query_len, *powers, *(position - origin for position in positions)):
                yield from (start + row for row in (edge - 1, edge) if 0 <= row < rule.query_len)

    @cached_property
    def _batch(self) -> HostBatch:
        return HostBatch.of(self.rules)


class _Comparison:
    """Compares one sample's result with the right one.

    Without a `tolerance`, the error allowed is a third of what one key adds to a row.
    """

    def __init__(self, rule_check: RuleCheck, sample: Sample, tolerance: float | None) -> None:
        self._scoring, self._parts = rule_check.scoring, rule_check.parts
        self._sample, self._tolerance = sample, tolerance
        self._rounding = max(0.01, rule_check.least_tolerance)
        out = rule_check.attend(*sample.tensors())
        self._rows = torch.cat([part.packed for part in self._parts])
        self._actual = out.index_select(0, self._rows.to(out.device)).cpu().float()
        self._broken = (~out.isfinite()).flatten(1).any(1).cpu().nonzero().flatten().tolist()
        self._expected, self._wrong = self._compared(self._scoring)
        self.is_wrong = bool(self._broken) or bool(self._wrong.any())

    def describe(self) -> str:
        if self._broken:
            return (
                f"{len(self._broken)} rows are not finite or not written; the first is row {self._broken[0]}"
            )
        index, head, column = place = tuple(self._wrong.nonzero()[0].tolist())
        part, row = [(part, row) for part in self._parts for row in part.own.tolist()][index]
        return (
            f"row {row} of sequence {part.sequence}, which has {part.rule.query_len} rows and "
            f"{part.rule.key_len} keys, has {self._actual[place]:.5g} for {self._expected[place]:.5g} "
            f"in column {column} of head {head}"
        )

    def dropped_option(self) -> str | None:
        """Names the score option that `attend` seems to ignore, if ignoring one explains the result."""
        scoring, usual = self._scoring, self._sample.layer.head_size**-0.5
        for text, other in (
            (f"the soft cap of {scoring.softcap or 0:g} has no effect", replace(scoring, softcap=None)),
            ("the sinks have no effect", replace(scoring, sinks=None)),
            ("ALiBi has no effect", replace(scoring, alibi_slopes=None)),
            (f"scores are scaled by {usual:.4g}, not {scoring.scale:.4g}", replace(scoring, scale=usual)),
            (f"scores are scaled by 1, not {scoring.scale:.4g}", replace(scoring, scale=1.0)),
        ):
            if not self._broken and not self._compared(other)[1].any():
                return text
        return None

    def _compared(self, scoring: Scoring) -> tuple[torch.Tensor, torch.Tensor]:
        expected, share = self._sample.expected(self._parts, scoring)
        if self._tolerance is None:
            one_key = share.float() * float(self._sample.value.max())
            allowed = one_key / 3 + self._rounding * expected.abs().amax(-1, keepdim=True) + 1e-4
        else:
            allowed = self._tolerance * expected.abs().clamp(min=1)
        return expected, ~((self._actual - expected).abs() <= allowed)
