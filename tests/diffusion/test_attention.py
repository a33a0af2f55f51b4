"""The part of the adapter that needs no vllm-omni."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.diffusion.oracle import SCALE, additive, assert_matches, expected, random_inputs, span_mask
from vllm_attn_plugin.diffusion import attention, dense
from vllm_attn_plugin.diffusion.shared import SharedState
from vllm_attn_plugin.kernels.route import FallbackError, get_kernel
from vllm_attn_plugin.settings import SELF_CHECK_VARIABLE


@pytest.fixture(autouse=True)
def no_self_check(monkeypatch):
    """It has tests of its own, and is slow in Triton's interpreter."""
    monkeypatch.setenv(SELF_CHECK_VARIABLE, "0")


def attend(inputs, kernel="torch", strict=True, **options):
    device = "cuda" if kernel == "triton" and torch.cuda.is_available() else "cpu"
    inputs = [tensor.to(device) for tensor in inputs]
    layer = SharedState(get_kernel(kernel), strict).new_layer(SCALE)
    return attention.diffusion_attention(layer, *inputs, **options).cpu()


def cuts(draw, length, count):
    return sorted(draw(st.lists(st.integers(0, length), min_size=count, max_size=count)))


@st.composite
def calls(draw):
    """Options that a fused kernel must serve, and the same as a `[batch, 1, queries, keys]` mask."""
    kind = draw(st.sampled_from(["spans", "documents", "plain"]))
    samples = 1 if kind == "documents" else draw(st.integers(1, 3))
    query_len, key_len = draw(st.integers(1, 20)), draw(st.integers(1, 20))
    options = {"causal": draw(st.booleans())}
    if sharded := draw(st.booleans()):
        query_len = key_len
    visible = span_mask([[]] * samples, query_len, key_len) | (not options["causal"])
    if kind == "spans":
        edges = [cuts(draw, key_len, 4) for _ in range(samples)]
        options["spans"] = [[(a, b), (c, d)] for a, b, c, d in edges]
        real = [[(a, b) for a, b in own if a < b] for own in options["spans"]]
        visible = span_mask(real, query_len, key_len)
    elif kind == "documents":
        starts = [[0, *cuts(draw, length, 3)] for length in (query_len, key_len)]
        options["cu_seqlens"] = [torch.tensor(own, dtype=torch.int32) for own in starts]
        visible = torch.zeros_like(visible)
        for (a, b), (c, d) in zip(*map(pairwise, starts), strict=True):
            visible[..., a:b, c:d] = span_mask([[]], b - a, d - c) | (not options["causal"])
    if sharded:
        a, b, c, d = cuts(draw, key_len, 4)
        (a, b), (c, d) = draw(st.permutations([(a, b), (c, d)]))
        options["query_ranges"] = [(0, b - a, a), (b - a, b - a + d - c, c)]
        visible = visible[:, :, [*range(a, b), *range(c, d)]]
    if draw(st.booleans()):
        options["valid_keys"] = draw(st.integers(0, key_len))
        visible = visible & (torch.arange(key_len) < options["valid_keys"])
    if form := draw(st.sampled_from(["keys", "whole", "additive", None])):
        generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
        keep = torch.rand(samples, key_len, generator=generator) < draw(st.sampled_from([0.6, 0.9, 1]))
        visible = visible & keep[:, None, None]
        options["mask"] = {"keys": keep, "whole": visible, "additive": additive(visible)}[form]
    return options, visible


@settings(max_examples=40)
@given(calls())
def test_any_mix_of_metadata_stays_fused(kernel, call):
    options, visible = call
    inputs = random_inputs(len(visible), *visible.shape[2:])
    assert_matches(attend(inputs, kernel, **options), expected(*inputs, visible))


@settings(max_examples=300)
@given(calls(), st.sampled_from([None, "keep", "bias"]), st.sampled_from([1, 2]))
def test_any_mask_is_honoured_beside_any_metadata(call, form, mask_heads):
    options, visible = call
    inputs = random_inputs(len(visible), *visible.shape[2:], torch.float32)
    bias = torch.randn(
        len(visible), mask_heads, *visible.shape[2:], generator=torch.Generator().manual_seed(1)
    )
    if form == "keep":
        options["mask"] = visible = visible & (bias > -0.5)
    elif form == "bias":
        own = options.get("mask", torch.tensor(True))
        own = own[:, None, None] if own.dim() == 2 else own
        options["mask"] = bias + (own if own.is_floating_point() else additive(own))
        visible = bias + additive(visible)
    assert_matches(attend(inputs, strict=False, **options), expected(*inputs, visible))


def test_a_dense_mask_warns_once_with_its_cost_and_is_an_error_when_strict(caplog):
    for length in (5, 9):
        inputs, mask = random_inputs(1, length, length), torch.eye(length, dtype=torch.bool)[None]
        assert_matches(attend(inputs, strict=False, mask=mask), expected(*inputs, mask))
    (warning,) = caplog.messages
    assert "scores every query against every key" in warning
    with pytest.raises(FallbackError, match="attn_mask"):
        attend(inputs, mask=mask)


