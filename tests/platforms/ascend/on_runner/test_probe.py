"""The layer probe on vllm-ascend's own backend, with the plugin's corrections."""

import pytest

from tests.support import tiny_models
from tests.support.engines import engine
from tests.support.planted import planted
from tests.support.sabotage import sabotage
from vllm_attn_plugin.engine.probe.layer_probe import probe_model
from vllm_attn_plugin.engine.state import state_of


@pytest.mark.parametrize("build", [tiny_models.gemma3, tiny_models.modernbert])
def test_mended_layers_pass_and_leave_the_cache_empty(tmp_path, build):
    build(tmp_path)
    with engine(tmp_path, "auto", dtype="bfloat16", max_model_len=300) as llm:
        config = llm.llm_engine.vllm_config
        state, layers = state_of(config), config.compilation_config.static_forward_context
        assert any(built.selection.mends for built in state.layers.values())
        assert state.probed == dict.fromkeys(state.layers, "passed")
        (results,) = llm.collective_rpc(probe_model)
        assert [(result.verdict, result.text) for result in results] == [("passed", "")] * len(layers)
        # Block 0 takes the warm-up's writes.
        assert not any(part[1:].any() for layer in layers.values() for part in layer.kv_cache)


def test_a_mend_that_no_longer_fits_the_operator_stops_start_up(tmp_path, monkeypatch):
    tiny_models.mistral(tmp_path)
    sabotage(monkeypatch, "ascend", "window one key too wide")
    said = (
        r"ascend_causal_window, is wrong: row 24 saw keys 0..24; the model asks for 1..24.*correction_probe"
    )
    with pytest.raises(RuntimeError, match=said), engine(tmp_path, "auto"):
        pass


def test_image_steps_are_self_checked_to_the_deployments_limits(tmp_path):
    tiny_models.gemma3(tmp_path)
    options = {"dtype": "bfloat16", "max_num_seqs": 80, "max_num_batched_tokens": 256}
    refused = pytest.raises(RuntimeError, match=r"The ascend kernel .* failed its self-check")
    with planted("wrong beyond 64 sequences"), refused, engine(tmp_path, "auto", **options):
        pass


def test_a_plain_model_on_a_broken_stock_backend_does_not_start(tmp_path, monkeypatch):
    tiny_models.qwen3(tmp_path)
    sabotage(monkeypatch, "ascend", "ignored mask")
    said = (
        r"on the stock backend, is wrong: row 0 saw keys 0..19; the model asks for 0\. Set .*SKIP=wrong_layer"
    )
    with pytest.raises(RuntimeError, match=said), engine(tmp_path, "auto"):
        pass
