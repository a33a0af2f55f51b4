"""How a layer's measured use of positions differs from its reference's rule."""

from collections.abc import Iterator

import torch

from vllm_attn_plugin.models.comparison import Mismatch
from vllm_attn_plugin.models.positions.fitting import fit_rotation
from vllm_attn_plugin.models.positions.response import ORIGIN, Response
from vllm_attn_plugin.models.positions.rule import PositionRule, sequence_lengths
from vllm_attn_plugin.models.reading import ReferenceLayer
from vllm_attn_plugin.models.spec import LayerSpec

ROTATION, QUERY_SCALING = "rotation", "query_scaling"


def mismatches(response: Response, built: LayerSpec, reference: ReferenceLayer) -> Iterator[Mismatch]:
    rule = reference.positions
    assert rule
    response = response if rule.axes else response.of_text()
    # An encoder sees each sequence whole, so it can follow a rule that depends on the length.
    lengths = None if built.cached else sequence_lengths(response.positions[0])
    if (wrong := response.misrotated(rule, lengths)).numel():
        yield Mismatch(ROTATION, *_in_words(rule, fit_rotation(response), wrong))
    elif rule.frequencies and (ratio := _magnitude_ratio(response, built, reference)):
        words = ("one magnitude of its rotation", f"one that makes scores {ratio:.3g} times as large")
        yield Mismatch(ROTATION, *words)
    if len(wrong := response.misscaled(rule)):
        position = wrong.min()
        asked = float(rule.query_scaling.at(position[None])) if rule.query_scaling else 1.0
        found = float(response.query_scales[response.positions[0, ORIGIN:] == position][0])
        words = (f"queries scaled by {asked:.3g} at position {position}", f"queries scaled by {found:.3g}")
        yield Mismatch(QUERY_SCALING, *words)


def by_row(first: Response, last: Response) -> Iterator[Mismatch]:
    """Compare the responses to the same tokens, as a step's first rows and as its last."""
    asked, built = ("by position", "by their row in the step, which other requests move")
    if not torch.equal(first.keys, last.keys):
        yield Mismatch(ROTATION, f"keys turned {asked}", f"keys turned {built}")
    elif not torch.equal(first.queries, last.queries):
        yield Mismatch(QUERY_SCALING, f"queries scaled {asked}", f"queries scaled {built}")


def has_other_layout(response: Response, rule: PositionRule) -> bool:
    found = fit_rotation(response)
    both_rotate = bool(found.frequencies and rule.frequencies)
    return both_rotate and (found.layout, found.first_channel) != (rule.layout, rule.first_channel)


def _magnitude_ratio(response: Response, built: LayerSpec, reference: ReferenceLayer) -> float | None:
    """The engine's magnitude over the reference's, unless an equal constant sits in a scale or in weights."""
    rule = reference.positions
    assert rule
    rotates = torch.zeros(rule.head_size, dtype=torch.bool, device="cpu")
    rotates[torch.cat(rule.pairs)] = True
    ratio = float(response.magnitudes[rotates].mean()) / rule.magnitude
    if rule.plain_magnitude:  # a constant of the whole head shows in the other channels too
        ratio /= float(response.magnitudes[~rotates].mean()) / rule.plain_magnitude
    scales = (built.scores.scale or 1) / (reference.spec.scores.scale or 1)
    elsewhere = (1, scales, reference.input_scale or 1)
    return None if any(abs(ratio * each - 1) <= response.tolerance for each in elsewhere) else ratio


def _in_words(asked: PositionRule, found: PositionRule, wrong: torch.Tensor) -> tuple[str, str]:
    if not (asked.frequencies and found.frequencies) or asked.layout is not found.layout:
        return _channels(asked), _channels(found)
    in_text = wrong[0][(wrong == wrong[0]).all(0)]
    if not len(in_text):
        return "one division of M-RoPE's channels among its axes", "another"
    if asked.dynamic:
        return (
            f"a rotation that is unscaled in sequences of up to {asked.dynamic.trained} tokens",
            f"one that differs from position {in_text.min()} on, or with the rest of the batch",
        )
    if (asked.first_channel, len(asked.frequencies)) != (found.first_channel, len(found.frequencies)):
        return _channels(asked), _channels(found)
    return "one rotation", f"one with other frequencies, which shows from position {in_text.min()} on"


def _channels(rule: PositionRule) -> str:
    if not rule.frequencies:
        return "no rotation"
    last = rule.first_channel + 2 * len(rule.frequencies) - 1
    return f"a rotation of channels {rule.first_channel} to {last} in {rule.layout.value}"
