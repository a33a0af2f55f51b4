"""Spans and masks through vllm-omni's `Attention` layer, against the dense reference."""

from functools import cache
from math import inf, log

import pytest
import torch

from tests.diffusion.oracle import (
    additive,
    assert_matches,
    expected,
    position_inputs,
    random_inputs,
    span_mask,
)
from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.kernels.route import FallbackError, get_kernel

EDGES = [63, 64, 65, 127, 128, 129]


@cache
def long_case(length):
    """Inputs that all three dtypes hold, and each kind of metadata with its right result."""
    samples, heads = (1, 1) if length > 1000 else (2, 2)
    inputs = random_inputs(samples, length, length, torch.bfloat16, heads)
    spans = [[(length // 31, length)], [(0, 5), (length // 3, length // 2), (length // 2, length - 1)]][
        :samples
    ]
    visible = span_mask(spans, length, length)
    generator = torch.Generator().manual_seed(0)
    holes = torch.rand(samples, length, generator=generator) < 0.8
    bias = torch.randn(samples, 1, 1, length, generator=generator).bfloat16()
    under_spans, everything = expected(*inputs, visible), torch.ones_like(visible)
    return (
        inputs,
        [
            ({"full_attn_spans": spans}, under_spans),
            ({"full_attn_spans": spans, "attn_mask": visible}, under_spans),
            ({"attn_mask": holes}, expected(*inputs, holes[:, None, None])),
            ({"attn_mask": everything}, expected(*inputs)),
            ({"attn_mask": visible}, under_spans),
        ],
        [
            ({"attn_mask": bias}, expected(*inputs, bias)),
        ],
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("length", [129, 1000, 4231])
def test_matches_the_reference(omni, engine_kernel, monkeypatch, length, dtype):
    kernel = get_kernel(engine_kernel)
    native = dtype in kernel.dtypes
    if not native:  # these are too long for Triton's interpreter
        monkeypatch.setattr(kernel, "fallback", "torch")
    inputs, fused, dense = long_case(length)
    inputs = [tensor.to(dtype) for tensor in inputs]
    omni.start(engine_kernel, strict=native)
    for metadata, wanted in fused:
        assert_matches(omni.attend(inputs, fused=native, **metadata), wanted)
    monkeypatch.delenv(settings.STRICT_VARIABLE)
    for metadata, wanted in dense:
        assert_matches(omni.attend(inputs, fused=False, **metadata), wanted)


def means(result):
    """Of `position_inputs`: for each sample and row, the mean position of the keys seen."""
    assert (result == result[:, :, :1, :1]).all()
    return result[:, :, 0, 0].double()


def close(values):
    return pytest.approx(values, rel=2e-3)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [8, *EDGES])
def test_a_span_needs_no_mask_whatever_the_layers_flag(served, length, causal):
    inputs, start = position_inputs(1, length, length), length - 5
    (rows,) = means(served.attend(inputs, causal=causal, full_attn_spans=[[(start, start + 3)]]))
    assert rows[[0, start, start + 3]].tolist() == close([0, (start + 2) / 2, (start + 3) / 2])


@pytest.mark.parametrize("queries", [4, *EDGES])
def test_causal_rows_before_the_first_key_are_zero(served, queries):
    query, key, value = position_inputs(1, queries, 2)
    (rows,) = means(served.attend([query, key, value + 1], causal=True))
    assert rows.tolist() == [0] * (queries - 2) + [1, 1.5]


@pytest.mark.parametrize("rank", [2, 3, 4])
@pytest.mark.parametrize("keys", [4, *EDGES])
@pytest.mark.parametrize(
    ("kept", "hidden", "mean"), [([0, 0], -10000, 0.5), ([0, log(3)], -inf, 0.75)], ids=["large", "finite"]
)
def test_a_floating_mask_is_added(omni, engine_kernel, kept, hidden, mean, keys, rank):
    omni.start(engine_kernel)
    bias = torch.tensor([*kept, *[hidden] * (keys - 2)], dtype=torch.float32).view(*[1] * (rank - 1), keys)
    result = omni.attend(position_inputs(1, 1, keys), fused=False, attn_mask=bias)
    assert means(result).item() == close(mean)


def test_a_misshapen_mask_is_refused(served):
    with pytest.raises(ValueError, match="fits none"):
        served.attend(position_inputs(1, 4, 4), attn_mask=torch.ones(1, 3).bool())


@pytest.mark.parametrize("role", ["self", "cross"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("queries", [6, 4, *EDGES])
def test_a_key_mask_keeps_every_query_and_may_have_holes(served, queries, dtype, role):
    mask = torch.tensor([[1, 1, 0, 0], [0, 1, 0, 1]], dtype=dtype)
    rows = means(served.attend(position_inputs(2, queries, 4), role=role, attn_mask=mask))
    assert rows.tolist() == [[0.5] * queries, [2] * queries]


@pytest.mark.parametrize("size", [4, *EDGES])
def test_a_masks_rank_declares_its_layout_when_sizes_are_equal(served, size):
    keep = torch.ones(4, size, dtype=torch.bool).tril()
    by_row = keep[:, None].repeat(1, size, 1)
    for mask in (keep, keep[:, None, None], by_row, by_row[:, None]):
        rows = means(served.attend(position_inputs(4, size, size, heads=4), attn_mask=mask))
        assert rows.tolist() == [[sample / 2] * size for sample in range(4)]


def test_spans_place_short_queries_at_the_end_or_by_their_ranges(served):
    from vllm_omni.diffusion.attention.backends.abstract import QueryRange

    inputs, spans = random_inputs(2, 9, 40), [[(4, 12), (33, 38)], [(20, 40)]]
    visible = span_mask(spans, 40, 40)
    assert_matches(served.attend(inputs, full_attn_spans=spans), expected(*inputs, visible[:, :, -9:]))
    ranges, rows = (QueryRange(0, 4, 2), QueryRange(4, 9, 30)), [*range(2, 6), *range(30, 35)]
    result = served.attend(inputs, full_attn_spans=spans, query_ranges=ranges)
    assert_matches(result, expected(*inputs, visible[:, :, rows]))


@pytest.mark.parametrize("form", [torch.clone, additive], ids=["boolean", "additive"])
def test_other_masks_warn_once_and_leave_hidden_rows_zero(omni, engine_kernel, monkeypatch, caplog, form):
    omni.start(engine_kernel)
    inputs, keep = random_inputs(1, 9, 9), torch.ones(1, 9, 9, dtype=torch.bool).triu(1)
    for mask in (keep, keep[None]):
        assert_matches(omni.attend(inputs, fused=False, attn_mask=form(mask)), expected(*inputs, keep))
    assert caplog.text.count("scores every query against every key") == 1
    monkeypatch.setenv(settings.STRICT_VARIABLE, "1")
    with pytest.raises(FallbackError, match="attn_mask"):
        omni.attend(inputs, attn_mask=form(keep))


def test_a_mask_changed_in_place_is_read_again(served):
    with torch.inference_mode():
        inputs, mask = position_inputs(1, 4, 4), torch.ones(1, 1, 4, 4, dtype=torch.bool)
        assert means(served.attend(inputs, attn_mask=mask)).unique() == 1.5
        mask[..., 2:] = False
        assert means(served.attend(inputs, attn_mask=mask)).unique() == 0.5


def test_autocast_reaches_the_fused_kernel(served):
    query, key, value = inputs = random_inputs(1, 9, 9, torch.bfloat16)
    layer = served.layer(torch.bfloat16)
    with served.running(), torch.autocast("cpu", torch.bfloat16):
        result = layer(query.float(), key.float(), value)
    assert result.dtype == torch.bfloat16
    assert_matches(result, expected(*inputs))


@pytest.mark.only_on("xpu")
def test_the_stock_xpu_forward_claims_spans_and_ignores_them(stock_xpu):
    assert stock_xpu.layer().attn_backend.supports_piecewise_spans
    rows = means(stock_xpu.attend(position_inputs(1, 8, 8), full_attn_spans=[[(3, 6)]]))
    assert rows.tolist() == [[3.5] * 8]


@pytest.mark.only_on("xpu")
def test_the_stock_xpu_forward_fails_on_a_4d_mask(stock_xpu):
    with pytest.raises(AssertionError, match="must be 2D"):
        stock_xpu.attend(position_inputs(1, 8, 8), attn_mask=span_mask([[(3, 6)]], 8, 8))


def test_on_a_newer_release_only_plain_calls_and_masks_are_served(omni, monkeypatch, caplog):
    monkeypatch.setitem(releases.NEWEST_TESTED, "vllm-omni", "0.2.0")
    omni.start("torch")
    inputs = random_inputs(1, 6, 6)
    assert_matches(omni.attend(inputs), expected(*inputs))
    omni.attend(inputs, attn_mask=torch.arange(6)[None] < 4)
    assert caplog.text.count("is newer than 0.2.0") == 1
    with pytest.raises(NotImplementedError, match=r"this model's spans on it.*SKIP=untested_release"):
        omni.attend(inputs, full_attn_spans=[[(1, 3)]])
    with pytest.raises(NotImplementedError, match=r"field band, .*SKIP=unknown_option"):
        omni.attend(inputs, extra={"band": 2})
    monkeypatch.setenv(settings.SKIP_VARIABLE, "untested_release")
    omni.attend(inputs, full_attn_spans=[[(1, 3)]])


def test_a_field_that_we_have_never_seen_is_refused_if_set(omni, monkeypatch):
    from vllm_attn_plugin.diffusion import drift

    monkeypatch.setattr(drift, "_FIELDS", drift._FIELDS - {"video_layout"})
    omni.start("torch")
    omni.attend(random_inputs(1, 6, 6), video_layout=None)
    with pytest.raises(NotImplementedError, match="field video_layout, "):
        omni.attend(random_inputs(1, 6, 6), video_layout=(1, 2, 3))
