"""Run by `test_platform.py`, in a process where vLLM has detected an XPU."""

import pytest
import torch
from vllm.platforms import current_platform
from vllm.platforms.xpu import XPUPlatform
from vllm.v1.attention.selector import get_attn_backend
from xpu_standin import CALLS

from tests.support import checkpoints as models
from tests.support.layers import RealLayer, building, common_metadata, keys
from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.selection import choose
from vllm_attn_plugin.entry_points import detect_platform
from vllm_attn_plugin.kernels.route import FallbackError

GEMMA2 = models.checkpoint("Gemma2ForCausalLM", "gemma2", head_dim=64, attn_logit_softcapping=50.0)
BLOOM = models.checkpoint("BloomForCausalLM", "bloom", n_layer=2, n_head=2)
BERT = models.checkpoint("BertModel", "bert")
MLA = models.checkpoint("DeepseekV2ForCausalLM", "deepseek_v2", kv_lora_rank=512, qk_rope_head_dim=64)
FP32 = {"dtype": "float32"}


def backend_of(config, head_size=64, **layer):
    """The name of the backend that vLLM's selector gives a layer."""
    with building(config):
        cache_dtype = config.cache_config.cache_dtype
        return get_attn_backend(head_size, config.model_config.dtype, cache_dtype, **layer).get_name()


def test_vllm_activates_our_platform_and_still_sees_an_xpu(configure):
    assert type(current_platform).__name__ == "XpuPluginPlatform"
    assert isinstance(current_platform, XPUPlatform) and current_platform.is_xpu()
    assert configure(models.GEMMA3).parallel_config.worker_cls == "vllm.v1.worker.xpu_worker.XPUWorker"


def test_off_leaves_the_stock_platform(monkeypatch):
    monkeypatch.setenv(settings.BACKEND_VARIABLE, "off")
    assert detect_platform() is None


@pytest.mark.parametrize(
    ("checkpoint", "options", "backend", "reason"),
    [
        (models.GEMMA3, {}, "PLUGIN_XPU", "ignores image spans"),
        (models.GEMMA4, {}, "PLUGIN_XPU", "ignores image spans"),
        (models.DIFFUSION_GEMMA, {}, "PLUGIN_XPU", "causal and bidirectional sequences"),
        (models.MODERNBERT, {}, "PLUGIN_XPU", "Python loop at head size 64"),
        (models.QWEN2 | {"head_dim": 256}, {"block_size": 16}, "PLUGIN_XPU", "Python loop at head size 256"),
        (GEMMA2, {}, "PLUGIN_TRITON", "ignores soft cap"),
        (BLOOM, {}, "PLUGIN_TRITON", "ignores ALiBi"),
        (models.UNLIMITED_OCR, {}, "PLUGIN_TRITON", "prefix beside the window"),
        (models.QWEN2 | {"head_dim": 100}, {}, "PLUGIN_TRITON", "cannot run head size 100"),
        (models.GEMMA3 | {"mm_tokens_per_image": 16}, FP32, "PLUGIN_TRITON", "longer than the window"),
        (models.QWEN2, {}, "FLASH_ATTN", "as well as"),
        (models.MISTRAL, {"kv_cache_dtype": "fp8"}, "FLASH_ATTN", "as well as"),
        (models.GPT_OSS, {}, "FLASH_ATTN", "as well as"),
        (BERT, {}, "FLASH_ATTN", "as well as"),
        (models.GEMMA3, {"language_model_only": True}, "FLASH_ATTN", "as well as"),
        (GEMMA2, FP32, "TRITON_ATTN", "as well as"),
        (GEMMA2, {"kv_cache_dtype": "turboquant_k8v4"}, "TURBOQUANT", "turboquant_k8v4 cache"),
        (models.GEMMA3, {"attention_backend": "TRITON_ATTN"}, "TRITON_ATTN", "asks for it"),
    ],
    ids=lambda value: value.get("model_type", "") if isinstance(value, dict) else value,
)
def test_what_auto_takes_and_leaves(configure, checkpoint, options, backend, reason):
    config = configure(checkpoint, **options)
    assert reason in choose(config).reason
    assert backend_of(config) == backend


def test_gemma4_stays_fused_without_images_whether_or_not_its_hook_forces_triton(configure):
    from vllm.model_executor.models.config import Gemma4Config

    config = configure(models.GEMMA4, language_model_only=True)
    served_by = backend_of(config)
    Gemma4Config.verify_and_update_config(config)
    assert served_by == ("PLUGIN_XPU" if config.attention_config.backend else "FLASH_ATTN")


