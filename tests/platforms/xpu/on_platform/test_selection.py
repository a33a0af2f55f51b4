"""What each layer gets on vLLM's real `XPUPlatform`, and what is refused."""

import pytest
import torch
import vllm
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.platforms import current_platform
from vllm.platforms.xpu import XPUPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import get_attn_backend
from xpu_standin import CALLS, NEWEST, RELEASE

from tests.support import checkpoints as models
from tests.support.forecasts import assert_start_up_follows_forecasts
from tests.support.layers import (
    BLOCK,
    RealLayer,
    as_given,
    building,
    common_metadata,
    keys,
    selected_again,
    selections,
)
from tests.support.layers import kinds as layer_kinds
from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.policy import host_policy
from vllm_attn_plugin.engine.selection.selector import select, select_model
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.entry_points import detect_platform
from vllm_attn_plugin.kernels.route import FallbackError
from vllm_attn_plugin.platforms.xpu import stock

GEMMA2 = models.checkpoint("Gemma2ForCausalLM", "gemma2", head_dim=64, attn_logit_softcapping=50.0)
BLOOM = models.checkpoint("BloomForCausalLM", "bloom", n_layer=2, n_head=2)
BERT = models.checkpoint("BertModel", "bert")
MLA = models.checkpoint("DeepseekV2ForCausalLM", "deepseek_v2", kv_lora_rank=512, qk_rope_head_dim=64)
FP32 = {"dtype": "float32"}
_WIDE_HEADS = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
_ONE_GLOBAL_HEAD = {"num_global_key_value_heads": 1, "attention_k_eq_v": True}
BIG_GEMMA4 = models.GEMMA4 | {"text_config": models.GEMMA4["text_config"] | _WIDE_HEADS | _ONE_GLOBAL_HEAD}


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


GEMMA3_WIDE = models.GEMMA3 | {"mm_tokens_per_image": 16}
LOOPING = models.QWEN2 | {"head_dim": 192, "num_attention_heads": 32}  # no decode kernel in any release
TURBOQUANT = {"kv_cache_dtype": "turboquant_k8v4"}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
GRAPHS = {"enforce_eager": False}
FULL = {"compilation_config": {"cudagraph_mode": "FULL"}}
FROM_0_36 = "XPU_ATTN" in AttentionBackendEnum.__members__
MIXED_BATCHES = ("FLASH_ATTN", "as well as") if FROM_0_36 else ("PLUGIN_XPU", "causal and bidirectional")
needs_0_36 = pytest.mark.skipif(not FROM_0_36, reason="this vLLM has no such backend")


def needs_newest_wheel():
    if RELEASE != NEWEST:
        pytest.skip("this release lacks the kernels that the expected choice relies on")


@pytest.mark.parametrize(
    ("checkpoint", "options", "backend", "reason"),
    [
        (models.GEMMA3, {}, "PLUGIN_XPU", "Triton backend leaves Intel's fused kernel"),
        (models.GEMMA4, {}, "PLUGIN_XPU", "leaves Intel's fused kernel"),
        (models.DIFFUSION_GEMMA, {"language_model_only": True}, *MIXED_BATCHES),
        (models.MODERNBERT, {}, "PLUGIN_XPU", "Python loop at head size 64"),
        (LOOPING, {}, "PLUGIN_XPU", "Python loop at head size 192"),
        (GEMMA2, {}, "PLUGIN_TRITON", "ignores soft cap"),
        (BLOOM, {}, "PLUGIN_TRITON", "ignores ALiBi"),
        (models.QWEN2 | {"head_dim": 100}, {}, "PLUGIN_TRITON", "cannot run head size 100"),
        (GEMMA3_WIDE, FP32, "PLUGIN_TRITON", "longer than the window"),
        (models.QWEN2, {}, "FLASH_ATTN", "as well as"),
        (models.MISTRAL, {"kv_cache_dtype": "fp8"}, "FLASH_ATTN", "as well as"),
        (models.GPT_OSS, {}, "FLASH_ATTN", "as well as"),
        (BERT, {}, "FLASH_ATTN", "as well as"),
        (models.GEMMA3, {"language_model_only": True}, "FLASH_ATTN", "as well as"),
        (GEMMA2, FP32, "TRITON_ATTN", "as well as"),
        (models.QWEN2, TURBOQUANT, "TURBOQUANT", "turboquant_k8v4 cache"),
        (models.GEMMA3, {"attention_backend": "TRITON_ATTN"}, "TRITON_ATTN", "asks for it"),
    ],
    ids=lambda value: value.get("model_type", "") if isinstance(value, dict) else value,
)
def test_what_auto_replaces_and_leaves(configure, checkpoint, options, backend, reason):
    needs_newest_wheel()
    config = configure(checkpoint, **options)
    assert reason in select_model(config).reason
    assert backend_of(config) == backend


