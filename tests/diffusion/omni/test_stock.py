"""Under `auto`, the stock backend keeps each call that it gets right on a fused kernel, and no other."""

import logging
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
import torch

from tests.diffusion.omni.mindie import LASER, LASER_MIN_LENGTH, padded_fusion_attention
from tests.diffusion.omni.waits import Waits
from tests.diffusion.oracle import SCALE, additive, assert_matches, expected, random_inputs, span_mask

LENGTH, SPANS = 12, [[(3, 8)], [(5, 12)]]
KEEP = torch.arange(LENGTH) % torch.tensor([[3], [4]]) > 0
PER_KEY, VISIBLE, CAUSAL = (
    KEEP[:, None, None],
    span_mask(SPANS, LENGTH, LENGTH),
    span_mask([[]], LENGTH, LENGTH),
)
ENDS = torch.tensor([0, 5, LENGTH], dtype=torch.int32)
DOCUMENTS = torch.block_diag(torch.ones(5, 5), torch.ones(7, 7)).bool()[None]
PACKED = {"cu_seqlens_q": ENDS, "cu_seqlens_k": ENDS, "max_seqlen_q": 7, "max_seqlen_k": 7}
ALL = "xpu mindie sdpa"

# The options of a call, what it should see, and the stock backends from which we take it.
CALLS = {
    "no mask": ({}, None, ""),
    "boolean keys": ({"attn_mask": KEEP}, PER_KEY, ""),
    "integer keys": ({"attn_mask": KEEP.long()}, PER_KEY, ""),
    "floating keys": ({"attn_mask": KEEP.float()}, PER_KEY, "xpu"),
    "one row of keys": ({"attn_mask": KEEP[:1]}, PER_KEY[:1], ""),
    "4D keys": ({"attn_mask": PER_KEY}, PER_KEY, ""),
    "3D": ({"attn_mask": VISIBLE[:, 0]}, VISIBLE, ALL),
    "4D": ({"attn_mask": VISIBLE}, VISIBLE, "xpu"),
    "additive": ({"attn_mask": additive(VISIBLE, torch.float16)}, VISIBLE, ALL),
    "spans": ({"full_attn_spans": SPANS}, VISIBLE, ALL),
    "spans and keys": ({"full_attn_spans": SPANS, "attn_mask": KEEP}, VISIBLE & PER_KEY, ALL),
    "spans and 4D": ({"full_attn_spans": SPANS, "attn_mask": VISIBLE}, VISIBLE, "xpu"),
    "causal spans and 4D": ({"full_attn_spans": SPANS, "attn_mask": VISIBLE, "causal": True}, VISIBLE, ALL),
    "documents": ({"extra": PACKED}, DOCUMENTS, ALL),
    "two requests": ({"extra": PACKED | {"npu_attn_varlen": True, "valid_kv_length": 12}}, DOCUMENTS, ALL),
    "unmasked padding": (
        {"extra": {"valid_kv_length": 7}},
        torch.arange(LENGTH).lt(7).expand(2, 1, 1, -1),
        ALL,
    ),
}


on_npu = partial(pytest.param, marks=pytest.mark.only_on(None, "ascend"))


@pytest.fixture(
    params=[on_npu("mindie"), on_npu("sdpa"), pytest.param("xpu", marks=pytest.mark.only_on("xpu"))]
)
def stock(request, omni, engine_kernel, monkeypatch):
    """`auto`, in strict mode, beside each stock backend that the kernel under test can meet."""
    if request.param == "mindie":
        torch_npu = import_module("torch_npu") if engine_kernel == "ascend" else ModuleType("torch_npu")
        monkeypatch.setattr(torch_npu, "npu_fusion_attention", padded_fusion_attention, raising=False)
        monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    start = partial(omni.start, platform=omni.vendor_of(engine_kernel), mindie=request.param == "mindie")
    start(engine_kernel, auto=True, strict=True)
    return SimpleNamespace(name=request.param, alone=partial(start, "off"))