@pytest.mark.parametrize("layer", [{}, {"use_mm_prefix": True}, {"attn_type": "encoder_decoder"}], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_name_takes_every_dense_layer_which_the_stock_platform_would_not_allow(configure, dtype, layer):
    config = configure(models.QWEN2, attention_backend="PLUGIN_XPU", dtype=dtype)
    assert backend_of(config, **layer) == "PLUGIN_XPU"


def test_a_name_gets_past_a_hook_that_insists_on_stock_backends(configure):
    assert backend_of(configure(models.UNLIMITED_OCR, "xpu")) == "PLUGIN_XPU"


@pytest.mark.parametrize("options", [{}, {"kernel": "xpu"}, {"attention_backend": "PLUGIN_XPU"}], ids=str)
def test_mla_and_sparse_layers_are_deferred(configure, options):
    config = configure(MLA, **options)
    assert backend_of(config, 576, use_mla=True) in ("FLASH_ATTN_MLA", "TRITON_MLA")
    assert backend_of(config, 576, use_mla=True, use_sparse=True) == "XPU_MLA_SPARSE"


def test_batch_invariance_stays_with_vllm(configure, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert choose(configure(GEMMA2)).kernel is None


def test_a_span_is_kept_in_one_chunk_and_other_models_are_left_alone(configure):
    assert configure(models.GEMMA3).scheduler_config.disable_chunked_mm_input
    assert not configure(models.QWEN3_5).scheduler_config.disable_chunked_mm_input


@pytest.mark.parametrize(
    ("checkpoint", "fault"),
    [
        (models.GEMMA3, "ignores image spans"),
        (GEMMA2, "ignores soft cap"),
        (BLOOM, "ignores ALiBi"),
        (models.DIFFUSION_GEMMA, "refuses causal and bidirectional sequences in one batch"),
    ],
)
def test_flash_attention_is_refused_where_it_would_be_wrong(configure, checkpoint, fault):
    with pytest.raises(ValueError, match=f"FLASH_ATTN {fault} on XPU.* Leave the flag out"):
        configure(checkpoint, attention_backend="FLASH_ATTN")


def test_flash_attention_is_allowed_where_it_is_right(configure):
    config = configure(models.GEMMA3, attention_backend="FLASH_ATTN", language_model_only=True)
    assert backend_of(config) == "FLASH_ATTN"


@pytest.mark.parametrize("checkpoint", [models.QWEN2, models.GEMMA3, models.MODERNBERT, BERT])
def test_prefill_context_parallelism_is_refused_whoever_serves(configure, checkpoint):
    with pytest.raises(NotImplementedError, match=r"prefill_context_parallel_size=2 .* Set it to 1"):
        configure(checkpoint, prefill_context_parallel_size=2)


def test_strict_mode_refuses_a_fallback_before_weights_load(configure, monkeypatch):
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    with pytest.raises(FallbackError, match="soft cap"):
        configure(GEMMA2, "xpu")


def test_an_image_span_runs_on_the_fused_kernel(configure, monkeypatch):
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    layer = RealLayer(configure(models.GEMMA3))
    layer.layer.use_direct_call = True  # vLLM's custom operators take only XPU tensors here
    CALLS.clear()
    seen = layer.seen(common_metadata([8, 8], [8, 8], mm_req_doc_ranges={1: [(3, 5)]}))
    assert [seen[3], seen[8 + 3]] == [keys(0, 3), keys(0, 5)]
    assert [call.operator for call in CALLS] == ["reshape_and_cache_flash", "varlen_fwd", "varlen_fwd"]


def test_a_cache_beyond_the_kernels_reach_is_refused_as_vllm_binds_it(configure):
    from vllm.v1.worker.utils import bind_kv_cache_to_layers

    def bind(blocks, **options):
        real = RealLayer(configure(models.QWEN2, "xpu"), **options)
        cache = torch.empty(blocks, 64, 2, 128, dtype=torch.bfloat16, device="meta").transpose(1, 2)
        bind_kv_cache_to_layers({real.name: cache}, {real.name: real.layer})
        assert real.layer.kv_cache is cache

    bind(262_144)
    bind(262_145, logits_soft_cap=30.0)  # this layer runs on triton, which has no such limit
    with pytest.raises(ValueError, match=r"262144 blocks.*--num-gpu-blocks-override"):
        bind(262_145)
