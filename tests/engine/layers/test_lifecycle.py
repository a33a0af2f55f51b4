"""Start-up decides once, keeps what it knows in one object, and knows which layer is which."""

import pickle

import pytest
import torch

from tests.support import checkpoints as models
from tests.support.layers import HEAD_SIZE, HEADS, RealLayer, building, kinds, selections
from vllm_attn_plugin.models.comparison import Mismatch
from vllm_attn_plugin.models.identity import Component, LayerId, layer_index


def built_layers(config):
    from vllm_attn_plugin.engine.state import state_of

    return list(state_of(config).layers.values())


@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_e4m3", "fp8_e5m2"])
def test_the_forecast_has_the_cache_dtype_of_the_built_layer(configure, cache):
    from vllm.model_executor.layers.attention import Attention

    config = configure(models.QWEN2, kv_cache_dtype=cache)
    with building(config):
        Attention(HEADS, HEAD_SIZE, 0.125, prefix="layers.0.attn", cache_config=config.cache_config)
    assert kinds(config)[0].spec.kv_dtype == built_layers(config)[0].spec.kv_dtype


def test_a_model_is_read_and_foretold_once_and_workers_get_the_result(configure, monkeypatch):
    from vllm_attn_plugin.engine import lifecycle

    config = configure(models.MISTRAL)
    for stage in ("read_model", "layer_kinds"):
        monkeypatch.setattr(lifecycle, stage, lambda *_: pytest.fail("decided again"))
    in_worker = pickle.loads(pickle.dumps(config))
    in_worker.try_verify_and_update_config()
    RealLayer(in_worker, index=0, per_layer_sliding_window=9)
    assert (kinds(in_worker), selections(in_worker)) == (kinds(config), selections(config))
    assert built_layers(in_worker)[0].mends == ("window",)
    assert not built_layers(config)


def test_a_configuration_from_before_the_plugin_was_loaded_is_still_audited(configure):
    config = configure(models.MISTRAL)
    del config.compilation_config._vllm_attn_plugin_state
    assert RealLayer(config, index=0, per_layer_sliding_window=9).layer.sliding_window == 4


def test_a_towers_layer_is_not_taken_for_the_text_layer_of_its_number(configure, monkeypatch):
    from vllm import distributed
    from vllm.model_executor.models.interfaces import SupportsMultiModal

    class Model(torch.nn.Module, SupportsMultiModal):
        pass

    monkeypatch.setattr(distributed, "get_pp_group", lambda: type("Group", (), {"is_first_rank": True}))
    config = configure(models.GEMMA3)
    scale = config.model_config.hf_text_config.query_pre_attn_scalar**-0.5
    with Model()._mark_tower_model(config, "image"):
        tower = RealLayer(config, index=0, scale=scale, per_layer_sliding_window=9)
    text = RealLayer(config, index=1, scale=scale, per_layer_sliding_window=9)
    assert (tower.layer.sliding_window, text.layer.sliding_window) == (9, 4)
    assert [each.id for each in built_layers(config)] == [
        LayerId(Component.TOWER, 0),
        LayerId(Component.TEXT, 1),
    ]


@pytest.mark.parametrize(
    ("path", "index"),
    [
        ("model.layers.3.self_attn.attn", 3),
        ("model.layers.3.self_attn.1.attn", 3),
        ("models.0.layers.5.attn", 5),
        ("transformer.h.2.attn", 2),
        ("7.attn", 7),
        ("qwen2.attn", None),
    ],
)
def test_a_layers_index(path, index):
    assert layer_index(path) == index


def test_a_mismatch_in_any_field_mends_it(configure):
    spec = kinds(configure(models.MISTRAL))[0].spec
    mismatch = Mismatch("scores.sinks", "sinks", "no sinks", {"scores.sinks": True, "value_size": 32})
    mended = mismatch.mended(spec)
    assert (mismatch.name, mended.scores.sinks, mended.value_size, mended.mask) == (
        "sinks",
        True,
        32,
        spec.mask,
    )
