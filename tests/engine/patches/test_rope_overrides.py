"""An override of the rotation reaches the language model however it is written, or is refused."""

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.support import checkpoints

ROPE = {"rope_theta": 5e6, "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}
QWEN_VL = checkpoints.checkpoint(
    "Qwen2VLForConditionalGeneration", "qwen2_vl", {"text_config": checkpoints.SHAPE | ROPE}
)
YARN = {"rope_type": "yarn", "factor": 4.0}


def configured(configure, fields, overrides):
    return configure(fields, hf_overrides=overrides, max_model_len=None)


@hypothesis_settings(max_examples=12)
@given(
    nested=st.booleans(),
    key=st.sampled_from(["rope_scaling", "rope_parameters"]),
    type_key=st.sampled_from(["type", "rope_type"]),
    theta=st.sampled_from([None, "inside", "beside"]),
    states_length=st.booleans(),
)
def test_every_spelling_gives_one_rotation(configure, nested, key, type_key, theta, states_length):
    from vllm_attn_plugin.engine.state import forecast_of

    block = {type_key: "yarn", "factor": 4} | (
        {"original_max_position_embeddings": 512} if states_length else {}
    )
    fields = {key: block}
    {"inside": block, "beside": fields, None: {}}[theta]["rope_theta"] = 1e4
    config = configured(configure, QWEN_VL, {"text_config": fields} if nested else fields)
    rope, wanted = config.model_config.hf_text_config.rope_parameters, 1e4 if theta else 5e6
    assert (rope["rope_type"], rope["rope_theta"], rope["mrope_section"]) == ("yarn", wanted, [8, 12, 12])
    assert config.model_config.max_model_len == 2048
    read = forecast_of(config).reading.layers[0].positions
    assert read.frequencies[-1] == pytest.approx(wanted ** (-31 / 32) / 4, rel=1e-3)


def test_null_turns_scaling_off_and_keeps_theta(configure):
    fields = checkpoints.MISTRAL | {"rope_theta": 5e6, "rope_scaling": {"type": "linear", "factor": 2.0}}
    model = configured(configure, fields, {"rope_scaling": None}).model_config
    assert (model.hf_text_config.rope_parameters, model.max_model_len) == (
        {"rope_type": "default", "rope_theta": 5e6},
        512,
    )


def test_one_block_is_for_the_layers_that_see_everything(configure):
    fields = checkpoints.checkpoint("Gemma3ForCausalLM", "gemma3_text", checkpoints.INTERLEAVED)
    text = configured(configure, fields, {"rope_scaling": YARN}).model_config.hf_text_config
    types = {kind: block["rope_type"] for kind, block in text.rope_parameters.items()}
    assert types == {"full_attention": "yarn", "sliding_attention": "default"}


GPT2 = checkpoints.checkpoint("GPT2LMHeadModel", "gpt2", {})
USELESS = {
    "no rotation": (GPT2, {"rope_scaling": YARN}, "Leave that override out"),
    "no type": (checkpoints.MISTRAL, {"rope_scaling": {"factor": 4.0}}, '"rope_type": "yarn"'),
    "no text configuration": (checkpoints.MISTRAL, {"text_config": {"rope_scaling": YARN}}, "'{...}'"),
    "no kinds of layer": (
        checkpoints.MISTRAL,
        {"rope_parameters": {"full_attention": YARN}},
        '{"rope_parameters": {"rope_type": "yarn"',
    ),
}


@pytest.mark.parametrize(("fields", "overrides", "cure"), USELESS.values(), ids=USELESS)
def test_one_that_would_do_nothing_is_refused_with_its_cure(configure, fields, overrides, cure):
    with pytest.raises(ValueError, match="would do nothing") as raised:
        configured(configure, fields, overrides)
    assert cure in str(raised.value)
