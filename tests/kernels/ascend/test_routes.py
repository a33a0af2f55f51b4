"""Which operator takes a call, how calls split at its limits, and what falls back."""

import pytest
import torch

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch
from vllm_attn_plugin.kernels.ascend import contract
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.route import FallbackError
from vllm_attn_plugin.kernels.shape import Scoring

pytestmark = pytest.mark.only_on("ascend")

CPU = torch.device("cpu")
INFERENCE, TRAINING = "npu_fused_infer_attention_score_v2", "npu_fusion_attention"
BATCH = (Visibility(20, 150, window=9), Visibility(1, 40, window=9))


def run(case, dtype=torch.float16, strict=True):
    inputs = Inputs.of(case, dtype, CPU, FINITE_POISON)
    assert mismatch(inputs.attention("ascend", strict), inputs.reference()) is None


@pytest.mark.parametrize("layout", ["paged", "packed"])
@pytest.mark.parametrize(
    ("dtype", "shape", "operator"),
    [
        (torch.bfloat16, {"head_size": 256}, INFERENCE),
        (torch.float16, {"head_size": 80}, INFERENCE),
        (torch.float32, {}, TRAINING),
        (torch.float16, {"head_size": 72}, TRAINING),
        (torch.bfloat16, {"head_size": 512}, TRAINING),
        (torch.float16, {"heads": 128, "kv_heads": 1, "head_size": 16}, TRAINING),
    ],
)
def test_the_training_operator_starts_where_the_inference_one_ends(npu, layout, dtype, shape, operator):
    run(Case("route", BATCH, layout=layout, sinks=True, **shape), dtype)
    assert [call.operator for call in npu.calls] == [operator]


@pytest.mark.parametrize(
    ("batch", "mode"),
    [
        ((Visibility(1, 150), Visibility(1, 3)), 0),
        ((Visibility(1, 150), Visibility(2, 3)), 3),
        ((Visibility(1, 150, window=9),), 4),
    ],
)
def test_decoding_drops_the_mask_which_would_keep_it_from_canns_kernel(npu, batch, mode):
    run(Case("decode", batch))
    ((_, arguments),) = npu.calls
    assert (arguments["sparse_mode"], arguments["atten_mask"] is None) == (mode, mode == 0)
    assert not arguments["return_softmax_lse"]


def test_a_windowed_span_reaches_no_further_than_its_rows(npu):
    run(Case("spans", (Visibility(60, 60, window=30, spans=((5, 12), (20, 45))),)))
    assert sorted(arguments["next_tokens"] for _, arguments in npu.calls) == [0, 25]


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 4096), (torch.float32, 1024)])
def test_one_sequence_too_many_makes_a_second_call(npu, dtype, most):
    value = torch.randn(most + 1, 1, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    out = attention(value, value, value, [Visibility(1, 1)] * len(value), kernel="ascend", strict=True)
    assert torch.equal(out, value)
    assert [len(arguments["actual_seq_qlen"]) for _, arguments in npu.calls] == [most, 1]


@pytest.mark.parametrize("layout", ["paged", "packed"])
@pytest.mark.parametrize(
    "rule",
    [{}, {"window": 7}, {"causal": False}, {"causal": False, "window": 70}, {"spans": ((10, 140),)}],
    ids=str,
)
def test_too_many_tokens_split_between_and_within_sequences(npu, monkeypatch, layout, rule):
    assert contract.MAX_TOKENS <= npu.limits.MAX_TOKENS
    for module in (contract, npu.limits):
        monkeypatch.setattr(module, "MAX_TOKENS", 50)
    run(Case("long", (Visibility(30, 30), Visibility(140, 150, **rule), Visibility(30, 30)), layout=layout))
    assert len(npu.calls) >= 4


def test_a_sequence_that_the_training_operator_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(contract, "MAX_TOKENS", 50)
    with pytest.raises(ValueError, match="takes 50 keys in a sequence, not 60"):
        run(Case("long", (Visibility(60, 60),)), torch.float32)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"softcap": 2.0, "sinks": True}, "soft cap together with sinks"),
        ({"softcap": 2.0, "head_size": 72}, "soft cap for paged float16 layers"),
        ({"alibi": True}, "ALiBi together with a window"),
        ({"head_size": 784}, "up to 768"),
    ],
)
def test_what_no_operator_does_runs_on_torch_with_one_warning_or_fails(npu, caplog, options, cause):
    case = Case("fallback", BATCH, **options)
    with pytest.raises(FallbackError, match=cause):
        run(case)
    run(case, strict=False)
    run(case, strict=False)
    (warning,) = caplog.messages
    assert cause in warning and "Falling back to torch" in warning
    assert not npu.calls


@pytest.mark.parametrize(
    ("halves", "calls"),
    [(lambda cache: cache.view(3, 2, 128, 2, 16).unbind(1), 1), (lambda cache: cache.split(16, -1), 0)],
    ids=["keys and values apart", "interleaved"],
)
def test_the_cache_write_skips_padding_and_uses_the_operator_where_it_can(npu, halves, calls):
    caches = halves(torch.full((3, 128, 2, 32), 7.0, dtype=torch.float16))
    rows = torch.arange(4 * 2 * 32, dtype=torch.float16).view(4, 2, 32)
    rows[2:] = torch.nan
    KERNEL.write_cache(CacheWrite(*rows.split(16, -1), *caches, torch.tensor([130, 3, -1, -1]), Scoring(1.0)))
    for cache, written in zip(caches, rows.split(16, -1), strict=True):
        expected = torch.full_like(cache, 7.0)
        expected[1, 2], expected[0, 3] = written[:2]
        assert torch.equal(cache, expected)
    assert len(npu.calls) == calls
