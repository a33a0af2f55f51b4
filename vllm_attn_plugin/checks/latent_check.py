"""Reads out which vectors a row of a latent layer saw, and with what weights."""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp

import torch

from vllm_attn_plugin.checks.seen_keys import describe_keys
from vllm_attn_plugin.visibility.latent import LatentRule

AHEAD = 4  # how many later tokens the cache already holds
_MOST_MARKS = 384  # of the channels that never rotate
_TOLERANCE = 0.05


@dataclass(frozen=True)
class MarkedRow:
    """A row of a sequence whose vectors are zero, but for the marked: the n-th has 1 in channel n."""

    position: int
    tokens: list[int]  # marked
    groups: list[int]  # marked, after the tokens
    chosen: list[int]  # by its indexer

    def marks(self, width: int) -> tuple[torch.Tensor, ...]:
        """The marked vectors of tokens, and those of groups."""
        return torch.eye(len(self.tokens) + len(self.groups), width).split(
            [len(self.tokens), len(self.groups)]
        )


@dataclass(frozen=True)
class LatentCheck:
    rule: LatentRule
    window: int | None
    scale: float
    value_size: int
    sinks: torch.Tensor | None = None

    def row(self, position: int) -> MarkedRow:
        """Marks around each edge of the row's list. The row's own token is the first."""
        ratio, room = self.rule.ratio, min(self.value_size, _MOST_MARKS)
        among = (position + 1) // (ratio or 1)
        chosen = torch.randperm(among, generator=torch.Generator().manual_seed(0))[
            : self.rule.top_k or 0
        ].tolist()
        edge = position - self.window if self.window else 0
        near = [position, *range(position + AHEAD, position - 4, -1), *range(edge - 2, edge + 3), 0, 1]
        picks = [each + step for each in (*chosen[-2:], *chosen[: room // 16]) for step in (0, 1)]
        groups = [each for each in dict.fromkeys([0, among - 1, among, *picks]) if each >= 0] if ratio else []
        groups = [each for each in groups if each < (position + AHEAD + 1) // ratio]
        wanted = [*near, *picks * (not ratio), *range(position, max(edge, position - room), -1)]
        tokens = [each for each in dict.fromkeys(wanted) if 0 <= each <= position + AHEAD]
        return MarkedRow(position, tokens[: room - len(groups)], groups, chosen)

    def wrong(self, row: MarkedRow, attend: Callable[[torch.Tensor], torch.Tensor], heads: int) -> str | None:
        """`attend` takes the row's `[heads, value_size]` query. The rest of a query's channels are zero."""
        tokens = self.rule.tokens(row.position, self.window, row.chosen)
        groups = self.rule.groups(row.position, row.chosen)
        wanted = torch.tensor([*map(tokens.__contains__, row.tokens), *map(groups.__contains__, row.groups)])
        query, raised = torch.zeros(heads, self.value_size), int(wanted.int().argmax())
        query[1::2, raised] = gain = 2.0 ** round(-torch.tensor(self.scale).log2().item())
        out = attend(query).cpu().double()
        if not out.isfinite().all():
            return f"row {row.position} is not finite"
        weights = wanted.double().repeat(heads, 1)
        weights[1::2, raised] = exp(gain * self.scale)
        totals = weights.sum(1) + len(tokens) + len(groups) - wanted.sum()
        totals += 0 if self.sinks is None else self.sinks[:heads].cpu().double().exp()
        weights, found = weights / totals[:, None], out[:, : len(wanted)]
        if not torch.equal(seen := (found != 0).any(0), wanted):
            return (
                f"row {row.position} saw {_in_words(row, seen)}; the model asks for {_in_words(row, wanted)}"
            )
        # float16 holds a smaller weight only roughly.
        if ((found - weights).abs() > _TOLERANCE * weights + 2**-24).any():
            ratio = (found.sum(1) / weights.sum(1)).median()
            return (
                f"row {row.position} gives its keys other weights, {ratio:.3g} times as much in all, so its "
                "scale, its sink or its number of keys is wrong"
            )
        return None

    def seen(self, row: MarkedRow) -> str:
        """What a row that has passed saw, of what was marked."""
        tokens = self.rule.tokens(row.position, self.window, row.chosen)
        return f"keys {_numbers([each for each in row.tokens if each in tokens])}"


def _in_words(row: MarkedRow, flags: torch.Tensor) -> str:
    tokens, groups = (
        [each for each, flag in zip(marked, own.tolist(), strict=True) if flag]
        for marked, own in zip(
            (row.tokens, row.groups), flags.split([len(row.tokens), len(row.groups)]), strict=True
        )
    )
    return f"marked keys {_numbers(tokens)}" + f" and groups {_numbers(groups)}" * bool(row.groups)


def _numbers(numbers: list[int]) -> str:
    flags = torch.zeros(max(numbers, default=0) + 1, dtype=torch.bool)
    flags[numbers] = True
    return describe_keys(flags)
