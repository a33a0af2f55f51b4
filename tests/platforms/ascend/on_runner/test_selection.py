"""What each layer gets on vllm-ascend's real platform, and what is refused."""

import pickle
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch_npu
from vllm import distributed
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.v1.attention.selector import get_attn_backend
from vllm_ascend import _build_info
from vllm_ascend.ascend_config import init_ascend_config
from vllm_ascend.distributed.parallel_state import destroy_ascend_model_parallel, init_ascend_model_parallel
from vllm_ascend.platform import NPUPlatform

from tests.platforms.ascend.on_runner.device import HAS_V1_RUNNER, WORKER
from tests.platforms.ascend.on_runner.models import Silent
from tests.support import checkpoints
from tests.support.checkpoints import checkpoint
from tests.support.forecasts import DOMYN, ZAYA, assert_start_up_follows_forecasts
from tests.support.layers import RealLayer, building, configure, plugin, selected_again, selections  # noqa: F401
from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import policy
from vllm_attn_plugin.engine.selection.selector import select_kinds, select_model
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.platforms.ascend import release
from vllm_attn_plugin.platforms.ascend.backend import NpuAscendBackend
from vllm_attn_plugin.platforms.ascend.policy import AscendPolicy
from vllm_attn_plugin.platforms.ascend.stock import CAUSAL_WINDOW, ENCODER_WINDOW, SPAN_STEPS
from vllm_attn_plugin.platforms.detection import platform_name

# ruff: noqa: F811

PLAIN, WINDOWED = checkpoints.QWEN2, checkpoints.MISTRAL
CAPPED = checkpoint("Gemma2ForCausalLM", "gemma2", head_dim=64)
newer_vllm = pytest.mark.skipif(HAS_V1_RUNNER, reason="vLLM 0.23 does not have it")
POOLING = {"runner": "pooling", "convert": "embed", "hf_overrides": {"is_causal": False}}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
STOCK = "vllm_ascend.attention.attention_v1.AscendAttentionBackend"
OURS = "vllm_attn_plugin.platforms.ascend.backend.NpuAscendBackend"


def backend_of(config, **layer):
    with building(config):
        return ".".join(get_attn_backend(64, config.model_config.dtype, "auto", **layer).full_cls_name())


def build_layers(config, folder):
    """The model's layers as a worker would construct them, without weights."""
    import_module(WORKER.rpartition(".")[0])  # which applies vllm-ascend's patches
    try:
        with building(config):
            init_ascend_config(config)
            distributed.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
            init_ascend_model_parallel(config.parallel_config)
            initialize_model(config)
    finally:
        destroy_ascend_model_parallel()
        distributed.cleanup_dist_env_and_memory()
    return list(state_of(config).layers.values())


def test_the_platform_stays_vllm_ascends_and_its_subclasses_are_known(monkeypatch):
    assert type(current_platform) is NPUPlatform
    monkeypatch.setattr("vllm.platforms.current_platform", type("OmniPlatform", (NPUPlatform,), {})())
    assert isinstance(policy.host_policy(), AscendPolicy) and platform_name() == "ascend"


