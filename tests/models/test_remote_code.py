"""Reading code that a checkpoint brings. It may do anything, so what is not followed must stay unknown."""

import json

import pytest

from tests.support import checkpoints
from tests.support.remote_code import SCALES_QUERIES, add_code
from vllm_attn_plugin.models.checkpoint import Checkpoint
from vllm_attn_plugin.models.identity import Component, LayerId
from vllm_attn_plugin.models.reader import read_reference
from vllm_attn_plugin.models.spec import Direction, MaskRule

CAUSAL, BIDIRECTIONAL = Direction.CAUSAL, Direction.BIDIRECTIONAL
MISTRAL = checkpoints.MISTRAL | {"sliding_window": 16, "num_hidden_layers": 2}
BEFORE_ROTATION = "        cos, sin = position_embeddings\n"
PROJECTION = "self.q_proj(hidden_states)"
UNSCALED = {"scaling=self.scaling,": "scaling=1.0,"}
MASKING = "mask_function = create_causal_mask if self.config.sliding_window is None else"
SCORES = "    if attention_mask is not None:\n"


@pytest.fixture
def read(tmp_path):
    def run(edits):
        (tmp_path / "config.json").write_text(json.dumps(MISTRAL))
        add_code(tmp_path, "Mistral", edits)
        return read_reference(Checkpoint(str(tmp_path), trust_remote_code=True), 512)

    return run


def before_rotation(line):
    return UNSCALED | {BEFORE_ROTATION: f"        {line}\n{BEFORE_ROTATION}"}


FACTORS = {
    "none": (UNSCALED, 1),
    "cosines first": (SCALES_QUERIES, 0.125),
    "in place": (before_rotation("query_states *= 0.125"), 0.125),
    "on both": (before_rotation("query_states, key_states = query_states / 2, key_states / 4"), 0.125),
    "a tensor": (before_rotation("query_states = torch.tensor(0.125) * query_states"), 0.125),
    "before the projection": (UNSCALED | {PROJECTION: "self.q_proj(hidden_states * 0.125)"}, 0.125),
    "in the weight": (UNSCALED | {PROJECTION: "(hidden_states @ (self.q_proj.weight / 8).T)"}, 0.125),
    "on the device": (
        before_rotation("query_states = query_states * query_states.new_full([1], 0.125)"),
        None,
    ),
    "through a view": (before_rotation("query_states[..., :].mul_(0.125)"), None),
    "in the cosines": (
        UNSCALED | {"(q * cos) + (rotate_half(q) * sin)": "q * (cos / 8) + rotate_half(q) * (sin / 8)"},
        None,
    ),
    "an unknown operation": (
        before_rotation("query_states = torch.lerp(query_states, 0 * query_states, 0.875)"),
        None,
    ),
}


@pytest.mark.parametrize(("edits", "factor"), FACTORS.values(), ids=FACTORS)
def test_a_factor_on_the_queries_is_followed_or_unknown(read, edits, factor):
    reading = read(edits)
    assert [layer.input_scale for layer in reading.layers] == [factor] * 2, reading.problem


def test_its_own_eager_function_has_the_last_word(read):
    layer = read({SCORES: f"    attn_weights = 30 * torch.tanh(attn_weights / 60)\n{SCORES}"}).layers[0]
    assert (layer.spec.scores.softcap, layer.spec.scores.scale) == (30, pytest.approx(0.0625))


def test_sinks_in_its_own_eager_function(read):
    softmax = "    attn_weights = nn.functional.softmax(attn_weights, dim=-1, dtype=torch.float32)"
    with_sinks = (
        "    logits = torch.cat([attn_weights, attn_weights.new_zeros(*attn_weights.shape[:-1], 1)], -1)\n"
        "    attn_weights = (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1]"
    )
    spec = read({softmax: with_sinks}).layers[0].spec
    assert (spec.scores.sinks, spec.mask) == (True, MaskRule(window=16))


def test_a_window_that_only_long_prompts_get(read):
    edits = {MASKING: "mask_function = create_causal_mask if inputs_embeds.shape[1] <= 16 else"}
    assert read(edits).masks == [MaskRule(window=16)] * 2


def test_a_window_that_only_flash_attention_gets_is_unknown(read):
    reading = read({MASKING: "mask_function = create_causal_mask if True else"})
    assert [layer.reach_is_known for layer in reading.layers] == [False] * 2


ROWS = "hidden_states.shape[1]"
BY_HAND = {
    "zeros": (
        f"attention_mask = torch.zeros(1, 1, {ROWS}, {ROWS}, device=hidden_states.device)",
        BIDIRECTIONAL,
    ),
    "one row of zeros": (f"attention_mask = hidden_states.new_zeros(1, 1, 1, {ROWS})", BIDIRECTIONAL),
    "cleared": ("attention_mask = torch.zeros_like(attention_mask)", BIDIRECTIONAL),
    "cleared in place": ("attention_mask.zero_()", BIDIRECTIONAL),
    "a triangle": (f"attention_mask = hidden_states.new_full((1, 1, {ROWS}, {ROWS}), -1e9).triu(1)", CAUSAL),
}


@pytest.mark.parametrize(("line", "direction"), BY_HAND.values(), ids=BY_HAND)
def test_a_mask_made_by_hand_shows_its_direction_and_no_more(read, line, direction):
    reading = read(before_rotation(line))
    found = [(layer.spec.mask, layer.reach_is_known) for layer in reading.layers]
    assert found == [(MaskRule(direction), False)] * 2, reading.problem
    assert reading.layers[0].positions.frequencies


UNREAD = {
    "a mask changed in place": (before_rotation("attention_mask[..., :2] = 0"), "neither causal nor"),
    "a mask from weights": (before_rotation("attention_mask += hidden_states[..., :1]"), "by hand"),
    "a mask turned over": (
        before_rotation("attention_mask = attention_mask.mT"),
        "by hand|cannot be followed",
    ),
    "a window in its eager function": (
        {SCORES: f"    attn_weights = attn_weights.triu(-15)\n{SCORES}"},
        "cannot be followed",
    ),
    "no mask": (before_rotation("attention_mask = None"), "get no mask"),
    "a flag against its mask": ({"self.is_causal = True": "self.is_causal = False"}, "say that they are not"),
}


@pytest.mark.parametrize(("edits", "problem"), UNREAD.values(), ids=UNREAD)
def test_what_cannot_be_followed_is_unread(read, edits, problem):
    reading = read(edits)
    assert not reading.layers
    assert any(each in reading.problem for each in problem.split("|")), reading.problem


def test_a_layer_that_was_not_seen_borrows_no_other_layers_rule(read):
    skips = "        if self.layer_idx == 1:\n            return hidden_states, None\n"
    reading = read({BEFORE_ROTATION: skips + BEFORE_ROTATION})
    found = [reading.counterpart(LayerId(Component.TEXT, index), 64, False) for index in (0, 1)]
    assert [layer is not None for layer in found] == [True, False]


def test_experts_that_need_a_device_cannot_fail_a_reading(read):
    edits = {"        return down_proj": "        raise RuntimeError('no CUDA')"}
    assert read(edits).masks == [MaskRule(window=16)] * 2
