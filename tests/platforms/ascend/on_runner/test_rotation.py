"""vllm-ascend's own rotary embeddings, and their mend."""

import pytest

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