@pytest.mark.parametrize("invariant", ["0", "1"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "checkpoint",
    [models.QWEN2, models.GEMMA3, models.GEMMA4, models.UNLIMITED_OCR, BIG_GEMMA4],
    ids=["qwen2", "gemma3", "gemma4", "unlimited-ocr", "gemma4 of 256 and 512"],
)
def test_the_policy_knows_what_vllm_alone_would_choose(configure, monkeypatch, checkpoint, dtype, invariant):
    monkeypatch.setenv(settings.SKIP_VARIABLE, settings.ALL)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    config = configure(checkpoint, dtype=dtype)
    names = {"FLASH_ATTN": stock.FLASH, "TRITON_ATTN": stock.TRITON, "TRITON_FLASH_ATTN": stock.COMPOSITE}
    for spec in (kind.spec for kind in layer_kinds(config)):
        spans = spec.mask.spans if FROM_0_36 else config.model_config.is_mm_prefix_lm
        chosen = backend_of(config, spec.head_size, use_mm_prefix=spans)
        assert stock.stock_backend(config, spec, None) is names[chosen]


def test_start_up_does_what_explain_forecasts(configure):
    needs_newest_wheel()
    assert_start_up_follows_forecasts(configure, "xpu")


def test_rswa_stays_on_vllms_triton_kernel(configure):
    config = configure(models.UNLIMITED_OCR)
    assert [(each.kernel, each.stock_faults) for each in selections(config)] == [(None, ())]
    assert backend_of(config) == "TRITON_ATTN"


def test_only_the_layers_that_need_it_leave_stock(configure, monkeypatch):
    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")  # a minute under Triton's interpreter
    config = configure(models.QWEN2)
    options = ({}, {"logits_soft_cap": 30.0})
    names = [RealLayer(config, **each).layer.attn_backend.get_name() for each in options]
    assert names == ["FLASH_ATTN", "PLUGIN_TRITON"]


@pytest.mark.parametrize(
    ("asked", "sliding", "backend"),
    [
        ("auto", False, "PLUGIN_XPU"),
        ("auto", True, "TRITON_ATTN_DIFFKV"),
        ("xpu", False, "PLUGIN_XPU"),
        ("triton", True, "PLUGIN_TRITON"),
    ],
)
def test_a_model_that_names_a_backend_for_its_narrower_values_gets_our_choice(
    configure, monkeypatch, asked, sliding, backend
):
    """MiMo-V2-Flash's own layer, without its projections."""
    from vllm.model_executor.models import mimo_v2

    needs_newest_wheel()
    for name in ("QKVParallelLinear", "RowParallelLinear", "get_rope"):
        monkeypatch.setattr(mimo_v2, name, lambda *args, **kwargs: None)
    monkeypatch.setattr(mimo_v2, "get_tensor_model_parallel_world_size", lambda: 1)
    config = configure(models.QWEN2, asked)
    options = {"sliding_window_size": 16, "add_swa_attention_sink_bias": True} if sliding else {}
    with building(config), as_given():
        layer = mimo_v2.MiMoV2Attention(128, 2, 1, 192, 128, prefix="layers.0", **options).attn
    assert layer.attn_backend.get_name() == backend
    selection = state_of(config).layers[layer.layer_name].selection
    assert backend.endswith((selection.kernel or "diffkv").upper())


def test_a_kernel_that_the_installed_wheel_lacks_is_not_left_to_stock(configure):
    """Only the newest release decodes a window at head size 64, and the oldest cannot prefill one."""
    expected = {"0.1.14.1": "triton", "0.1.15.4": "xpu", NEWEST: None}[RELEASE]
    assert [each.kernel for each in selections(configure(models.MISTRAL))] == [expected]


def test_gemma4_with_full_layers_of_16_over_1_heads_of_512_is_served_strictly(configure, monkeypatch):
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    config = configure(BIG_GEMMA4)
    full = layer_kinds(config)[-1].spec
    assert (full.num_heads, full.num_kv_heads, full.head_size) == (16, 1, 512)
    # With no decode kernel for it, it leaves a Python loop, but not vLLM's Triton kernel.
    loops = stock.stock_backend(config, full, None).uses_flash
    assert select(config, full).kernel == ("xpu" if loops else None)


@pytest.mark.parametrize(
    ("options", "v2_runner", "feature"),
    [(NGRAM, False, "full graphs under speculation"), (NGRAM, True, None), (FULL, True, "mixed batches")],
)
def test_speed_alone_never_costs_a_feature(configure, monkeypatch, options, v2_runner, feature):
    needs_newest_wheel()
    monkeypatch.setenv("VLLM_XPU_ENABLE_XPU_GRAPH", "1")
    config = configure(models.GEMMA3, **options, **GRAPHS)
    monkeypatch.setattr(type(config), "use_v2_model_runner", v2_runner, raising=False)
    for each in selected_again(config):
        assert (each.kernel is None and feature in each.reason) if feature else each.kernel == "xpu"


@pytest.mark.parametrize(("asked", "lost"), [("triton", ()), ("xpu", ("full graphs of mixed batches",))])
def test_a_named_kernel_is_said_to_cost_only_what_it_lacks(configure, monkeypatch, asked, lost):
    monkeypatch.setenv("VLLM_XPU_ENABLE_XPU_GRAPH", "1")
    config = configure(models.QWEN2, dtype="float32", **FULL, **GRAPHS)
    assert host_policy().lost_with(config, asked) == lost


def test_context_parallelism_is_kept_where_stock_is_right_and_named_where_it_is_not(configure):
    slow, wrong = configure(LOOPING), configure(GEMMA2)
    slow.parallel_config.decode_context_parallel_size = wrong.parallel_config.decode_context_parallel_size = 2
    assert [each.kernel for each in selected_again(slow)] == [None]
    assert {(each.kernel, each.lost) for each in selected_again(wrong)} == {
        ("triton", ("decode context parallelism",))
    }


@pytest.mark.parametrize(
    ("checkpoint", "fault"),
    [
        (GEMMA2, "ignores soft cap"),
        (models.MISTRAL, "ignores the window"),
        (models.GEMMA3, "ignores image spans"),
    ],
)
def test_a_turboquant_cache_is_refused_where_its_backend_would_be_wrong(
    configure, monkeypatch, checkpoint, fault
):
    with pytest.raises(ValueError, match=f"TurboQuant backend {fault} on XPU. Use auto or fp8"):
        configure(checkpoint, **TURBOQUANT)
    monkeypatch.setenv(settings.SKIP_VARIABLE, "xpu_cache_format")
    assert fault in str([each.stock_faults for each in selections(configure(checkpoint, **TURBOQUANT))])


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype_skip_layers": ["sliding_window"]}, {"max_model_len": 4}]
)
def test_a_turboquant_cache_is_allowed_where_it_meets_no_window(configure, options):
    needs_newest_wheel()
    if "kv_cache_dtype_skip_layers" in options and vllm.__version__.startswith("0.30."):
        pytest.skip("this vLLM takes only layers' numbers beside TurboQuant")
    (selection,) = selections(configure(models.MISTRAL, **TURBOQUANT, **options))
    assert (selection.kernel, selection.stock_faults) == (None, ())


