"""Models that vLLM alone gets right stay right: no mend fires on them, and none is refused."""

import json

import pytest
import transformers

from tests.support import tiny_models
from tests.support.engines import assert_generates_like, engine, engine_config, generate, token_prompts
from tests.support.remote_code import SCALES_QUERIES, add_code, cached_repository
from tests.support.tiny_models import DECODER_SHAPE

pytest.importorskip("vllm")

NATIVE = {"trust_remote_code": True, "model_impl": "vllm"}


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


def assert_left_alone(folder, reference, not_compared=(), **options):
    from vllm_attn_plugin.engine.state import state_of

    with engine(folder, **options) as llm:
        state = state_of(llm.llm_engine.vllm_config)
        assert (state.checked, state.findings, tuple(state.not_compared)) == (True, [], not_compared)
        assert_generates_like(reference, generate(llm, token_prompts(70)))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_ministrals_layout(tmp_path):
    layer_types = ["full_attention"] + ["sliding_attention"] * 3
    fields = DECODER_SHAPE | {"num_hidden_layers": 4, "sliding_window": 16, "layer_types": layer_types}
    reference = tiny_models.save(
        transformers.MinistralForCausalLM, transformers.MinistralConfig(**fields), tmp_path
    )
    edit_config(tmp_path, architectures=["MistralForCausalLM"], model_type="mistral")
    assert_left_alone(tmp_path, reference)


def test_a_window_that_an_override_turns_off(tmp_path):
    config = transformers.Qwen3Config(**DECODER_SHAPE)
    reference = tiny_models.save(transformers.Qwen3ForCausalLM, config, tmp_path)
    layer_types = ["full_attention", "sliding_attention"]
    edit_config(tmp_path, use_sliding_window=True, sliding_window=16, layer_types=layer_types)
    assert_left_alone(tmp_path, reference, hf_overrides={"use_sliding_window": False})


def test_remote_code_that_scales_its_queries(tmp_path):
    reference = tiny_models.mistral(tmp_path)
    add_code(tmp_path, "Mistral", SCALES_QUERIES)
    assert_left_alone(tmp_path, reference, **NATIVE)


def test_a_scale_that_cannot_be_followed_is_reported_and_not_mended(tmp_path, caplog):
    reference = tiny_models.mistral(tmp_path)
    hidden = {"query_states * self.scaling": "query_states * query_states.new_full([1], self.scaling)"}
    add_code(tmp_path, "Mistral", SCALES_QUERIES | hidden)
    assert_left_alone(tmp_path, reference, ("scale",), **NATIVE)
    assert [each.levelname for each in caplog.records if "not compared: scale" in each.message] == ["WARNING"]


def test_a_causal_checkpoint_that_also_has_a_bidirectional_class(tmp_path):
    reference = tiny_models.mistral(tmp_path)
    encoder = (
        "class Encoder(MistralModel):\n"
        "    def __init__(self, config):\n"
        "        config.is_causal = False\n"
        "        super().__init__(config)\n"
    )
    autos = {"AutoModel": "modeling.Encoder", "AutoModelForCausalLM": "modeling.{0}ForCausalLM"}
    add_code(tmp_path, "Mistral", {"class MistralForCausalLM": f"{encoder}\nclass MistralForCausalLM"}, autos)
    assert_left_alone(tmp_path, reference, **NATIVE)
    from vllm_attn_plugin.engine.audit.forecast import is_encoder

    assert is_encoder(engine_config(tmp_path, runner="pooling", **NATIVE))


@pytest.mark.parametrize("pin", ["revision", "code_revision"])
def test_only_the_pinned_commits_code_runs(tmp_path, monkeypatch, pin):
    from vllm_attn_plugin.engine.state import forecast_of

    commits = {letter * 40: tmp_path / letter for letter in "ab"}
    for folder in commits.values():
        tiny_models.mistral(folder)
        add_code(folder, "Mistral", {"class MistralMLP": f"open('{folder}/ran', 'w')\nclass MistralMLP"})
    cached_repository(tmp_path / "hub", "someone/model", commits)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = engine_config("someone/model", skip_tokenizer_init=True, **NATIVE, **{pin: "a" * 40})
    assert forecast_of(config).reading.layers
    assert [(folder / "ran").exists() for folder in commits.values()] == [True, False]
