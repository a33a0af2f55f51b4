"""A rule of positions is recovered from its numbers, and read from real models' code."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import checkpoints
from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.positions.fitting import fit
from vllm_attn_plugin.models.positions.response import TOKENS, Response, marked_projection, sample_positions
from vllm_attn_plugin.models.positions.rule import (
    DynamicScaling,
    Layout,
    PositionRule,
    QueryScaling,
    sequence_lengths,
)
from vllm_attn_plugin.models.reader import read_reference

HEAD = 64


def response_to(positions, theta, pairs, layout, first=0, dtype=torch.float32, magnitude=1.0):
    """A rotation that shares no code with `PositionRule`."""
    states = marked_projection(torch.Size([TOKENS]), HEAD, HEAD, torch.float32)
    angles = positions[0, :, None] * theta ** -(torch.arange(pairs) / pairs)
    part = states[:, first : first + 2 * pairs]
    part = part.unflatten(1, (2, pairs)).mT if layout is Layout.HALVES else part.unflatten(1, (pairs, 2))
    part.copy_(torch.view_as_real(torch.view_as_complex(part.contiguous()) * magnitude * (1j * angles).exp()))
    return Response.of(positions, states.to(dtype), states.to(dtype))


ROTATIONS = st.fixed_dictionaries(
    {
        "theta": st.sampled_from([1e4, 5e5, 1e7]),
        "pairs": st.sampled_from([4, 8, 16]),
        "layout": st.sampled_from(Layout),
        "first": st.sampled_from([0, 32]),
        "magnitude": st.sampled_from([1.0, 1.14]),
    }
)
LENGTHS = st.integers(64, 2**22)


@given(ROTATIONS, LENGTHS)
def test_a_rotation_is_recovered_and_accepts_itself_in_any_dtype(rotation, length):
    positions = sample_positions(length)
    rule = fit(response_to(positions, **rotation))
    assert (rule.layout, rule.first_channel) == (rotation["layout"], rotation["first"])
    assert rule.magnitude == pytest.approx(rotation["magnitude"] ** 2)
    assert rule.frequencies[1] == pytest.approx(rotation["theta"] ** (-1 / rotation["pairs"]), rel=1e-5)
    for dtype in (torch.bfloat16, torch.float16):
        assert not response_to(positions, **rotation, dtype=dtype).misrotated(rule).numel()


@given(ROTATIONS, st.integers(2048, 2**22))
def test_another_theta_or_a_wrapped_position_shows_in_bfloat16(rotation, length):
    positions = sample_positions(length)
    rule, half = fit(response_to(positions, **rotation)), rotation | {"dtype": torch.bfloat16}
    assert response_to(positions, **half | {"theta": rotation["theta"] * 1.1}).misrotated(rule).numel()
    wrapped = response_to(positions % 512, **half)
    assert Response(positions, wrapped.queries, wrapped.keys, wrapped.precision).misrotated(rule).min() >= 512


@given(st.integers(2, 2**24), st.lists(st.integers(1, 2**20), max_size=6), st.sampled_from([1, 3, 4]))
def test_samples_reach_the_last_position_and_no_further(length, edges, axes):
    positions = sample_positions(length, edges, axes)
    assert positions.shape == (axes, TOKENS) and positions.max() == length - 1
    assert not positions[:, :5].any()


@given(st.lists(st.integers(1, 9), min_size=1))
def test_each_token_knows_the_length_of_its_sequence(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])
    assert sequence_lengths(positions).tolist() == [length for length in lengths for _ in range(length)]


def read(tmp_path, fields, length=512):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    reading = read_reference(Checkpoint(str(tmp_path)), length)
    return [layer.positions for layer in reading.layers]


def test_dynamic_scaling_is_read_only_where_the_deployment_reaches_it(tmp_path):
    fields = checkpoints.MISTRAL | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    assert read(tmp_path, fields, 1000)[0].dynamic == DynamicScaling(512, 2.0)
    assert read(tmp_path, fields, 512)[0].dynamic is None


def test_llama_4_scales_the_queries_of_layers_that_do_not_rotate(tmp_path):
    fields = checkpoints.checkpoint("Llama4ForCausalLM", "llama4_text", head_dim=64, floor_scale=100)
    first, *_, last = read(tmp_path, fields)
    assert (first.layout, len(first.frequencies), first.query_scaling) == (Layout.PAIRS, 32, None)
    assert last == PositionRule(64, plain_magnitude=1.0, query_scaling=QueryScaling(0.1, 100, 1))


def test_the_sections_of_m_rope(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    text = {"text_config": checkpoints.SHAPE | {"rope_parameters": rope}}
    fields = checkpoints.checkpoint("Qwen2VLForConditionalGeneration", "qwen2_vl", text)
    assert read(tmp_path, fields)[0].axes == (0,) * 8 + (1,) * 12 + (2,) * 12
