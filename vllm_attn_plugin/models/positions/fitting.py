"""Finds the `PositionRule` behind a measured `Response`."""

from collections.abc import Iterable
from dataclasses import replace
from math import log, pi

import torch

from vllm_attn_plugin.models.positions.response import ORIGIN, Response
from vllm_attn_plugin.models.positions.rule import (
    DynamicScaling,
    Layout,
    PositionRule,
    QueryScaling,
    SampledScaling,
)


def fit(response: Response, edges: Iterable[int] = ()) -> PositionRule | None:
    """The rule that explains all of `response`, or None. Queries may be scaled from one of `edges` on."""
    rule = fit_rotation(response)
    if response.misrotated(rule).numel():
        return fit(response.of_text(), edges) if len(response.positions) > 1 else None
    magnitudes, rotates = response.magnitudes, torch.zeros(rule.head_size, dtype=torch.bool, device="cpu")
    rotates[torch.cat(rule.pairs)] = True
    for field, values in (("magnitude", magnitudes[rotates]), ("plain_magnitude", magnitudes[~rotates])):
        if len(values) and values.max() > values.min() * (1 + response.tolerance):
            return None
        rule = replace(rule, **{field: float(values[0])}) if len(values) else rule  # type: ignore[arg-type]
    scalings = (_scaling(response, edge, offset) for edge in edges for offset in (0, 1))
    text = response.of_text()
    sampled = SampledScaling(tuple(text.positions[0, ORIGIN:].tolist()), tuple(text.query_scales.tolist()))
    rules = (replace(rule, query_scaling=scaling) for scaling in (None, *scalings, sampled))
    return next((each for each in rules if not len(response.misscaled(each))), None)


def fit_rotation(response: Response) -> PositionRule:
    """The nearest rotation. It need not explain the response."""
    turned, head_size = response.turned[0].double(), response.queries.shape[1]
    moving = ((turned - 1).abs().amax(0) > 4 * response.precision).nonzero().flatten().tolist()
    if len(moving) < 2:
        return PositionRule(head_size)
    # A rotation keeps the length of a pair, which tells the first channel's partner from the others.
    first = moving[0]
    distance = 1 + int((turned[:, [first]] ** 2 + turned[:, first + 1 :] ** 2 - 2).abs().amax(0).argmin())
    if distance == 1:
        # The slowest pairs may not move within the samples, but they share the others' magnitude.
        alike = (response.magnitudes[first:] / response.magnitudes[first] - 1).abs() < response.tolerance
        is_scaled = abs(float(response.magnitudes[first]) - 1) > response.tolerance
        count = max(moving[-1] - first + 2, int(alike.sum()) * is_scaled) // 2
        rule = PositionRule(head_size, (0.0,) * min(count, (head_size - first) // 2), Layout.PAIRS, first)
    else:
        rule = PositionRule(head_size, (0.0,) * distance, Layout.HALVES, first)
    if first + 2 * len(rule.frequencies) > head_size:
        return PositionRule(head_size)
    ones, others = (turned[:, channels] for channels in rule.pairs)
    angles, positions = torch.atan2(others - ones, others + ones), response.positions[:, ORIGIN:]
    return replace(rule, frequencies=_frequencies(angles, positions), axes=_axes(angles, positions))


def with_dynamic_scaling(short: PositionRule, trained: int, long: PositionRule, length: int) -> PositionRule:
    """`short`, with the dynamic scaling under which `length` tokens would rotate as in `long`."""
    pairs = len(short.frequencies)
    if pairs < 2 or len(long.frequencies) != pairs or not long.frequencies[middle := pairs // 2]:
        return short
    stretch = abs(short.frequencies[middle] / long.frequencies[middle]) ** ((pairs - 1) / middle)
    factor = (stretch - 1) / (length / trained - 1)
    dynamic = DynamicScaling(trained, float(f"{factor:.4g}"))
    return replace(short, dynamic=dynamic, query_scaling=long.query_scaling)


def _frequencies(angles: torch.Tensor, positions: torch.Tensor) -> tuple[float, ...]:
    """Refine each frequency at ever farther powers of two, whose product with it float32 does not round."""
    frequencies = torch.zeros_like(angles[0])
    for token, (position, *others) in enumerate(positions.T.tolist()):
        if position.bit_count() == 1 and all(other == position for other in others):
            turns = ((frequencies * position - angles[token]) / (2 * pi)).round()
            frequencies = (angles[token] + 2 * pi * turns) / position
    return tuple(frequencies.float().tolist())


def _axes(angles: torch.Tensor, positions: torch.Tensor) -> tuple[int, ...]:
    if len(positions) == 1:
        return ()
    is_alone = (positions > 0) & ((positions > 0).sum(0) == 1)
    return tuple((is_alone.double() @ angles.abs()).argmax(0).tolist())


def _scaling(response: Response, period: int, offset: int) -> QueryScaling | None:
    position, token = response.positions[0, ORIGIN:].max(0)
    if not (periods := (int(position) + offset) // period):
        return None
    beta = (float(response.query_scales[token]) - 1) / log(1 + periods)
    return QueryScaling(float(f"{beta:.5g}"), period, offset)