def test_deepseek_v41_is_said_to_have_no_xpu_path(configure):
    config = configure(MLA)
    assert not list(host_policy().problems(config, select_model(config)))
    config.model_config.hf_config.model_type = "deepseek_v41"
    (problem,) = host_policy().problems(config, select_model(config))
    assert "no XPU path for DeepSeek V4.1" in str(problem)
    assert stock.has_xpu_path("deepseek_v4")


def test_gemma4_stays_fused_without_images_whether_or_not_its_hook_forces_triton(configure):
    from vllm.model_executor.models.config import Gemma4Config

    needs_newest_wheel()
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
    assert select_model(configure(models.GEMMA3)).kernel is None


def test_a_span_is_kept_in_one_chunk_and_other_models_are_left_alone(configure):
    assert configure(models.GEMMA3).scheduler_config.disable_chunked_mm_input
    assert not configure(models.QWEN3_5).scheduler_config.disable_chunked_mm_input


@pytest.mark.parametrize(
    ("checkpoint", "fault"),
    [
        (models.GEMMA3, "ignores image spans"),
        (GEMMA2, "ignores soft cap"),
        (BLOOM, "ignores ALiBi"),
        *[(models.DIFFUSION_GEMMA, "refuses causal and bidirectional sequences in one batch")]
        * (not FROM_0_36),
    ],
)
def test_flash_attention_is_refused_where_it_would_be_wrong(configure, checkpoint, fault):
    with pytest.raises(ValueError, match=f"FLASH_ATTN {fault} on XPU.* Leave the flag out"):
        configure(checkpoint, attention_backend="FLASH_ATTN")


