"""Which native calls a batch becomes, and what goes to another kernel."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.kernels.xpu.steps import CPU, HALF, device_batch, run_step
from tests.support.strategies import batches
from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch
from vllm_attn_plugin.checks.self_check import SelfCheck
from vllm_attn_plugin.kernels import piecewise
from vllm_attn_plugin.kernels.route import FallbackError, get_kernel
from vllm_attn_plugin.kernels.xpu import operators
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule
from vllm_attn_plugin.visibility.batch import HostBatch

pytestmark = pytest.mark.only_on("xpu")

STEP = (Visibility(40, 40), Visibility(9, 100), Visibility(1, 70))
CANVAS = (Visibility(8, 100, causal=False), Visibility(8, 30, causal=False))
PREFILL, DECODE = ("prefill",), ("decode",)


def run(batch, **shape):
    """Checks the result, and returns the inputs."""
    inputs = Inputs.of(Case("test", batch, **({"block_size": 64} | shape)), HALF, CPU, FINITE_POISON)
    assert mismatch(inputs.attention("xpu"), inputs.reference()) is None
    return inputs


def with_images(count, **rule):
    return Visibility(20 * count, 20 * count, spans=[(20 * n + 3, 20 * n + 15) for n in range(count)], **rule)


@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_plain_batch_is_one_call(calls, head_size, window):
    run(tuple(replace(rule, window=window) for rule in STEP), head_size=head_size)
    assert [call.kernels for call in calls] == [("prefill", "decode")]


@pytest.mark.parametrize("window", [None, 5], ids=["full", "clamped to a window"])
@pytest.mark.parametrize("head_size", [128, 256])
@pytest.mark.parametrize("count", [1, 16])
def test_spans_take_two_calls_on_the_cache_itself(calls, count, head_size, window):
    batch = (with_images(count), *STEP, with_images(3))
    batch = tuple(replace(rule, window=window, clamp_spans=True) for rule in batch)
    inputs = run(batch, head_size=head_size, layout="interleaved")
    assert [call.key_address for call in calls] == [inputs.key.data_ptr()] * 2
    assert sum(call.rows for call in calls) == len(inputs.query)


class LargestTensor(TorchDispatchMode):
    """Counts the elements of new tensors, outside the native operator."""

    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.size = max([self.size, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


def test_spans_need_no_tensor_the_size_of_a_mask_or_of_the_keys():
    late_chunk = Visibility(200, 3000, spans=[(2810, 2850), (2900, 2990)])
    inputs = Inputs.of(Case("test", (late_chunk,), heads=1, kv_heads=1), HALF, CPU, FINITE_POISON)
    with LargestTensor() as largest:
        inputs.attention("xpu")
    assert largest.size == inputs.query.numel()


LONG = {
    "decode rows": ((Visibility(90, 300, causal=False), Visibility(9, 9, causal=False)), 512, 64),
    "spans": ((with_images(15), Visibility(20, 100)), 128, 16),
}


@pytest.mark.parametrize("from_engine", [False, True])
@pytest.mark.parametrize("name", LONG)
def test_many_pieces_take_several_calls_with_small_tables(calls, monkeypatch, name, from_engine):
    monkeypatch.setattr(piecewise, "TABLE_ENTRIES", 1)
    monkeypatch.setattr(piecewise, "TABLE_ENTRIES_PER_ROW", 0)
    rules, head_size, block_size = LONG[name]
    inputs = Inputs.of(
        Case("test", rules, head_size=head_size, block_size=block_size), HALF, CPU, FINITE_POISON
    )
    out = run_step(device_batch(rules) if from_engine else HostBatch.of(rules), inputs)
    assert mismatch(out, inputs.reference()) is None
    assert max(call.sequences for call in calls) == 4 * len(rules)


def test_bidirectional_rows_at_head_size_512_are_decode_rows(calls):
    run(CANVAS, head_size=512, heads=8, kv_heads=1)
    run((with_images(2),), head_size=512)
    assert [(call.kernels, call.sequences) for call in calls] == [(DECODE, 16), (PREFILL, 3), (DECODE, 24)]


def test_bidirectional_rows_at_head_size_256_borrow_the_windowed_prefill_kernel(calls):
    run(CANVAS, head_size=256)
    assert [(call.kernels, call.sequences) for call in calls] == [(PREFILL, 2)]


@pytest.mark.parametrize(
    ("head_size", "window", "paged"), [(64, None, 0), (64, 9, 1), (256, 9, 1), (512, None, 1)]
)
def test_an_encoder_gets_scratch_pages_only_where_no_packed_kernel_exists(calls, head_size, window, paged):
    batch = tuple(Visibility(n, n, causal=False, window=window) for n in (5, 70, 64))
    inputs = run(batch, head_size=head_size, layout="packed")
    (call,) = calls
    assert (call.paged, call.key_address != inputs.key.data_ptr()) == (paged, paged)


@st.composite
def cases(draw):
    """A case, and its batch as `attention()` or an engine would make it."""
    rules = tuple(replace(rule, prefix=0) for rule in draw(batches(longest=24)))
    source = draw(st.sampled_from(["rules", "engine", torch.bool, torch.int32]))
    if source != "rules":  # a layer has one window, and most steps have no spans
        shared = {"window": rules[0].window} | draw(st.sampled_from([{"spans": ()}, {"clamp_spans": True}]))
        shared |= {"causal": rules[0].causal} if source == "engine" else {}
        rules = tuple(replace(rule, **shared) for rule in rules)
    if draw(st.booleans()):  # short and equal, which Intel's wrapper reroutes
        rules = tuple(replace(rule, query_len=max(min(rules[0].key_len, 4), 1)) for rule in rules)
    case = Case(
        "random",
        rules,
        layout=draw(st.sampled_from(["interleaved", "packed"] if source == "rules" else ["interleaved"])),
        head_size=draw(st.sampled_from([32, 64, 80, 96, 128, 160, 256, 512])),
        heads=draw(st.sampled_from([1, 8, 9])),
        kv_heads=1,
        block_size=draw(st.sampled_from([16, 32, 64, 128])),
        sinks=draw(st.sampled_from([False, False, True])),
        value_size=draw(st.sampled_from([None, None, 32])),
    )
    return case, HostBatch.of(rules) if source == "rules" else device_batch(
        rules, None if source == "engine" else source
    )


@settings(max_examples=600)
@given(cases())
def test_whatever_is_accepted_runs_on_a_compiled_kernel(calls, drawn):
    case, batch = drawn
    layer = case.layer(HALF, CPU)
    assume(batch.num_rows and get_kernel("xpu").unsupported(layer, layer.features | batch.features) is None)
    inputs = Inputs.of(case, HALF, CPU, FINITE_POISON)
    calls.clear()
    out = run_step(batch, inputs)
    assert ("not compiled",) not in [call.kernels for call in calls]
    assert mismatch(out, inputs.reference()) is None


@pytest.mark.parametrize(
    ("rule", "options", "dtype", "reason"),
    [
        ({}, {}, torch.float32, "not float32"),
        ({}, {"softcap": 2.0}, HALF, "soft cap"),
        ({}, {"alibi": True}, HALF, "ALiBi"),
        ({}, {"head_size": 80}, HALF, "no causal kernel for head size 80"),
        ({}, {"head_size": 256, "sinks": True}, HALF, "head size 256 with sinks"),
        ({}, {"block_size": 48}, HALF, "not 48"),
        ({"window": 4}, {"head_size": 512}, HALF, "no windowed kernel for head size 512"),
        ({"causal": False}, {"head_size": 512, "heads": 9}, HALF, "9 query heads per KV head"),
        ({"window": 4, "prefix": 2}, {}, HALF, "a prefix beside the window"),
        ({"window": 4, "spans": [(1, 9)]}, {}, HALF, "span longer than the window"),
    ],
)
def test_the_rest_goes_to_triton_with_one_warning(calls, caplog, rule, options, dtype, reason):
    case = Case("test", (Visibility(10, 10, **rule),), **({"heads": 1, "kv_heads": 1} | options))
    inputs = Inputs.of(case, dtype, CPU, FINITE_POISON)
    with pytest.raises(FallbackError, match=f"{reason}.* forbids falling back to triton"):
        inputs.attention("xpu", strict=True)
    for _ in range(2):
        assert mismatch(inputs.attention("xpu", strict=False), inputs.reference()) is None
    (warning,) = caplog.messages
    assert reason in warning and warning.endswith("Falling back to triton.")
    assert not calls


def test_a_build_with_fewer_kernels_is_an_error_that_the_self_check_mends(monkeypatch, caplog):
    monkeypatch.setattr("xpu_standin.compiled.has_decode", lambda *configuration: False)
    with pytest.raises(RuntimeError, match="lacks an attention kernel"):
        run(STEP)
    monkeypatch.setattr(get_kernel("xpu"), "fallback", "torch")  # checking Triton's interpreter is slow
    layer = Case("test", STEP, heads=1, kv_heads=1).layer(HALF, CPU)
    route = SelfCheck().route(get_kernel("xpu"), LayerSpec.of(layer, MaskRule()), CPU, strict=False)
    assert route.kernel.name == "torch"
    assert "lacks an attention kernel" in caplog.text


def test_an_old_wrapper_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(operators._interface(), "flash_attn_varlen_func", lambda q, k, v, s_aux, k_descale: q)
    assert "no is_mix_batch argument" in get_kernel("xpu").unavailable(CPU)


def test_a_device_without_the_operator_is_named_as_the_cause():
    assert get_kernel("xpu").unavailable(torch.device("cuda")).endswith("varlen_fwd for cuda tensors")
