"""Models that vLLM alone rotates wrongly match transformers, and no request can outrun the rotation."""

import inspect

import pytest
import torch
import transformers

from tests.support import tiny_models
from tests.support.engines import TOLERANCE, engine, generate, generation_error, token_prompts
from tests.support.pooling import embedding_errors, mean_pooling
from tests.support.tiny_models import DECODER_SHAPE, DENSE_LLAMA4, LLAMA4, SHAPE, tiny
from vllm_attn_plugin import settings

pytest.importorskip("vllm")

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
DYNAMIC = {
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
    "max_position_embeddings": 256,
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
MINISTRAL = tiny("Ministral3ForCausalLM", rope_parameters=YARN | {"llama_4_scaling_beta": 0.5})
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
}
EXAONE = tiny("Exaone4ForCausalLM", sliding_window=512, layer_types=["sliding_attention", "full_attention"])
NOMIC = {"activation_function": "swiglu", "rotary_emb_scale_base": None, "layer_norm_epsilon": 1e-12}
NOMIC |= dict.fromkeys(["mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias", "rotary_emb_interleaved"], False)
NOMIC |= {"n_inner": 128, "n_embd": 128, "n_layer": 2}
# The model, the engine's options, and the mend.
MENDED = {
    "Ministral 3's far queries": (MINISTRAL, {}, "query_scaling"),
    "Llama 4's far queries": (LLAMA4(floor_scale=32, attn_scale=0.5), {}, "query_scaling"),
    "Llama 4's far queries, beyond any step's rows, on transformers' code": (
        DENSE_LLAMA4(floor_scale=128),
        {"model_impl": "transformers"},
        "query_scaling",
    ),
    "EXAONE 4 without its window": (EXAONE, {"disable_sliding_window": True}, "rotation"),
    "DeepSeek V3 in halves": (
        tiny("DeepseekV3ForCausalLM", SHAPE | LATENT, num_key_value_heads=2, rope_interleave=False),
        {},
        "rotation",
    ),
}


def state(llm):
    from vllm_attn_plugin.engine.state import state_of

    return state_of(llm.llm_engine.vllm_config)


def findings(llm):
    return {(finding.name, finding.outcome.value) for finding in state(llm).findings}


@pytest.mark.parametrize("skipped", [False, True], ids=["mended", "skipped"])
@pytest.mark.parametrize(("build", "options", "mend"), MENDED.values(), ids=MENDED)
def test_a_mend_matches_the_reference(tmp_path, monkeypatch, build, options, mend, skipped):
    reference = build(tmp_path)
    monkeypatch.setenv(settings.SKIP_VARIABLE, mend * skipped)
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    with engine(tmp_path, max_num_batched_tokens=96, **options) as llm:
        assert findings(llm) == {(mend, "skipped" if skipped else "mended")}
        error = max(generation_error(output, reference) for output in generate(llm, token_prompts(200, 9)))
    assert error > 0.05 if skipped else error < TOLERANCE["float32"]


@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_mend_holds_on_two_ranks(tmp_path, parallelism):
    reference = MINISTRAL(tmp_path)
    with engine(tmp_path, **{parallelism: 2}) as llm:
        (output,) = generate(llm, token_prompts(200))
    assert generation_error(output, reference) < TOLERANCE["float32"]


def test_weights_that_were_permuted_for_another_layout_are_no_mismatch(tmp_path):
    LLAMA4()(tmp_path)
    with engine(tmp_path) as llm:
        assert not findings(llm) and all(layer.positions for layer in state(llm).layers.values())


@pytest.mark.parametrize("fault", ["fewer channels", "other pairs"])
def test_a_reference_that_may_be_the_wrong_side_is_not_followed(tmp_path, monkeypatch, fault):
    """Releases of transformers have dropped a partial rotation, and paired the wrong channels."""
    from vllm.model_executor.models import qwen3

    def get_rope(*args, own=qwen3.get_rope, rope_parameters, **options):
        narrow = {"partial_rotary_factor": 0.5} if fault == "fewer channels" else {}
        return own(*args, is_neox_style=bool(narrow), rope_parameters=rope_parameters | narrow, **options)

    tiny_models.qwen3(tmp_path)
    monkeypatch.setattr(qwen3, "get_rope", get_rope)
    with pytest.raises(NotImplementedError, match="trained as vLLM builds it, lift"), engine(tmp_path):
        pass


