"""`PositionRule`: how one layer's queries and keys depend on their positions."""

from dataclasses import dataclass
from enum import Enum

import torch


class Layout(Enum):
    """Which channels rotate together."""

    HALVES = "halves"  # channel i with channel i + n, of 2n
    PAIRS = "pairs"  # channel 2i with channel 2i + 1


@dataclass(frozen=True)
class QueryScaling:
    """Queries at position p are multiplied by 1 + beta * log(1 + (p + offset) // period)."""

    beta: float
    period: int
    offset: int = 0

    def at(self, positions: torch.Tensor) -> torch.Tensor:
        return 1 + self.beta * ((positions + self.offset) // self.period).float().log1p()


@dataclass(frozen=True)
class SampledScaling:
    """A scaling of queries that follows no known formula. It is NaN wherever it was not measured."""

    positions: tuple[int, ...]
    scales: tuple[float, ...]

    def at(self, positions: torch.Tensor) -> torch.Tensor:
        known = dict(zip(self.positions, self.scales, strict=True))
        return torch.tensor(
            [known.get(each, torch.nan) for each in positions.tolist()], device=positions.device
        )


@dataclass(frozen=True)
class DynamicScaling:
    """Dynamic NTK scaling: the frequencies fall once a sequence outgrows the trained length."""

    trained: int
    factor: float

    def slowdown(self, lengths: torch.Tensor, pairs: int) -> torch.Tensor:
        """`[len(lengths), pairs]`: the multiple of each frequency, in a sequence of each length."""
        stretch = 1 + self.factor * (lengths.float() / self.trained - 1).clamp(min=0)
        return stretch[:, None] ** -torch.linspace(0, 1, pairs, device=lengths.device)


@dataclass(frozen=True)
class PositionRule:
    """Channels are numbered as the layer's projections give them. With no frequencies, nothing rotates."""

    head_size: int
    frequencies: tuple[float, ...] = ()  # in radians a position, for each pair of channels
    layout: Layout = Layout.HALVES
    first_channel: int = 0
    axes: tuple[int, ...] = ()  # in M-RoPE, the axis that turns each pair. Empty if only text was read
    # The constants by which the product of a query and a key is multiplied, in the channels that rotate and
    # in the others.
    magnitude: float = 1.0
    plain_magnitude: float | None = None
    query_scaling: QueryScaling | SampledScaling | None = None
    dynamic: DynamicScaling | None = None
    short_up_to: int | None = None  # in LongRoPE, sequences of up to this length get other frequencies

    @property
    def pairs(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The first and the second channel of each pair."""
        count = len(self.frequencies)
        if self.layout is Layout.HALVES:
            first = self.first_channel + torch.arange(count, device="cpu")
            return first, first + count
        first = self.first_channel + 2 * torch.arange(count, device="cpu")
        return first, first + 1

    @property
    def edges(self) -> tuple[int, ...]:
        """The positions at which the rule changes."""
        period = getattr(self.query_scaling, "period", None)
        return tuple(filter(None, [self.dynamic.trained if self.dynamic else None, period, self.short_up_to]))

    def angles(self, positions: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        """`[tokens, pairs]`, for `positions` of `[axes, tokens]`, in float32 as every model computes them.

        `lengths` are those of each token's sequence. By default each token is the last of its sequence.
        """
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=positions.device)
        if self.dynamic:
            lengths = positions.amax(0) + 1 if lengths is None else lengths
            frequencies = frequencies * self.dynamic.slowdown(lengths, len(self.frequencies))
        by_pair = positions[list(self.axes)] if self.axes and len(positions) > 1 else positions[:1]
        return by_pair.T.float() * frequencies


def sequence_lengths(positions: torch.Tensor) -> torch.Tensor:
    """The length of each token's sequence, given the positions of whole sequences, one after another."""
    sequence = (positions == 0).cumsum(0)
    longest = positions.new_zeros(len(positions) + 1).scatter_reduce(0, sequence, positions, "amax")
    return longest[sequence] + 1