@pytest.mark.parametrize("name", CALLS)
def test_auto_replaces_only_what_stock_cannot_serve(omni, stock, engine_kernel, name):
    options, visible, taken_from = CALLS[name]
    inputs = random_inputs(1 if visible is DOCUMENTS else 2, LENGTH, LENGTH)
    wanted, is_taken = expected(*inputs, visible), stock.name in taken_from.split()
    assert_matches(omni.attend(inputs, fused=is_taken, **options), wanted)
    assert omni.kernels_of(omni.layers[-1]) == ({engine_kernel} if is_taken else set())
    if stock.name == "mindie":
        assert bool(omni.mindie.calls) != is_taken

    # The CPU's SDPA serves two of them, where torch-npu's would be unfused, or would refuse the layout.
    if is_taken and (stock.name, name) not in {("sdpa", "additive"), ("sdpa", "3D")}:
        stock.alone()
        error = torch.inf
        with suppress(AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError):
            inputs[0] = inputs[0] * (SCALE * 8)  # the default scale, which is all that MindIE-SD gets
            error = (omni.attend(inputs, fused=False, scale=1 / 8, **options) - wanted).abs().max()
        assert error > 0.05


@pytest.mark.parametrize("name", ["no mask", "4D keys", "spans"])
def test_the_choice_is_made_inside_one_graph(omni, stock, name):
    from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

    options, visible, taken_from = CALLS[name]
    inputs, graphs = random_inputs(2, LENGTH, LENGTH), []
    layer = omni.layer()
    layer.attention.stock.impl.forward = lambda query, *others: query  # the vendors' own have graph breaks
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    result = compiled(*inputs, AttentionMetadata(**options))
    torch.compiler.reset()
    assert ("diffusion_attention" in graphs[0].code) == bool(taken_from)
    if taken_from:
        assert_matches(result, expected(*inputs, visible))


def test_causal_rows_sit_at_the_end_of_their_masked_keys(omni, stock):
    inputs = random_inputs(2, 5, LENGTH)
    assert_matches(
        omni.attend(inputs, causal=True, fused=stock.name != "mindie"), expected(*inputs, CAUSAL[:, :, -5:])
    )
    assert omni.kernels_of(omni.layers[-1]) == ({omni.kernel} if stock.name == "sdpa" else set())
    result = omni.attend(inputs, causal=True, fused=stock.name != "mindie", attn_mask=KEEP)
    assert_matches(result, expected(*inputs, CAUSAL[:, :, -5:] & PER_KEY))


@pytest.mark.only_on("xpu")
def test_a_head_size_that_intel_did_not_compile_is_replaced(omni):
    omni.start("xpu", auto=True, strict=True)
    inputs = random_inputs(1, LENGTH, LENGTH, head_size=192)
    assert_matches(omni.attend(inputs), expected(*inputs))
    assert omni.kernels_of(omni.layers[-1]) == {"xpu"}


def test_sana_wm_has_its_floating_keep_mask(omni, stock, tmp_path):
    from vllm_omni.diffusion.models.sana_wm.sana_wm_transformer import SanaWmCrossAttention

    from tests.diffusion.omni.harness import on_ranks

    def work(rank):
        with omni.configured():
            model = SanaWmCrossAttention(
                SimpleNamespace(hidden_size=128, linear_head_dim=64, cross_norm=False)
            )
        for weight in model.half().parameters():
            weight.data.normal_(std=0.1)
        image, text = torch.randn(2, 9, 128).half(), torch.randn(2, 300, 128).half()
        with torch.inference_mode():
            result = model(image, text, (torch.arange(300) < torch.tensor([[7], [300]])).float())
            assert_matches(result[:1], model(image[:1], text[:1, :7]).double())

    on_ranks(work, tmp_path)


def test_bagels_mask_of_each_layer_adds_no_wait(omni, stock):
    from vllm_omni.diffusion.utils.kv_utils import left_pad_stack

    query, key, value = random_inputs(2, 5, LENGTH)
    (keys, keep), (values, _) = (left_pad_stack([each[0], each[1, :7]]) for each in (key, value))

    def waits_of_a_step():
        with Waits() as waits:
            results = [
                omni.attend([query, keys, values], fused=False, attn_mask=keep.clone()) for _ in range(3)
            ]
        return waits.count, results[-1]

    ours, result = waits_of_a_step()
    assert_matches(result, expected(query, keys, values, keep[:, None, None]))
    stock.alone()
    assert ours == waits_of_a_step()[0]
    assert (ours == 0) == (stock.name != "xpu")