def test_a_rotation_that_old_transformers_gets_wrong_is_left_to_vllm(tmp_path, monkeypatch):
    from vllm_attn_plugin.models import disputes

    tiny("MistralForCausalLM")(tmp_path)
    monkeypatch.setitem(disputes.MISROTATED_BEFORE, "mistral", "99")
    with engine(tmp_path) as llm:
        assert (findings(llm), state(llm).not_compared) == ({("old_rotation", "disputed")}, ["positions"])
    with (
        pytest.raises(NotImplementedError, match="Upgrade transformers"),
        engine(tmp_path, model_impl="transformers"),
    ):
        pass


def test_llama_4_scales_no_query_if_the_user_says_so(tmp_path):
    LLAMA4(floor_scale=32)(tmp_path)
    with engine(tmp_path, override_generation_config={"attn_temperature_tuning": False}) as llm:
        assert not findings(llm)


@pytest.mark.parametrize(("rows", "expected"), [(127, set()), (512, {("query_scaling", "mended")})])
def test_a_token_is_not_scaled_by_its_row_in_the_step(tmp_path, rows, expected):
    """No position here is far enough to be scaled, but a long step's last rows are."""
    reference = DENSE_LLAMA4(floor_scale=128)(tmp_path)
    with engine(tmp_path, model_impl="transformers", max_model_len=100, max_num_batched_tokens=rows) as llm:
        outputs = generate(llm, token_prompts(60, 70, 80, 50))
        assert max(generation_error(output, reference) for output in outputs) < TOLERANCE["float32"]
        assert findings(llm) == expected


def test_a_block_that_is_given_its_positions_compiles_as_one_graph(tmp_path):
    from vllm_attn_plugin.engine.audit.positions.modules import number_by_position

    model = DENSE_LLAMA4(floor_scale=4)(tmp_path).model
    states, positions, layer = torch.randn(1, 6, 128), torch.arange(20, 26)[None], model.layers[1]
    cache = transformers.DynamicCache()
    cache.get_seq_length = lambda index: 20
    name = "cache" if "cache" in inspect.signature(layer.forward).parameters else "past_key_values"
    expected = layer(states, **{name: cache})
    assert not torch.allclose(layer(states), expected, atol=1e-3)
    layer.register_forward_pre_hook(number_by_position, with_kwargs=True)

    @torch.compile(fullgraph=True, dynamic=True, backend="eager")
    def step(states, positions):
        return layer(states, position_ids=positions, **{name: None})

    torch.testing.assert_close(step(states, positions), expected)


@pytest.mark.parametrize("impl", ["vllm", "transformers"])
@pytest.mark.parametrize("length", [256, 400, 512])
def test_a_request_within_the_trained_length_ignores_its_batch_and_the_limit(tmp_path, impl, length):
    reference = tiny("MistralForCausalLM", **DYNAMIC)(tmp_path)
    with engine(tmp_path, model_impl=impl, max_model_len=length) as llm:
        assert (("dynamic_rope", "disputed") in findings(llm)) == (length > 256)
        short, at_the_limit, longest = generate(llm, token_prompts(20, 248, length - 1))
    assert max(generation_error(each, reference) for each in (short, at_the_limit)) < TOLERANCE["float32"]
    assert longest.outputs[0].token_ids


def test_decoding_past_the_trained_length_is_as_in_transformers(tmp_path):
    reference = tiny("MistralForCausalLM", **DYNAMIC)(tmp_path)
    with engine(tmp_path) as llm:
        (output,) = generate(llm, token_prompts(250), max_tokens=30)
    prompt = torch.tensor([output.prompt_token_ids])
    expected = reference.generate(prompt, max_new_tokens=30, min_new_tokens=30, do_sample=False)
    assert output.outputs[0].token_ids == expected[0, 250:].tolist()


def test_an_encoder_scales_each_sequence_by_its_own_length(tmp_path):
    reference = tiny("NomicBertModel", SHAPE | NOMIC, **DYNAMIC)(tmp_path)
    with engine(tmp_path, **mean_pooling()) as llm:
        assert findings(llm) == {("rotation", "mended")}
        assert max(embedding_errors(llm, token_prompts(20, 300, 20, 512), reference)) < 1e-4


