"""Each outcome of a difference between a model's reference and the layers that vLLM builds."""

import json
import os
import signal
import time
from contextlib import nullcontext
from functools import partial

import pytest

from tests.support import checkpoints as models
from tests.support.layers import HEAD_SIZE, HEADS, building
from vllm_attn_plugin import entry_points, settings

GEMMA2 = models.checkpoint("Gemma2ForCausalLM", "gemma2", head_dim=64, query_pre_attn_scalar=64)
LLAMA = models.checkpoint("LlamaForCausalLM", "llama")


def build(config, index=0, scale=0.125, **options):
    """One layer, as a model of vLLM's might construct it, and what the plugin made of it."""
    from vllm.model_executor.layers.attention import Attention

    from vllm_attn_plugin.engine.state import state_of

    name = f"model.layers.{index}.self_attn.attn"
    with building(config):
        layer = Attention(HEADS, HEAD_SIZE, scale, prefix=name, cache_config=config.cache_config, **options)
    return layer, state_of(config).layers[name]


def outcomes(built):
    return {finding.name: finding.outcome.value for finding in built.findings}


def test_a_dropped_cap_is_mended_unless_skipped(configure, monkeypatch):
    layer, built = build(configure(GEMMA2), 1)
    assert (layer.impl.logits_soft_cap, outcomes(built)) == (50, {"softcap": "mended"})
    monkeypatch.setenv(settings.SKIP_VARIABLE, " SoftCap, window")
    layer, built = build(configure(GEMMA2), 1)
    assert (layer.impl.logits_soft_cap, outcomes(built)) == (None, {"softcap": "skipped"})
    assert built.asked.scores.softcap == 50


def test_a_window_on_a_layer_that_has_none_is_taken_off(configure):
    config = configure(GEMMA2 | {"sliding_window": 8})
    config.cache_config.sliding_window = 8
    assert build(config, 1, logits_soft_cap=50)[0].sliding_window is None
    assert build(config, 0, logits_soft_cap=50)[0].sliding_window == 8


def test_a_dropped_clamp_is_mended_unless_skipped(configure, monkeypatch):
    for skipped in (False, True):
        monkeypatch.setenv(settings.SKIP_VARIABLE, "span_clamp" * skipped)
        layer, _ = build(configure(models.GEMMA4), scale=1.0, per_layer_sliding_window=4)
        assert layer.mm_prefix_clamp_sliding_window is not skipped


def test_spans_that_vllm_overlooks_are_turned_on_unless_skipped(configure, monkeypatch):
    from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

    def only_if_told(convertor, *args, **kwargs):
        return getattr(convertor.hf_config, "is_mm_prefix_lm", False)

    monkeypatch.setattr(ModelArchConfigConvertorBase, "is_mm_prefix_lm", only_if_told)
    for skipped in (False, True):
        monkeypatch.setenv(settings.SKIP_VARIABLE, "spans" * skipped)
        assert configure(models.GEMMA3).model_config.is_mm_prefix_lm is not skipped
    monkeypatch.delenv(settings.SKIP_VARIABLE)
    told = models.GEMMA3 | {"is_mm_prefix_lm": False}
    with pytest.raises(NotImplementedError, match=r"is_mm_prefix_lm=False.*--language-model-only"):
        configure(told)
    assert not configure(told, language_model_only=True).model_config.is_mm_prefix_lm


def test_a_difference_without_a_mend_is_refused_unless_skipped(configure, monkeypatch):
    said = r"a scale of 0\.125, and vLLM builds .* 0\.3.*--model-impl.*SKIP=unlike_reference"
    with pytest.raises(NotImplementedError, match=said):
        build(configure(LLAMA), scale=0.3)
    monkeypatch.setenv(settings.SKIP_VARIABLE, "unlike-reference")
    layer, built = build(configure(LLAMA), scale=0.3)
    assert (layer.impl.scale, outcomes(built)) == (0.3, {"scale": "skipped"})


@pytest.mark.parametrize(
    ("checkpoint", "options", "arguments"),
    [
        (
            LLAMA | {"attn_logit_softcapping": 2.0},
            {},
            lambda text: {"logits_soft_cap": text.attn_logit_softcapping},
        ),
        (LLAMA | {"sliding_window": 8}, {"runner": "pooling"}, lambda text: {}),
        (LLAMA | {"window_size": 8}, {}, lambda text: {"per_layer_sliding_window": text.window_size}),
    ],
    ids=["soft cap", "window, with no cache", "window under another name"],
)
def test_a_field_that_only_vllm_reads_is_refused_with_a_cure_that_works(
    configure, checkpoint, options, arguments
):
    config = configure(checkpoint, **options)
    with pytest.raises(NotImplementedError, match="vLLM goes by the checkpoint's") as raised:
        build(config, **arguments(config.model_config.hf_text_config))
    cure = json.loads(str(raised.value).split("--hf-overrides '")[1].split("'")[0])
    config = configure(checkpoint, hf_overrides=cure, **options)
    assert outcomes(build(config, **arguments(config.model_config.hf_text_config))[1]) == {}