@needs_0_36
@pytest.mark.parametrize(
    ("checkpoint", "fault"),
    [(models.GEMMA3, "ignores image spans"), (models.UNLIMITED_OCR, "ignores a prefix beside the window")],
)
def test_xpu_attn_is_refused_where_it_would_be_wrong(configure, checkpoint, fault):
    with pytest.raises(ValueError, match=f"XPU_ATTN {fault} on XPU"):
        configure(checkpoint, attention_backend="XPU_ATTN")
    assert backend_of(configure(models.MISTRAL, attention_backend="XPU_ATTN")) == "XPU_ATTN"


@needs_0_36
def test_gemma4s_full_layers_stay_on_flash(configure):
    needs_newest_wheel()
    assert [each.kernel for each in selections(configure(models.GEMMA4))] == ["xpu", None]


@pytest.mark.parametrize("checkpoint", [models.MISTRAL, models.GEMMA3, models.GPT_OSS])
def test_a_backend_that_we_do_not_know_is_never_assumed_right(configure, checkpoint):
    with pytest.raises(ValueError, match="FLEX_ATTENTION is not known to honour"):
        configure(checkpoint, attention_backend="FLEX_ATTENTION")


def test_nor_is_one_that_vllm_picks_by_itself(configure, monkeypatch):
    monkeypatch.delitem(stock.KNOWN, "FLASH_ATTN")
    config = configure(models.QWEN2)
    RealLayer(config)
    with pytest.raises(
        ValueError, match=r"FLASH_ATTN backend is not known to honour a window.*SKIP=xpu_stock_backend"
    ):
        RealLayer(config, per_layer_sliding_window=8)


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
    needs_newest_wheel()
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    layer = RealLayer(configure(models.GEMMA3))
    layer.layer.use_direct_call = True  # vLLM's custom operators take only XPU tensors here
    CALLS.clear()
    seen = layer.seen(common_metadata([8, 8], [8, 8], mm_req_doc_ranges={1: [(3, 5)]}))
    assert [seen[3], seen[8 + 3]] == [keys(0, 3), keys(0, 5)]
    assert [call.operator for call in CALLS] == ["reshape_and_cache_flash", "varlen_fwd", "varlen_fwd"]


