"""Tensors that Intel's kernels would misread: they are copied, or the call goes to `triton`."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.xpu.steps import CPU, HALF, device_batch, run_step
from vllm_attn_plugin import Plan, Visibility, attention
from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch
from vllm_attn_plugin.kernels.route import FallbackError

pytestmark = pytest.mark.only_on("xpu")

STEP = (Visibility(5, 70), Visibility(1, 130))


def inputs_of(batch=STEP, **options):
    case = Case("test", batch, **({"block_size": 64, "heads": 2, "kv_heads": 1} | options))
    return Inputs.of(case, HALF, CPU, FINITE_POISON)


def padded(tensor, dim, size, start=0):
    """The same values, as part of a tensor that is larger in one dimension."""
    larger = tensor.new_zeros(*tensor.shape[:dim], size, *tensor.shape[dim:][1:])
    return larger.narrow(dim, start, tensor.shape[dim]).copy_(tensor)


def with_caches(inputs, change):
    return replace(inputs, key=change(inputs.key), value=change(inputs.value))


def assert_falls_back(inputs, calls, caplog, reason):
    assert mismatch(inputs.attention("xpu", strict=False), inputs.reference()) is None
    (warning,) = caplog.messages
    assert reason in warning and warning.endswith("Falling back to triton.")
    assert not calls
    with pytest.raises(FallbackError, match=reason):
        inputs.attention("xpu", strict=True)


@pytest.mark.parametrize(("block_size", "rows"), [(64, 96), (64, 80), (128, 160), (32, 48), (16, 24)])
def test_blocks_that_are_no_whole_number_of_tiles_apart_fall_back(calls, caplog, block_size, rows):
    inputs = with_caches(inputs_of(block_size=block_size), lambda cache: padded(cache, 1, rows))
    assert_falls_back(inputs, calls, caplog, f"{rows} rows apart")


@pytest.mark.parametrize(("block_size", "rows"), [(64, 128), (128, 192), (32, 96), (16, 48)])
def test_blocks_that_are_whole_tiles_apart_are_read_in_place(calls, block_size, rows):
    inputs = with_caches(inputs_of(block_size=block_size), lambda cache: padded(cache, 1, rows))
    assert mismatch(inputs.attention("xpu"), inputs.reference()) is None
    assert [call.key_address for call in calls] == [inputs.key.data_ptr()]


ODD_STRIDES = {
    "every other element": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "rows of 136 bytes": lambda tensor: padded(tensor, -1, 68),
    "a start off 16 bytes": lambda tensor: padded(tensor, -1, 72, start=1),
}


@pytest.mark.parametrize("strides", ODD_STRIDES)
def test_caches_with_other_strides_fall_back(calls, caplog, strides):
    assert_falls_back(with_caches(inputs_of(), ODD_STRIDES[strides]), calls, caplog, "16 bytes")


def test_keys_and_values_in_different_layouts_fall_back(calls, caplog):
    inputs = inputs_of()
    inputs = replace(inputs, value=padded(inputs.value, 1, 128))
    assert_falls_back(inputs, calls, caplog, "same whole number of rows apart")


@pytest.mark.parametrize("strides", ODD_STRIDES)
def test_queries_packed_keys_and_outputs_with_other_strides_are_copied(calls, strides):
    inputs, change = inputs_of(layout="packed"), ODD_STRIDES[strides]
    query, key, value, out = map(change, (inputs.query, inputs.key, inputs.value, inputs.query))
    Plan(STEP, kernel="xpu", strict=True).run(query, key, value, out=out)
    assert mismatch(out, inputs.reference()) is None and len(calls) == 1


def test_a_plan_judges_each_layers_cache(calls):
    inputs = inputs_of()
    plan = Plan(STEP, block_table=inputs.block_table, kernel="xpu", strict=False)
    for rows, native in ((64, 1), (96, 0), (64, 1)):
        calls.clear()
        layer = with_caches(inputs, lambda cache, rows=rows: padded(cache, 1, rows))
        assert mismatch(plan.run(layer.query, layer.key, layer.value), inputs.reference()) is None
        assert len(calls) == native


def test_a_lowering_that_nobody_guarded_raises_rather_than_misread():
    with pytest.raises(ValueError, match="96 rows apart"):
        run_step(device_batch(STEP), with_caches(inputs_of(), lambda cache: padded(cache, 1, 96)))


@pytest.mark.parametrize(
    ("generation", "blocks", "native"), [(2, 262_145, True), (3, 262_144, True), (3, 262_145, False)]
)
def test_only_xe3_falls_back_beyond_2_to_the_24_rows(calls, monkeypatch, generation, blocks, native):
    monkeypatch.setattr("xpu_standin.attention.GENERATION", generation)
    cache = torch.empty(blocks, 64, 1, 8, dtype=HALF)  # its other pages are never touched
    cache[0], cache[-1] = 7, torch.arange(64)[:, None, None]
    table, query = torch.tensor([[blocks - 1]], dtype=torch.int32), torch.zeros(1, 1, 8, dtype=HALF)
    out = attention(query, cache, cache, [Visibility(1, 3)], block_table=table, kernel="xpu", strict=False)
    assert out.unique().tolist() == [1]
    assert len(calls) == native


@pytest.mark.parametrize(
    ("dtype", "score", "sink", "expected", "native"),
    [
        (torch.bfloat16, 64.25, 64.25, 0.5, False),
        (torch.bfloat16, 257, 257, 0.5, False),
        (torch.float16, 1, 1e5, 0, False),
        (torch.bfloat16, 64.5, 64.5, 0.5, True),
        (torch.bfloat16, 3.3, 3.3, 0.5, True),
        (torch.bfloat16, 1, -torch.inf, 1, True),
    ],
)
def test_a_sink_that_the_querys_dtype_would_spoil_falls_back(calls, dtype, score, sink, expected, native):
    one = torch.ones(1, 1, 64, dtype=dtype)
    options = {"scale": score / 64, "sinks": [sink], "kernel": "xpu", "strict": False}
    out = attention(one, one, one, [Visibility(1, 1)], **options)
    torch.testing.assert_close(out, one * expected, atol=4e-3, rtol=0)
    assert len(calls) == native


@pytest.mark.parametrize("layout", ["interleaved", "head-major", "paged", "packed"])
@pytest.mark.parametrize("batch", [STEP, STEP[1:]], ids=["prefill", "decode"])
def test_narrower_values_run_fused(calls, batch, layout):
    inputs = inputs_of(batch, head_size=128, value_size=64, kv_heads=2, layout=layout)
    assert mismatch(inputs.attention("xpu"), inputs.reference()) is None
    assert len(calls) == 1


def test_a_large_cache_of_narrower_values_is_never_copied(calls, caplog):
    inputs = inputs_of(head_size=128, value_size=64)
    together = torch.empty(8192, 64, 1, 192, dtype=HALF).split(128, -1)
    apart = [torch.empty_like(cache) for cache in together]
    for caches in (together, apart):
        for cache, used in zip(caches, (inputs.key, inputs.value), strict=True):
            cache[: len(used)] = used
    assert_falls_back(replace(inputs, key=apart[0], value=apart[1]), calls, caplog, "beside its key")
    inputs = replace(inputs, key=together[0], value=together[1])
    assert mismatch(inputs.attention("xpu"), inputs.reference()) is None