def test_a_dense_mask_is_served_in_parts(monkeypatch):
    monkeypatch.setattr(dense, "SCORE_BUDGET", 1)
    inputs, bias = random_inputs(2, 600, 7), torch.arange(600 * 7).view(1, 600, 7).sin()
    assert_matches(attend(inputs, strict=False, mask=bias), expected(*inputs, bias))


def test_biases_beyond_half_precision_survive():
    inputs, bias = random_inputs(1, 3, 4), torch.tensor([[-1e5, -1e5 + 1, -1e5 + 2, -1e9]])
    assert_matches(attend(inputs, strict=False, mask=bias), expected(*inputs, bias))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_dtypes_lowest_value_hides_a_key(dtype):
    inputs, keep = random_inputs(2, 3, 4), torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0]]).bool()
    mask = additive(keep, dtype, torch.finfo(dtype).min)
    assert_matches(attend(inputs, mask=mask), expected(*inputs, keep[:, None, None]))


@settings(max_examples=40)
@given(calls(), st.randoms(use_true_random=False))
def test_rows_that_differ_only_in_where_they_stop_stay_fused(kernel, call, random):
    options, visible = call
    samples, _, query_len, key_len = visible.shape
    ends = torch.tensor([random.randint(0, key_len) for _ in range(samples * query_len)])
    options["mask"] = visible = visible & (torch.arange(key_len) < ends.view(samples, 1, -1, 1))
    inputs = random_inputs(samples, query_len, key_len)
    assert_matches(attend(inputs, kernel, **options), expected(*inputs, visible))


def test_a_mask_with_a_ragged_edge_is_not_cut_into_a_sequence_for_each_row():
    inputs, ends = random_inputs(1, 64, 9), torch.arange(64) * 4 % 9
    with pytest.raises(FallbackError, match="attn_mask"):
        attend(inputs, mask=torch.arange(9) < ends[None, :, None])


def test_a_graph_capture_is_refused_what_a_replay_would_not_reread(monkeypatch):
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    shared, inputs = SharedState(get_kernel("torch"), strict=True), random_inputs(1, 4, 4)
    for _ in range(2):
        attention.diffusion_attention(shared.new_layer(SCALE), *inputs, spans=[[(1, 3)]])
    assert len(shared.captured) == 1
    for options in ({"mask": torch.ones(1, 4).bool()}, {"cu_seqlens": [torch.tensor([0, 4])] * 2}):
        with pytest.raises(NotImplementedError, match="graph"):
            attend(inputs, **options)


def ones(*shape):
    return torch.ones(shape, dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"mask": ones(*shape)}, "fits none")
            for shape in [(6,), (4, 6), (1, 4), (1, 6, 6), (1, 3, 4, 6), (2, 1, 4, 6), (1, 1, 1, 4, 6)]
        ),
        ({"mask": torch.tensor([[0, 0, 0, 0, -10000, -10000]])}, "ambiguous"),
        ({"mask": torch.tensor([[0, 0, 0, 0, 0, torch.nan]])}, "NaN"),
        ({"mask": torch.tensor([[0, 0, 0, 0, 0, torch.inf]])}, r"\+inf"),
        ({"mask": ones(1, 6).to(torch.complex64)}, "complex64"),
        ({"spans": []}, "one list for each"),
        ({"spans": [(1, 3)]}, "tuples of 2 integers"),
        ({"spans": [[(1.5, 3)]]}, "tuples of 2 integers"),
        ({"spans": [[(1, 4), (3, 5)]]}, "overlap"),
        ({"spans": [[(3, 7)]]}, "within the 6 keys"),
        ({"query_ranges": [(0, 3, 0)]}, "tile"),
        ({"query_ranges": [(0, 2, 0), (3, 4, 3)]}, "tile"),
        ({"query_ranges": [(0, 4, 3)]}, "within the 6 keys"),
        ({"cu_seqlens": [torch.tensor([0, 5])] * 2}, "cu_seqlens_q must rise"),
        ({"cu_seqlens": [torch.tensor([0, 3, 2])] * 2}, "cu_seqlens_q must rise"),
        ({"cu_seqlens": [torch.tensor([0, 4]), torch.tensor([0, 3, 6])]}, "same number"),
        ({"cu_seqlens": [torch.tensor([0.0, 4])] * 2}, "1D integers"),
        ({"cu_seqlens": [torch.tensor([0, 4])] * 2, "spans": [[]]}, "no full_attn_spans"),
        ({"valid_keys": 7}, "valid_kv_length"),
    ],
)
def test_refuses_what_it_cannot_honour(options, message):
    with pytest.raises(ValueError, match=message):
        attend(random_inputs(1, 4, 6), strict=False, **options)


def test_refuses_tensors_that_do_not_fit():
    query, key, value = random_inputs(2, 4, 6)
    for inputs in [(query[0], key[0], value[0]), (query, key[:1], value[:1]), (query, key, value.float())]:
        with pytest.raises(ValueError, match="value"):
            attend(inputs)