@pytest.mark.parametrize(("length", "disputed"), [(128, False), (512, True)])
def test_longrope_is_disputed_only_beyond_its_original_length(tmp_path, length, disputed):
    fields = {"rope_parameters": dict(LONGROPE), "original_max_position_embeddings": 128, "pad_token_id": 0}
    reference = tiny("Phi3ForCausalLM", **fields)(tmp_path)
    with engine(tmp_path, max_model_len=length) as llm:
        assert findings(llm) == ({("longrope", "disputed")} if disputed else set())
        (output,) = generate(llm, token_prompts(length - 20))
    assert generation_error(output, reference) < TOLERANCE["float32"]


def test_a_length_beyond_the_checkpoints_gets_its_rotation(tmp_path, monkeypatch):
    reference = tiny_models.qwen3(tmp_path, max_position_embeddings=64)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with engine(tmp_path, max_model_len=200) as llm:
        (output,) = generate(llm, token_prompts(190))
    assert generation_error(output, reference) < TOLERANCE["float32"]


def test_a_length_beyond_learned_positions_is_refused(tmp_path, monkeypatch):
    tiny("GPT2LMHeadModel", SHAPE)(tmp_path)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    refused = pytest.raises(NotImplementedError, match=r"Pass --max-model-len 512\. .*SKIP=position_table")
    with refused, engine(tmp_path, max_model_len=600):
        pass


def test_a_short_table_is_refused_in_a_model_with_no_reference(tmp_path, monkeypatch):
    from vllm_attn_plugin.models.reading import Reading

    tiny("MistralForCausalLM", **DYNAMIC)(tmp_path)
    monkeypatch.setattr("vllm_attn_plugin.engine.lifecycle.read_model", lambda _: Reading(problem="none"))
    with pytest.raises(NotImplementedError, match="Pass --max-model-len 256"), engine(tmp_path, strict=False):
        pass


def test_a_rotation_that_no_mend_makes_right_is_refused(tmp_path, monkeypatch):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    tiny_models.qwen3(tmp_path)
    rotate = RotaryEmbedding.forward
    monkeypatch.setattr(RotaryEmbedding, "forward", lambda self, at, *rows: rotate(self, at % 128, *rows))
    with pytest.raises(NotImplementedError, match="shows from position 256 on"), engine(tmp_path):
        pass


def test_the_log_says_what_was_compared(tmp_path, caplog):
    tiny_models.qwen3_5(tmp_path)
    with caplog.at_level("INFO", "vllm.attn_plugin"), engine(tmp_path):
        pass
    assert "sinks, alibi, positions.\nLeft to `vllm-attn verify --model`: linear attention" in caplog.text


NEW_YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}
OVERRIDES = {
    "the old key": ({"rope_scaling": NEW_YARN}, NEW_YARN),
    "the new key": ({"rope_parameters": NEW_YARN}, NEW_YARN),
    "the old name of the type": ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, NEW_YARN),
    "a theta beside it": ({"rope_scaling": NEW_YARN, "rope_theta": 1e4}, NEW_YARN | {"rope_theta": 1e4}),
    "a theta alone": ({"rope_theta": 1e4}, {"rope_type": "default", "rope_theta": 1e4}),
}


@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "Qwen2ForCausalLM"])
@pytest.mark.parametrize(("overrides", "block"), OVERRIDES.values(), ids=OVERRIDES)
def test_an_override_takes_effect(tmp_path, architecture, overrides, block):
    own = {"rope_type": "default", "rope_theta": 5e6}
    tiny(architecture, rope_parameters=dict(own))(tmp_path)
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(**DECODER_SHAPE, rope_parameters=own | block)
    reference = model_class.from_pretrained(tmp_path, config=config)
    length = 512 * block.get("factor", 1)
    with engine(tmp_path, hf_overrides=overrides, max_model_len=length) as llm:
        assert not findings(llm) and state(llm).checked
        (output,) = generate(llm, token_prompts(length // 3))
    assert generation_error(output, reference) < TOLERANCE["float32"]