def test_windows_cannot_be_disabled_for_sequences_that_outgrow_them(configure, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    config = configure(models.MISTRAL, disable_sliding_window=True, max_model_len=64)
    with pytest.raises(
        NotImplementedError, match="Leave --disable-sliding-window out, or pass --max-model-len 4"
    ):
        build(config)


def test_a_generating_model_with_a_bidirectional_flag_keeps_its_prefix_cache(configure):
    config = configure(GEMMA2 | {"use_bidirectional_attention": True})
    assert outcomes(build(config, 1, logits_soft_cap=50)[1]) == {"bidirectional_flag": "disputed"}
    assert config.cache_config.enable_prefix_caching


@pytest.mark.parametrize(
    ("checkpoint", "options", "expected"),
    [
        (models.MISTRAL | {"sliding_window": 512}, {}, {}),
        (models.MISTRAL, {"disable_sliding_window": True, "max_model_len": 4}, {}),
        (GEMMA2 | {"attn_logit_softcapping": None}, {"disable_sliding_window": True}, {}),
        (LLAMA | {"sliding_window": 8}, {}, {"unread_window": "disputed"}),
    ],
    ids=[
        "a window that hides nothing",
        "windows turned off",
        "and interleaved",
        "a window that is never read",
    ],
)
def test_what_is_no_fault_passes_strict_mode(configure, monkeypatch, checkpoint, options, expected):
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    built = build(configure(checkpoint, **options))[1]
    assert (built.compared, outcomes(built)) == (True, expected)


def test_a_dispute_keeps_vllms_answer(configure):
    cohere = models.checkpoint("Cohere2ForCausalLM", "cohere2", sliding_window=8, pad_token_id=0)
    layer, built = build(configure(cohere), per_layer_sliding_window=9)
    assert (layer.sliding_window, outcomes(built)) == (9, {"cohere_window": "disputed"})


def test_llama4s_far_queries_are_scaled_where_vllm_turns_that_off(configure):
    from vllm_attn_plugin.engine.state import state_of

    llama4 = models.checkpoint("Llama4ForCausalLM", "llama4_text", floor_scale=64, pad_token_id=0)
    assert [each.name for each in state_of(configure(llama4)).findings] == ["query_scaling"]
    assert not state_of(configure(llama4, max_model_len=32)).findings


def test_overrides_reach_the_reference(configure):
    built = build(configure(models.MISTRAL, hf_overrides={"sliding_window": 9}), per_layer_sliding_window=4)[
        1
    ]
    assert built.spec.mask.window == 9


def test_a_layer_that_shares_keys_is_mended_or_refused(configure):
    config = configure(models.MISTRAL)
    build(config, 0)
    shares = {"kv_sharing_target_layer_name": "model.layers.0.self_attn.attn"}
    assert build(config, 1, per_layer_sliding_window=3, **shares)[0].sliding_window == 4
    config = configure(LLAMA | {"is_causal": False}, runner="pooling")
    with pytest.raises(NotImplementedError, match="SKIP=shared_encoder_keys"):
        build(config, 1, **shares)


def test_an_unchecked_model_is_a_warning_and_in_strict_mode_an_error(configure, monkeypatch, caplog):
    from vllm_attn_plugin.engine.state import state_of

    monkeypatch.setattr("vllm_attn_plugin.models.tracing.trace", lambda *args: {}["a reason of its own"])
    config = configure(models.MISTRAL)
    assert [each.levelname for each in caplog.records if "a reason of its own" in each.message] == ["WARNING"]
    assert build(config)[0].sliding_window == 4
    assert not state_of(config).checked
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    with pytest.raises(RuntimeError, match=r"is unchecked.*KeyError.*SKIP=unchecked"):
        configure(models.MISTRAL)
    monkeypatch.setenv(settings.SKIP_VARIABLE, "unchecked")
    assert configure(models.MISTRAL)


@pytest.mark.parametrize(
    ("trace", "seconds"),
    [(lambda *args: time.sleep(60), 0.1), (lambda *args: os.kill(os.getpid(), signal.SIGKILL), 60)],
    ids=["slow", "killed"],
)
def test_a_reading_that_does_not_finish_stops_start_up(configure, monkeypatch, trace, seconds):
    monkeypatch.setattr("vllm_attn_plugin.models.tracing.trace", trace)
    monkeypatch.setattr("vllm_attn_plugin.models.reader.TIME_LIMIT", seconds)
    with pytest.raises(RuntimeError, match=r"Start it again.*SKIP=unfinished_reading"):
        configure(models.MISTRAL)
    monkeypatch.setenv(settings.SKIP_VARIABLE, "unfinished_reading")
    assert configure(models.MISTRAL)


def test_an_unread_model_that_drops_is_causal_is_refused(configure, monkeypatch):
    monkeypatch.setattr("vllm_attn_plugin.models.tracing.trace", lambda *args: 1 / 0)
    config = configure(LLAMA | {"is_causal": False}, runner="pooling")
    with pytest.raises(NotImplementedError, match=r"says is_causal=False.*SKIP=unlike_reference"):
        build(config)


def test_alibi_is_compared_and_never_made_bidirectional(configure):
    bloom = models.checkpoint("BloomForCausalLM", "bloom")
    slopes = [2 ** (-8 * (head + 1) / HEADS) for head in range(HEADS)]
    built = build(configure(bloom), alibi_slopes=slopes)[1]
    assert (built.compared, outcomes(built)) == (True, {})
    for wrong in (None, slopes[::-1]):
        with pytest.raises(NotImplementedError, match="The model asks for ALiBi"):
            build(configure(bloom), alibi_slopes=wrong)
    config = configure(bloom | {"is_causal": False}, runner="pooling")
    with pytest.raises(NotImplementedError, match="ALiBi bias for later keys"):
        build(config, alibi_slopes=slopes)


def test_a_hook_that_turns_chunks_off_cannot_leave_a_prompt_waiting(configure):
    causal = models.checkpoint("HrmTextForCausalLM", "hrm_text", prefix_lm=False, H_cycles=1, L_cycles=1)
    scheduler = configure(causal, max_num_batched_tokens=53, max_num_seqs=4).scheduler_config
    # vLLM 0.30 has no such hook.
    assert scheduler.max_num_batched_tokens == (53 if scheduler.enable_chunked_prefill else 512)


def test_a_general_backend_that_a_model_names_gives_way_to_ours(configure):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    layer, _ = build(configure(LLAMA), attn_backend=TritonAttentionBackend, head_size_v=32)
    assert (layer.attn_backend.get_name(), layer.impl.spec.value_size) == ("PLUGIN_TORCH", 32)


DUAL_CHUNKS = models.QWEN2 | {"dual_chunk_attention_config": {"chunk_size": 64, "local_size": 8}}


@pytest.mark.parametrize(
    ("checkpoint", "name", "cure"),
    [
        (DUAL_CHUNKS, "dual_chunks", {"max_model_len": 64}),
        (
            DUAL_CHUNKS | {"dual_chunk_attention_config": {"local_size": 8}},
            "dual_chunks",
            {"hf_overrides": {"dual_chunk_attention_config": {"chunk_size": 512}}},
        ),
        (models.GEMMA3, "image_scheduler", {"enable_chunked_prefill": False}),
        (LLAMA | {"is_causal": False}, "bidirectional_generation", {"runner": "pooling"}),
    ],
)
def test_a_refusal_comes_from_the_config_and_has_a_name(configure, monkeypatch, checkpoint, name, cure):
    if name == "image_scheduler":
        configure = partial(configure, scheduler_cls="vllm.v1.core.sched.interface.SchedulerInterface")
    with pytest.raises((ValueError, NotImplementedError), match=f"SKIP={name} lifts"):
        configure(checkpoint)
    assert configure(checkpoint, **cure)
    monkeypatch.setenv(settings.SKIP_VARIABLE, name)
    assert configure(checkpoint)


def test_an_fp8_query_is_refused_as_its_layer_is_built(configure):
    config = configure(LLAMA, kv_cache_dtype="fp8")
    with pytest.raises(NotImplementedError, match="SKIP=fp8_query"):
        build(config, query_pre_quantized=True)


def test_drafts_that_the_v1_runner_would_reject_are_refused_at_start_up(configure, monkeypatch):
    from vllm.platforms import current_platform

    from vllm_attn_plugin.engine.selection.selector import select_model
    from vllm_attn_plugin.engine.selection.validation import validate_model

    drafts = {
        "model": configure(LLAMA).model_config.model,
        "method": "draft_model",
        "num_speculative_tokens": 2,
    }
    config = configure(LLAMA, speculative_config=drafts)
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda platform: True)
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    has_v1_runner = hasattr(type(config), "use_v2_model_runner")
    with pytest.raises(NotImplementedError, match="SKIP=draft_metadata") if has_v1_runner else nullcontext():
        validate_model(config, select_model(config))


def test_a_name_that_cannot_be_skipped_lists_those_that_can(monkeypatch):
    monkeypatch.setenv(settings.SKIP_VARIABLE, "window,start_up")
    with pytest.raises(ValueError, match=r"names start_up, which .* all, .*dual_chunks, .*whole_images"):
        entry_points.register()
