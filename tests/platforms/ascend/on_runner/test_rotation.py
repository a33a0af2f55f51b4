"""vllm-ascend's own rotary embeddings, and their mend."""

import json

import pytest
import transformers

from tests.support import tiny_models
from tests.support.engines import engine, generate, generation_error, token_prompts
from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.state import state_of

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize("skipped", [False, True], ids=["mended", "skipped"])
def test_yarn_is_truncated_as_in_transformers(tmp_path, monkeypatch, skipped):
    reference = tiny_models.qwen3(tmp_path, rope_parameters=dict(YARN))
    monkeypatch.setenv(settings.SKIP_VARIABLE, "rotation" * skipped)
    with engine(tmp_path, "auto") as llm:
        (rotary,) = llm.apply_model(lambda model: type(model.model.layers[0].self_attn.rotary_emb).__name__)
        (finding,) = state_of(llm.llm_engine.vllm_config).findings
        (output,) = generate(llm, token_prompts(300), max_tokens=2)
    assert rotary == "AscendYaRNRotaryEmbedding"
    assert (finding.name, finding.outcome.value) == ("rotation", "skipped" if skipped else "mended")
    assert (generation_error(output, reference) > 0.1) == skipped


def test_yarn_that_says_not_to_truncate_is_left_alone(tmp_path):
    tiny_models.qwen3(tmp_path, rope_parameters=YARN | {"truncate": False})
    with engine(tmp_path, "auto") as llm:
        state = state_of(llm.llm_engine.vllm_config)
    assert not state.findings and all(layer.positions for layer in state.layers.values())


def test_olmo_3s_sliding_layers_get_no_yarn_whatever_transformers_does(tmp_path):
    """transformers 5.5 gives them the checkpoint's one block, which is for the other layers."""
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    tiny_models.tiny("Olmo3ForCausalLM", **kinds)(tmp_path)
    fields = json.loads((file := tmp_path / "config.json").read_text())
    del fields["rope_parameters"]
    block = {name: value for name, value in YARN.items() if name != "rope_theta"}
    file.write_text(json.dumps(fields | {"rope_theta": 5e5, "rope_scaling": block}))
    with engine(tmp_path, "auto") as llm:
        sliding, full = state_of(llm.llm_engine.vllm_config).layers.values()
    assert [each.name for each in sliding.findings] == ["old_rotation"] * transformers.__version__.startswith(
        "5.5."
    )
    assert full.positions