def minimax_h3(omni, real, total):
    """Its attention over one request and its padding, and the right result for the request's rows."""
    from vllm_omni.diffusion.models.minimax_h3.minimax_h3_transformer import MiniMaxH3Attention

    query, key, value = inputs = random_inputs(1, total, total, heads=1)
    model = SimpleNamespace(attention=omni.layer(heads=1, qkv_layout="BSND"), vsa_sparsity=None)
    packing = {"cu_seqlens": torch.tensor([0, real, total]).int(), "max_seqlen": real, "packed_total": total}
    result = MiniMaxH3Attention._run_packed_attention(model, query[0], key[0], value[0], **packing)
    return result[None, :real], expected(*(tensor[:, :real] for tensor in inputs))


@pytest.mark.parametrize("total", [9, LENGTH])
def test_minimax_h3_stays_on_stock(omni, stock, total):
    assert_matches(*minimax_h3(omni, 9, total))
    assert not omni.kernels_of(omni.layers[-1])
    assert omni.mindie.calls == (["varlen"] if stock.name == "mindie" else [])


@pytest.mark.parametrize("auto", [False, True], ids=["named", "auto"])
def test_a_chosen_laser_keeps_every_call_that_it_gets_right(omni, monkeypatch, caplog, auto):
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", LASER)
    omni.start("torch", auto=auto, platform="npu", mindie=True, strict=True)
    inputs = random_inputs(1, LASER_MIN_LENGTH, LASER_MIN_LENGTH, heads=1)
    assert_matches(omni.attend(inputs), expected(*inputs))
    result, wanted = minimax_h3(omni, LASER_MIN_LENGTH, LASER_MIN_LENGTH + 8)
    torch.testing.assert_close(result.double(), wanted, atol=0.01, rtol=0)  # it scales float16 down by 256
    assert omni.mindie.calls == [LASER, LASER]

    keep = torch.arange(LASER_MIN_LENGTH)[None] < 9
    with Waits() as waits:
        results = [omni.attend(inputs, attn_mask=keep) for _ in range(2)]
    assert_matches(results[0], wanted := expected(*inputs, keep))
    assert (
        waits.count == 0 and caplog.text.count("would ignore this attn_mask. Falling back to TORCH_SDPA") == 1
    )
    omni.start("off", platform="npu", mindie=True)
    assert (omni.attend(inputs, attn_mask=keep) - wanted).abs().max() > 0.5


@pytest.mark.parametrize("asked", ["auto", "FLASH_ATTN"])
def test_the_variable_without_mindie_means_sdpa(omni, monkeypatch, caplog, asked):
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", LASER)
    monkeypatch.setenv("DIFFUSION_ATTENTION_BACKEND", asked)
    omni.start("torch", auto=True, platform="npu")
    inputs = random_inputs(1, 4, 4)
    assert_matches(omni.attend(inputs), expected(*inputs))
    assert not omni.kernels_of(omni.layers[-1])
    assert_matches(*minimax_h3(omni, 9, LENGTH))
    assert caplog.text.count("MINDIE_SD_FA_TYPE has no effect") == 1


def test_a_step_that_adds_a_route_logs_the_table_once(omni, caplog):
    from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

    omni.start("torch", auto=True, platform="npu", mindie=True)
    layers, inputs = [omni.layer(scale=1 / 8) for _ in range(3)], random_inputs(2, LENGTH, LENGTH)
    bias = torch.arange(LENGTH).half().view(1, 1, 1, -1)
    with caplog.at_level(logging.INFO, "vllm.attn_plugin"), omni.configured():
        for _ in range(3):
            for layer in layers:
                layer(*inputs, AttentionMetadata(full_attn_spans=SPANS))
            layers[0](*inputs, AttentionMetadata(attn_mask=bias))
    assert caplog.text.count("Falling back to dense-mask SDPA") == 1
    first, second = (message for message in caplog.messages if "diffusion layers:" in message)
    assert "dense" not in first
    assert [" ".join(line.split()) for line in second.splitlines()[2:]] == [
        "3 causal, spans, 2/1 heads of 64 torch passed",
        "1 dense mask, 2/1 heads of 64 dense-mask SDPA not run fallback: torch cannot run it",
        "3 other calls, 2/1 heads of 64 stock:MindIE-SD not run",
        "torch, because the stock backend ignores spans.",
    ]
