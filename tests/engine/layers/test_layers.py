"""vLLM's own attention layers on our backends, under the configuration of the model that has the rule."""

import pytest
import torch

from tests.support import checkpoints
from tests.support.layers import RealLayer, building, common_metadata, keys
from vllm_attn_plugin import settings

BIDIRECTIONAL_POOLING = {"runner": "pooling", "convert": "embed", "hf_overrides": {"is_causal": False}}


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch):
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")  # slow under Triton's interpreter


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    monkeypatch.setenv(settings.SKIP_VARIABLE, "unchecked")  # as DiffusionGemma is


def test_decoder_continues_from_its_cache(kernel, configure, strict):
    layer = RealLayer(configure(checkpoints.MISTRAL, kernel), per_layer_sliding_window=4)
    assert layer.layer.backend.name == f"PLUGIN_{kernel.upper()}"
    assert layer.seen(common_metadata([5], [5]))[2] == keys(0, 2)
    assert layer.seen(common_metadata([3], [8])) == [keys(2, 5), keys(3, 6), keys(4, 7)]


def test_hybrid_encoder_layer_ignores_the_causal_flag_and_writes_no_cache(kernel, configure, strict):
    config = configure(checkpoints.QWEN3_5, kernel, **BIDIRECTIONAL_POOLING)
    layer = RealLayer(config, attn_type="encoder_only")
    assert layer.seen(common_metadata([5, 3], [5, 3], causal=True)) == [keys(0, 4)] * 5 + [keys(0, 2)] * 3
    assert not layer.layer.kv_cache.any()


def test_causal_pooling_reads_a_cached_prefix(kernel, configure, strict):
    config = configure(checkpoints.MISTRAL, kernel, runner="pooling", convert="embed")
    assert config.cache_config.enable_prefix_caching
    layer = RealLayer(config)
    layer.seen(common_metadata([16], [16]))
    assert layer.seen(common_metadata([2], [18])) == [keys(0, 16), keys(0, 17)]


def test_gemma4_clamps_spans_on_sliding_layers_and_has_none_on_full_ones(kernel, configure, strict):
    config = configure(checkpoints.GEMMA4, kernel)
    sliding = RealLayer(config, per_layer_sliding_window=4, mm_prefix_clamp_sliding_window=True)
    common = common_metadata([12], [12], mm_req_doc_ranges={0: [(2, 9)]})
    seen = sliding.seen(common)
    assert [seen[2], seen[9], seen[10]] == [keys(0, 9), keys(6, 9), keys(7, 10)]

    # The reference says so, whatever the step holds and however vLLM builds the layer.
    narrow = {"text_config": checkpoints.GEMMA4["text_config"] | {"global_head_dim": 64}}
    full = RealLayer(configure(checkpoints.GEMMA4 | narrow, kernel), index=3, scale=1.0)
    assert full.seen(common) == [keys(0, row) for row in range(12)]


def test_a_layers_own_flag_decides_on_its_spans(configure):
    from vllm_attn_plugin.engine.compat import layers_opt_out_of_spans

    if not layers_opt_out_of_spans():
        pytest.skip("this engine's layers have no flag of their own")
    layer = RealLayer(configure(checkpoints.GEMMA4), use_mm_prefix=False)
    common = common_metadata([12], [12], mm_req_doc_ranges={0: [(2, 9)]})
    assert layer.seen(common)[2] == keys(0, 2)
    # As Gemma 4's slot-decision model does, once its layers are built.
    layer.layer.use_mm_prefix = layer.layer.doc_range_segments = True
    with building(layer.config):
        layer.group.create_metadata_builders(layer.config, torch.device("cpu"))
    assert layer.seen(common)[2] == keys(0, 9)


def test_a_slot_decision_models_full_layers_get_its_prompts_blocks(configure):
    config = configure(checkpoints.QWEN2)
    config.scheduler_config.scheduler_cls = "vllm.v1.core.sched.prefix_lm_scheduler.PrefixLMScheduler"
    common = common_metadata([8], [8], mm_req_doc_ranges={0: [(0, 4), (5, 7)]})
    assert RealLayer(config).seen(common) == [keys(0, 4)] * 5 + [keys(0, 7)] * 3


@pytest.mark.parametrize(
    "carried", [{"mm_req_doc_ranges": {0: [(1, 5)]}}, {"causal": False}], ids=["spans", "a flag"]
)
def test_what_a_step_carries_never_widens_a_rule(kernel, configure, strict, carried):
    layer = RealLayer(configure(checkpoints.QWEN2, kernel), index=0)
    assert layer.seen(common_metadata([6], [6], **carried)) == [keys(0, row) for row in range(6)]


def test_rswa_gets_past_its_config_hook_and_keeps_the_prompt(kernel, configure):
    from vllm.model_executor.layers.attention.rswa_attention import RSWAAttention

    config = configure(checkpoints.UNLIMITED_OCR, attention_backend=f"PLUGIN_{kernel.upper()}")
    assert not config.cache_config.enable_prefix_caching  # the rest of the hook ran
    layer = RealLayer(config, RSWAAttention, rswa_window=3)
    assert layer.layer.backend.name == f"PLUGIN_{kernel.upper()}"
    seen = layer.seen(common_metadata([10], [10], rswa_prefix_lens=torch.tensor([4], dtype=torch.int32)))
    assert [seen[3], seen[9]] == [keys(0, 3), keys(0, 3) + keys(7, 9)]


def test_diffusion_gemma_mixes_causal_and_bidirectional_requests(kernel, configure, strict):
    from vllm.model_executor.models.diffusion_gemma import DiffusionGemmaModelState

    config = configure(checkpoints.DIFFUSION_GEMMA, kernel, max_num_seqs=2)
    config.model_config.try_get_generation_config = lambda: {"stability_threshold": 1}
    state = DiffusionGemmaModelState(config, torch.nn.Module(), None, torch.device("cpu"))
    layer = RealLayer(config, per_layer_sliding_window=2, mm_prefix_clamp_sliding_window=True)
    assert layer.layer.backend.name == f"PLUGIN_{kernel.upper()}"

    common, expected = common_metadata([6, 6], [6, 6]), {True: keys(2, 3), False: keys(2, 4)}
    for phases in ([True, False], [False, True]):
        state.diffusion_states.is_encoder_phase[:] = torch.tensor(phases)
        seen = layer.seen(common, layer.step_from(state, common))
        assert [seen[3], seen[6 + 3]] == [expected[causal] for causal in phases]


def test_a_chunk_that_ends_inside_a_span_reads_no_key_beyond_it(configure):
    layer = RealLayer(configure(checkpoints.GEMMA3))
    cut = common_metadata([5], [5], mm_req_doc_ranges={0: [(3, 6), (7, 9)]})
    assert layer.seen(cut)[3] == keys(0, 4)