def bound(real, cache):
    from vllm.v1.worker.utils import bind_kv_cache_to_layers

    bind_kv_cache_to_layers({real.name: cache}, {real.name: real.layer})
    assert real.layer.kv_cache is cache
    return getattr(real.layer.impl, "route", None)


@pytest.mark.parametrize(("generation", "runs_on"), [(2, "xpu"), (3, "triton")])
def test_a_cache_of_over_2_to_the_24_rows_is_served(configure, monkeypatch, generation, runs_on):
    monkeypatch.setattr("xpu_standin.attention.GENERATION", generation)
    cache = torch.empty(262_145, 64, 2, 128, dtype=torch.float16, device="meta").transpose(1, 2)
    assert bound(RealLayer(configure(models.QWEN2, "xpu")), cache).kernel.name == runs_on


def test_pages_padded_beside_a_wider_drafter_fall_back_as_vllm_binds_them(configure, monkeypatch):
    real = RealLayer(configure(models.QWEN2, "xpu"))
    cache = torch.zeros(8, BLOCK + 32, 2, 128, dtype=torch.float16)[:, :BLOCK].transpose(1, 2)
    route = bound(real, cache)
    assert route.kernel.name != "xpu" and "160 rows apart" in route.reason

    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    with pytest.raises(FallbackError, match="160 rows apart"):
        bound(RealLayer(configure(models.QWEN2, "xpu")), cache)


@pytest.mark.parametrize("backend", [None, pytest.param("XPU_ATTN", marks=needs_0_36)])
def test_padded_pages_are_refused_on_vllms_flash_backend(configure, backend):
    cache = torch.zeros(8, BLOCK + 32, 2, 128, dtype=torch.float16)[:, :BLOCK].transpose(1, 2)
    with pytest.raises(ValueError, match=r"flash backend would read the wrong keys.*160 rows apart"):
        bound(RealLayer(configure(models.QWEN2, attention_backend=backend)), cache)


class Launches(TorchDispatchMode):
    """The operators that would put work on the card."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or "empty" in operator.name()):
            self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize(("key_lens", "splits"), [([40, 7], 1), ([1300], 5)])
def test_an_eager_decode_step_makes_the_same_calls_as_stock(configure, key_lens, splits, window):
    from vllm.forward_context import set_forward_context

    if window:
        needs_newest_wheel()
    common = common_metadata([1] * len(key_lens), key_lens)
    table = common.block_table_tensor  # an engine's is as wide as the longest context that it allows
    common.block_table_tensor = torch.nn.functional.pad(table, (0, 256 - table.shape[1]))
    rows, made = torch.ones(len(key_lens), 128, dtype=torch.float16), {}
    for backend in ("FLASH_ATTN", "PLUGIN_XPU"):
        config = configure(models.QWEN2, attention_backend=backend, enforce_eager=True)
        real = RealLayer(config, per_layer_sliding_window=window)
        real.layer.use_direct_call = True
        bound(real, torch.zeros(16, BLOCK, 2, 128, dtype=torch.float16).transpose(1, 2))
        step = real.group.get_metadata_builder().build(0, common)
        CALLS.clear()
        slots = {real.name: common.slot_mapping}
        with set_forward_context({real.name: step}, config, slot_mapping=slots), Launches() as launches:
            real.layer(rows, rows, rows)
        made[real.layer.attn_backend.get_name()] = launches.names, [c._replace(key_address=0) for c in CALLS]
    assert made["PLUGIN_XPU"] == made["FLASH_ATTN"]
    assert len(launches.names) == 2 and CALLS[-1].splits == (1 if window else splits)


def test_a_layer_is_judged_by_the_backend_that_it_really_gets(configure, monkeypatch):
    monkeypatch.setattr(stock, "stock_backend", lambda *args: stock.TRITON)  # a forecast that is wrong
    monkeypatch.setattr("vllm_attn_plugin.platforms.xpu.policy._slowness", lambda *args: None)
    with pytest.raises(ValueError, match="FLASH_ATTN backend ignores soft cap"):
        RealLayer(configure(models.QWEN2), logits_soft_cap=30.0)
