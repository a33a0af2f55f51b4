"""Measures a layer's use of positions, with no weights.

Its projections are made to give ones, and its norms to change nothing. Whatever then differs between the
tokens' queries or keys is the work of their positions.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from vllm_attn_plugin.models.positions.rule import PositionRule

TOKENS = 43  # a prime, so that no other dimension of a tensor is mistaken for it
# The first tokens get one digit of each channel's number instead of ones, in case a model reorders channels.
_DIGITS, _BASE = 4, 8
ORIGIN = _DIGITS  # the first token of ones. It is at position 0


def sample_positions(length: int, edges: Iterable[int] = (), axes: int = 1) -> torch.Tensor:
    """`[axes, TOKENS]` positions below `length`. They rise, but start again from 0 at the first edge."""
    last, edges = length - 1, sorted({edge for edge in edges if 2 < edge < length})[:3]
    beside_edges = (edge - step for edge in edges for step in range(3))
    wanted = {*(4**power for power in range(13)), 3, 2 * last // 3, last, *beside_edges}
    text = sorted(position for position in wanted if 0 < position <= last)
    if edges:
        text.insert(text.index(edges[0]), 0)
    tokens = [[position] * axes for position in text]
    # Each axis alone, near and far. The rest of the samples are the same on every axis, as in text.
    if axes > 1:
        tokens += [
            [far * (axis == each) for each in range(axes)] for axis in range(axes) for far in (1, last)
        ]
    return torch.tensor([[0] * axes] * (TOKENS - len(tokens)) + tokens, device="cpu").T.contiguous()


def marked_projection(tokens: torch.Size, width: int, head_size: int, dtype: torch.dtype) -> torch.Tensor:
    """What a projection is made to give, for an input whose other dimensions are `tokens`."""
    marks = torch.ones(TOKENS, width, dtype=dtype, device="cpu")
    channels = torch.arange(width, device="cpu") % head_size
    for digit in range(_DIGITS):
        marks[digit] = (channels // _BASE**digit % _BASE + 1) / _BASE
    return marks.view(*tokens, width) if tokens.numel() == TOKENS else marks[ORIGIN].repeat(*tokens, 1)


def is_norm(module: torch.nn.Module) -> bool:
    return "Norm" in type(module).__name__ and not any(map(_has_matrix, module.children()))


def _has_matrix(module: torch.nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in module.parameters())


@contextmanager
def replacing_forward(forwards: Mapping[torch.nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in own.items():
            del vars(module)["forward"]
            vars(module).update({"forward": original} if original else {})


@dataclass(frozen=True, eq=False)
class Response:
    """One head's queries and keys at `positions`, as `[TOKENS, head_size]`, in the projections' order."""

    positions: torch.Tensor
    queries: torch.Tensor
    keys: torch.Tensor
    precision: float  # of the dtype in which they were computed

    @classmethod
    def of(cls, positions: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor) -> "Response | None":
        """None if more than positions and constants has acted on the marks."""
        precision = torch.finfo(queries.dtype).eps
        queries, keys = (each.to("cpu", torch.float32) for each in (queries, keys))
        digits = queries[:_DIGITS] / queries[ORIGIN]
        digits = (digits / digits.amin(1, keepdim=True) - 1).round()
        channels = (digits * _BASE ** torch.arange(_DIGITS, device="cpu")[:, None]).sum(0)
        numbers, order = channels.sort()
        is_plain = numbers.tolist() == list(range(len(numbers))) and bool((keys[ORIGIN] > 0).all())
        return cls(positions, queries[:, order], keys[:, order], precision) if is_plain else None

    def reordered(self, order: torch.Tensor) -> "Response":
        return Response(self.positions, self.queries[:, order], self.keys[:, order], self.precision)

    @property
    def is_text(self) -> torch.Tensor:
        """For each token, whether its position is the same on every axis."""
        return (self.positions == self.positions[0]).all(0)

    def of_text(self) -> "Response":
        tokens = torch.where(self.is_text, torch.arange(TOKENS, device="cpu"), ORIGIN)
        return Response(self.positions[:1, tokens], self.queries[tokens], self.keys[tokens], self.precision)

    @property
    def magnitudes(self) -> torch.Tensor:
        return self.queries[ORIGIN] * self.keys[ORIGIN]

    @property
    def query_scales(self) -> torch.Tensor:
        """For each token from `ORIGIN` on, its query's length, as a multiple of that at position 0."""
        return (self.queries[ORIGIN:] / self.queries[ORIGIN]).square().mean(1).sqrt()

    @property
    def turned(self) -> torch.Tensor:
        """`[2, tokens, head_size]`: what the rotation alone made of ones, in queries and in keys."""
        queries = self.queries[ORIGIN:] / self.queries[ORIGIN] / self.query_scales[:, None]
        return torch.stack([queries, self.keys[ORIGIN:] / self.keys[ORIGIN]])

    @property
    def tolerance(self) -> float:
        return max(4 * self.precision, 2e-4)

    def misrotated(self, rule: PositionRule, lengths: torch.Tensor | None = None) -> torch.Tensor:
        """The tokens' positions, `[axes, wrong tokens]`, at which the rotation is not that of `rule`."""
        angles = rule.angles(self.positions, lengths)[ORIGIN:]
        expected, rounding = torch.ones_like(self.turned[0]), torch.zeros_like(self.turned[0])
        for channels, sign in zip(rule.pairs, (-1, 1), strict=True):
            expected[:, channels] = angles.cos() + sign * angles.sin()
            # Two right implementations round a frequency differently in float32, and far positions magnify
            # it.
            rounding[:, channels] = angles.abs() * 2e-6
        is_right = ((self.turned - expected).abs() <= self.tolerance + rounding).all(2).all(0)
        return self.positions[:, ORIGIN:][:, ~is_right]

    def misscaled(self, rule: PositionRule) -> torch.Tensor:
        """The positions at which queries are not scaled as `rule` says."""
        positions = self.positions[0, ORIGIN:]
        expected = rule.query_scaling.at(positions) if rule.query_scaling else torch.ones_like(positions)
        is_right = ((self.query_scales / expected - 1).abs() <= self.tolerance) | expected.isnan()
        return positions[self.is_text[ORIGIN:] & ~is_right]
