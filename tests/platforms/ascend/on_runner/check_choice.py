"""Who gets a model on vllm-ascend's real platform, and what is refused."""

import pickle

import pytest
import torch_npu
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.attention.selector import get_attn_backend
from vllm_ascend import _build_info
from vllm_ascend.platform import NPUPlatform

from tests.support import checkpoints
from tests.support.checkpoints import checkpoint
from tests.support.layers import building, configure, plugin  # noqa: F401
from vllm_attn_plugin import settings
from vllm_attn_plugin.engine import policy
from vllm_attn_plugin.engine.selection import choose
from vllm_attn_plugin.platforms.ascend import stock
from vllm_attn_plugin.platforms.ascend.backend import AscendBackend
from vllm_attn_plugin.platforms.ascend.policy import AscendPolicy

# ruff: noqa: F811

PLAIN, WINDOWED = checkpoints.QWEN2, checkpoints.MISTRAL
POOLING = {"runner": "pooling", "convert": "embed", "hf_overrides": {"is_causal": False}}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
STOCK = "vllm_ascend.attention.attention_v1.AscendAttentionBackend"
OURS = "vllm_attn_plugin.platforms.ascend.backend.AscendBackend"


def backend_of(config, **layer):
    with building(config):
        return ".".join(get_attn_backend(64, config.model_config.dtype, "auto", **layer).full_cls_name())


def test_the_platform_stays_vllm_ascends_and_its_subclasses_are_known(monkeypatch):
    assert type(current_platform) is NPUPlatform
    monkeypatch.setattr(policy, "current_platform", type("OmniPlatform", (NPUPlatform,), {})())
    assert isinstance(policy.current_policy(), AscendPolicy)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (checkpoints.GEMMA3, {"dtype": "bfloat16"}, "ignores spans"),
        (checkpoints.MODERNBERT, {}, "ignores a window in an encoder"),
        (checkpoints.UNLIMITED_OCR, {}, "ignores a prefix"),
        (PLAIN | {"attn_logit_softcapping": 30.0}, {}, "ignores soft cap"),
        (checkpoint("BloomForCausalLM", "bloom"), {}, "ignores ALiBi"),
        (WINDOWED, {}, "too many keys"),
        (PLAIN, {"dtype": "float32"}, "no float32"),
        (PLAIN | {"head_dim": 72}, {}, "heads of size 72"),
    ],
)
def test_auto_takes_what_the_stock_backend_gets_wrong(configure, model, options, reason):
    config = configure(model, **options)
    assert reason in choose(config).reason
    assert backend_of(config) == OURS


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (PLAIN, {}),
        (PLAIN, {"speculative_config": NGRAM}),
        (PLAIN, {"prefill_context_parallel_size": 2}),
        (PLAIN, {"attention_backend": "FLASH_ATTN"}),
        (PLAIN, POOLING),
        (WINDOWED | {"sliding_window": 512}, {}),
        (checkpoints.QWEN3_5, POOLING),
        (checkpoints.DIFFUSION_GEMMA, {}),
    ],
)
def test_auto_leaves_the_rest(configure, model, options):
    assert backend_of(configure(model, **options)) == STOCK


def test_auto_takes_a_hybrid_encoder_from_a_release_that_predates_them(configure, monkeypatch, tmp_path):
    monkeypatch.setattr(stock.resources, "files", lambda package: tmp_path)
    assert "bidirectional layers as causal" in choose(configure(checkpoints.QWEN3_5, **POOLING)).reason


def test_auto_leaves_a_model_that_vllm_ascend_builds_around_its_own_attention(configure):
    config = configure(WINDOWED)
    config.model_config._architecture = "Step5ForCausalLM"
    assert choose(config).kernel is None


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


@pytest.mark.parametrize(
    ("asked", "settled"),
    [
        ({}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL"}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0}, "NONE"),
    ],
)
def test_attention_stays_out_of_graphs_only_for_our_models(configure, asked, settled):
    ours = configure(WINDOWED, compilation_config=dict(asked)).compilation_config
    assert ours.cudagraph_mode == CUDAGraphMode[settled]
    assert ours.splitting_ops_contain_attention() or settled == "NONE"
    assert configure(
        PLAIN, compilation_config=dict(asked)
    ).compilation_config.cudagraph_mode.has_full_cudagraphs()


def test_a_head_major_cache_is_refused(configure, monkeypatch):
    config = configure(WINDOWED)
    layouts = get_supported_kv_cache_layouts([AscendBackend])
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "HND")
    with pytest.raises(ValueError, match="VLLM_KV_CACHE_LAYOUT"):
        resolve_kv_cache_layout(config, [[layout.name for layout in layouts]])


STOCK_ONLY = [
    ({"speculative_config": NGRAM}, "speculative decoding"),
    ({"prefill_context_parallel_size": 2}, "prefill_context_parallel_size=2"),
    ({"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "decode_context_parallel_size=2"),
    ({"kv_cache_dtype": "int8"}, "kv_cache_dtype=int8"),
    ({"additional_config": {"xlite_graph_config": {"enabled": True}}}, "xlite_graph_config"),
    (
        {"additional_config": {"rl_config": {"enabled": True, "enable_training_consistency": True}}},
        "enable_training_consistency",
    ),
]


@pytest.mark.parametrize(("options", "named"), STOCK_ONLY)
def test_stock_only_options_are_refused_where_we_are_needed_or_named(configure, options, named):
    one_key_head = {"num_key_value_heads": 1}
    with pytest.raises(NotImplementedError, match=f"too many keys.*supports {named}.*=off"):
        configure(WINDOWED | one_key_head, **options)
    with pytest.raises(NotImplementedError, match=named):
        configure(PLAIN | one_key_head, "ascend", **options)


def test_a_flag_for_the_stock_backend_is_refused_where_that_is_wrong(configure):
    with pytest.raises(NotImplementedError, match=r"window in an encoder.*--attention-backend FLASH_ATTN"):
        configure(checkpoints.MODERNBERT, attention_backend="FLASH_ATTN")


def test_the_310p_is_refused_by_name(configure, monkeypatch):
    monkeypatch.setattr(_build_info, "__device_type__", "_310P")
    monkeypatch.setattr(torch_npu.npu, "DEVICE_NAME", "Ascend310P3")
    assert choose(configure(PLAIN)).kernel is None
    with pytest.raises(NotImplementedError, match=r"Ascend 310P.*A2 or A3"):
        configure(checkpoints.MODERNBERT)
    with pytest.raises(NotImplementedError, match="torch kernel does not run on the Ascend 310P"):
        configure(PLAIN, "torch")
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    with pytest.raises(RuntimeError, match="Ascend310P3"):
        configure(PLAIN, "ascend")