@pytest.mark.parametrize(
    ("model", "options", "mends"),
    [
        (PLAIN, {}, [()]),
        (PLAIN, {"speculative_config": NGRAM}, [()]),
        (PLAIN, {"prefill_context_parallel_size": 2}, [()]),
        (PLAIN, {"attention_backend": "FLASH_ATTN"}, [()]),
        (PLAIN, POOLING, [()]),
        (WINDOWED | {"sliding_window": 512}, {}, [()]),
        pytest.param(checkpoints.QWEN3_5, POOLING, [()], marks=newer_vllm),
        pytest.param(checkpoints.DIFFUSION_GEMMA, {}, [(), ()], marks=newer_vllm),
        (WINDOWED, {}, [(CAUSAL_WINDOW,)]),
        (WINDOWED, {"speculative_config": NGRAM}, [(CAUSAL_WINDOW,)]),
        pytest.param(WINDOWED, {"prefill_context_parallel_size": 2}, [(CAUSAL_WINDOW,)], marks=newer_vllm),
        (checkpoints.GPT_OSS, {"dtype": "bfloat16"}, [(CAUSAL_WINDOW,), ()]),
        (checkpoints.MODERNBERT, {}, [(), (ENCODER_WINDOW,)]),
        (checkpoints.MODERNBERT, {"attention_backend": "FLASH_ATTN"}, [(), (ENCODER_WINDOW,)]),
        (checkpoints.GEMMA3, {"speculative_config": NGRAM}, [(SPAN_STEPS, CAUSAL_WINDOW), (SPAN_STEPS,)]),
        (checkpoints.GEMMA4, {}, [(SPAN_STEPS, CAUSAL_WINDOW), ()]),
    ],
)
def test_auto_leaves_to_stock_what_is_right_or_can_be_mended(configure, model, options, mends):
    config = configure(model, **options)
    assert backend_of(config) == STOCK
    assert sorted(each.mends for each in selections(config)) == sorted(mends)
    assert all(len(each.stock_faults) == len(each.mends) and not each.lost for each in selections(config))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        pytest.param(checkpoints.UNLIMITED_OCR, {}, "ignores a prefix", marks=newer_vllm),
        (CAPPED, {}, "ignores soft cap"),
        (CAPPED, {"speculative_config": NGRAM}, "ignores soft cap"),
        (checkpoint("BloomForCausalLM", "bloom"), {}, "ignores ALiBi"),
        (WINDOWED | {"sliding_window": 1}, {}, "one key too many"),
        (PLAIN, {"dtype": "float32"}, "take float32"),
        (PLAIN | {"head_dim": 72}, {}, "heads of size 72"),
        (checkpoints.GPT_OSS, {}, "sinks, except in bfloat16"),
    ],
)
def test_auto_replaces_what_stock_cannot_do_but_never_from_a_drafter(configure, model, options, reason):
    config = configure(model, **options)
    assert backend_of(config) == OURS
    assert any(reason in fault for each in selections(config) for fault in each.stock_faults)
    assert not any(each.kernel for each in selected_again(config, drafter=True))


def test_explain_foretells_start_up(configure):
    assert_start_up_follows_forecasts(configure, "ascend")


@newer_vllm
@pytest.mark.parametrize("model", [ZAYA, DOMYN], ids=["hybrid_sliding", "window_sizes"])
def test_a_window_is_mended_however_the_checkpoint_states_it(configure, model, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.models.zaya.ZayaSparseMoeBlock", Silent)
    config = configure(model, dtype="bfloat16")
    layers = build_layers(config, tmp_path)
    assert [each.selection.mends for each in layers] == [(), (CAUSAL_WINDOW,)] * 2


def test_a_drafters_window_is_mended_but_it_gets_no_spans(configure):
    drafters = selected_again(configure(checkpoints.GEMMA3), drafter=True)
    assert sorted(each.mends for each in drafters) == [(), (CAUSAL_WINDOW,)]


@newer_vllm
def test_auto_replaces_a_hybrid_encoder_from_a_release_that_predates_them(configure, monkeypatch, tmp_path):
    monkeypatch.setattr(release.resources, "files", lambda package: tmp_path)
    assert "bidirectional layers as causal" in select_model(configure(checkpoints.QWEN3_5, **POOLING)).reason


def test_auto_leaves_a_model_that_vllm_ascend_builds_around_its_own_attention(configure):
    config = configure(WINDOWED)
    config.model_config._architecture = "Step5ForCausalLM"
    assert not any(each.is_ours for each in selected_again(config))


def test_mla_and_sparse_layers_stay_with_vllm_ascend_even_when_a_kernel_is_named(configure):
    config = configure(PLAIN, "ascend")
    assert backend_of(config) == OURS
    assert backend_of(config, use_mla=True).endswith(".AscendMLABackend")
    assert backend_of(config, use_mla=True, use_sparse=True).endswith(".AscendSFABackend")


@pytest.mark.parametrize("name", ["PLUGIN_ASCEND", "PLUGIN_TORCH"])
def test_the_flag_outlives_the_reset_and_the_trip_to_a_worker(configure, name):
    config = pickle.loads(pickle.dumps(configure(PLAIN, attention_backend=name)))
    with building(config):
        layer = Attention(2, 64, 0.125, prefix="layers.0.attn")
    assert layer.backend.name == name
    assert layer.attn_backend.get_kv_cache_shape(3, 128, 2, 64) == (2, 3, 128, 2, 64)
    assert layer.attn_backend.get_supported_kernel_block_sizes() == [128]


@pytest.mark.parametrize("asked", [{}, {"cudagraph_mode": "FULL"}, {"cudagraph_mode": "FULL_DECODE_ONLY"}])
def test_mends_keep_the_graph_mode_except_that_an_image_is_never_replayed(configure, asked):
    plain, windowed, images = (
        configure(model, compilation_config=dict(asked)).compilation_config.cudagraph_mode
        for model in (PLAIN, WINDOWED, checkpoints.GEMMA3)
    )
    assert plain.has_full_cudagraphs() and windowed == plain
    assert images == (CUDAGraphMode.FULL_DECODE_ONLY if plain == CUDAGraphMode.FULL else plain)


@pytest.mark.parametrize(
    ("asked", "settled"),
    [
        ({}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL"}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0}, "NONE"),
    ],
)
def test_a_kernel_that_cannot_replay_stays_out_of_graphs_and_says_so(configure, asked, settled):
    config = configure(WINDOWED, "torch", compilation_config=dict(asked))
    assert config.compilation_config.cudagraph_mode == CUDAGraphMode[settled]
    assert config.compilation_config.splitting_ops_contain_attention() or settled == "NONE"
    assert {each.lost for each in selections(config)} == {("full graphs",)}


def test_a_replaced_layer_keeps_full_graphs_only_where_the_runner_would_update_its_calls(configure):
    config = configure(CAPPED)
    assert config.compilation_config.cudagraph_mode.has_full_cudagraphs() != HAS_V1_RUNNER
    assert {each.lost for each in selections(config)} == {("full graphs",) * HAS_V1_RUNNER}


@newer_vllm
def test_a_head_major_cache_is_refused(configure, monkeypatch):
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout

    config = configure(WINDOWED, "ascend")
    layouts = get_supported_kv_cache_layouts([NpuAscendBackend])
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "HND")
    with pytest.raises(ValueError, match="VLLM_KV_CACHE_LAYOUT"):
        resolve_kv_cache_layout(config, [[layout.name for layout in layouts]])


OTHER_ATTENTION = [
    pytest.param({"kv_cache_dtype": "int8"}, "kv_cache_dtype=int8", marks=newer_vllm),
    ({"additional_config": {"xlite_graph_config": {"enabled": True}}}, "xlite_graph_config"),
    (
        {"additional_config": {"rl_config": {"enabled": True, "enable_training_consistency": True}}},
        "enable_training_consistency",
    ),
]
SHARDING = [
    ({"prefill_context_parallel_size": 2}, "prefill_context_parallel_size=2"),
    ({"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "decode_context_parallel_size=2"),
]
ONE_KEY_HEAD = {"num_key_value_heads": 1}


@pytest.mark.parametrize(("options", "named"), OTHER_ATTENTION + SHARDING * HAS_V1_RUNNER)
def test_a_window_is_refused_under_options_that_bypass_its_mend(configure, options, named):
    with pytest.raises(
        NotImplementedError, match=f"not honour a window with {named}.*SKIP=ascend_stock_fault"
    ):
        configure(WINDOWED | ONE_KEY_HEAD, **options)


@pytest.mark.parametrize(("options", "named"), OTHER_ATTENTION + SHARDING)
def test_stock_only_options_are_refused_where_our_kernel_is_needed_or_named(configure, options, named):
    images = checkpoints.GEMMA3 | {"text_config": checkpoints.GEMMA3["text_config"] | ONE_KEY_HEAD}
    for model, fault in ((CAPPED | ONE_KEY_HEAD, "soft cap"), (images, "spans")):
        with pytest.raises(NotImplementedError, match=f"ignores {fault}.*supports {named}"):
            configure(model, **options)
    with pytest.raises(NotImplementedError, match=named):
        configure(PLAIN | ONE_KEY_HEAD, "ascend", **options)


def test_batch_invariance_keeps_a_window_but_not_spans(configure, monkeypatch):
    config = configure(checkpoints.GEMMA3)
    windowed = configure(WINDOWED)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    select_kinds(config)
    select_kinds(windowed)
    assert not list(AscendPolicy().problems(windowed, select_model(windowed)))
    assert "VLLM_BATCH_INVARIANT" in str(next(AscendPolicy().problems(config, select_model(config))))


def test_a_checkpoints_own_cache_quantisation_is_refused_for_a_window(configure, monkeypatch):
    def detect(config):
        config.quant_config = SimpleNamespace(enable_c8_quant=True, quant_description={})

    monkeypatch.setattr("vllm_ascend.quantization.utils.maybe_auto_detect_quantization", detect)
    configure(PLAIN)
    with pytest.raises(NotImplementedError, match="a window with a checkpoint that quantises its KV cache"):
        configure(WINDOWED)


def test_a_flag_for_the_stock_backend_is_refused_where_that_is_wrong_unless_lifted(configure, monkeypatch):
    with pytest.raises(NotImplementedError, match=r"ignores soft cap.*--attention-backend FLASH_ATTN"):
        configure(CAPPED, attention_backend="FLASH_ATTN")
    monkeypatch.setenv(settings.SKIP_VARIABLE, "ascend_stock_fault")
    configure(CAPPED, attention_backend="FLASH_ATTN")


def test_the_310p_is_refused_by_name(configure, monkeypatch):
    monkeypatch.setattr(_build_info, "__device_type__", "_310P")
    monkeypatch.setattr(torch_npu.npu, "DEVICE_NAME", "Ascend310P3")
    assert select_model(configure(PLAIN)).kernel is None
    for model in (checkpoints.MODERNBERT, WINDOWED):
        with pytest.raises(NotImplementedError, match=r"Ascend 310P.*A2 or A3"):
            configure(model)
    with pytest.raises(NotImplementedError, match="torch kernel does not support the Ascend 310P"):
        configure(PLAIN, "torch")
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    with pytest.raises(RuntimeError, match="Ascend310P3"):
        configure(PLAIN, "ascend")


@pytest.mark.parametrize("text_only", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}])
def test_a_model_that_is_wrong_only_with_images_serves_text(configure, monkeypatch, text_only):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(NotImplementedError, match=r"ignores spans.*--language-model-only"):
        configure(checkpoints.GEMMA3, dtype="bfloat16")
    assert not configure(checkpoints.GEMMA3, dtype="bfloat16", **text_only).model_config.is_mm_prefix_lm


@newer_vllm
def test_a_fault_that_only_a_built_layer_shows_is_refused_if_it_cannot_be_mended(configure):
    config = configure(PLAIN, additional_config={"xlite_graph_config": {"enabled": True}})
    with pytest.raises(NotImplementedError, match="not honour a window with xlite_graph_config"):
        RealLayer(config, per_layer_sliding_window=8)


def test_each_step_of_the_platforms_check_is_skipped_by_its_own_name(configure, monkeypatch):
    monkeypatch.setenv(settings.SKIP_VARIABLE, "ascend_config")
    full = {"compilation_config": {"cudagraph_mode": "FULL"}}
    assert configure(checkpoints.GEMMA3, **full).compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"
    assert configure(PLAIN, "torch").compilation_config.cudagraph_mode.has_full_cudagraphs()
