"""Each claim of our vllm-omni backends, proved through its layer."""

import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.diffusion.oracle import SCALE, additive, expected, random_inputs, span_mask
from tests.support import checkpoints
from tests.support.capabilities import capabilities, prove, walk
from tests.support.layers import RealLayer, common_metadata, configure, plugin  # noqa: F401
from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.route import get_kernel

LENGTH, REAL = 12, 7
PAGED = {"diffusion_kv_mode": "paged_scheduler", "diffusion_kv_max_rows_per_request": 1}
HEAD_SIZES = [(size,) for size in (8, 72, 100, 256, 640)]


def holds(omni, mask, head_size=64, fused=True, rows=LENGTH, **metadata):
    inputs = random_inputs(1, LENGTH, LENGTH, head_size=head_size)
    result = omni.attend(inputs, fused=fused, **metadata)
    prove(result[:, :rows], expected(*inputs, mask)[:, :rows], expected(*inputs)[:, :rows])


def spans(omni, **options):
    holds(omni, span_mask([[(3, 6)]], LENGTH, LENGTH), full_attn_spans=[[(3, 6)]], **options)


def masks(omni, spec):
    keep, band = torch.arange(LENGTH)[None] % 3 > 0, torch.ones(1, LENGTH, LENGTH).tril(2).bool()
    holds(omni, keep, fused=omni.layer().attention.stock is None, attn_mask=keep)
    for mask in (band, band[None], additive(band[None]) + keep):
        holds(omni, mask, fused=False, attn_mask=mask)


def key_prefix(omni):
    holds(omni, torch.arange(LENGTH) < REAL, extra={"valid_kv_length": REAL})


def packed_padding(omni):
    from vllm_omni.diffusion.attention.backends.abstract import PackedPaddingMetadata

    ends, real = torch.tensor([0, REAL], dtype=torch.int32), torch.arange(LENGTH) < REAL
    padding = PackedPaddingMetadata(REAL, REAL, ends, ends)
    holds(omni, real, rows=REAL, packed_padding=padding)
    holds(omni, span_mask([[]], LENGTH, LENGTH), rows=REAL, causal=True, packed_padding=padding)


def documents(omni):
    ends = torch.tensor([0, 3, REAL, LENGTH], dtype=torch.int32)
    mask = torch.block_diag(*(torch.ones(length, length) for length in ends.diff().tolist())).bool()
    holds(
        omni, mask, extra={"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": 5, "max_seqlen_k": 5}
    )
    with pytest.raises(ValueError, match="both cu_seqlens_q and cu_seqlens_k"):
        holds(omni, mask, extra={"cu_seqlens_q": ends})


def cross_call(omni, mask=None, heads=(2, 1)):
    """As many queries as keys, so that a key mask could be taken for a query mask too."""
    inputs = random_inputs(1, LENGTH, LENGTH, heads=heads[0], kv_heads=heads[1])
    result = omni.attend(inputs, role="cross", fused=False, **{} if mask is None else {"attn_mask": mask})
    other = span_mask([[]], LENGTH, LENGTH) if mask is None else None
    prove(result, expected(*inputs, mask), expected(*inputs, other))
    assert omni.kernels_of(omni.layers[-1]) or omni.layers[-1].attention.stock


def paged_kv(omni, native):
    """Later rows see keys that only the cache holds. `native` stands for vLLM's flash backend."""
    from vllm_omni.diffusion.diffusion_kv.paged_attention_adapter import DiffusionPagedAttentionContext
    from vllm_omni.diffusion.forward_context import override_paged_kv_adapter

    def prepare(common, name, query, key, value, omni_attn_metadata):
        step = native.group.get_metadata_builder().build(0, common)
        tensors = query[0], key[0], value[0], common.slot_mapping
        return DiffusionPagedAttentionContext(native.layer, *tensors, step, None, (), query.shape[:2], True)

    inputs = random_inputs(1, LENGTH, LENGTH, kv_heads=2)
    native.layer.impl.scale = SCALE
    layer = omni.layer(kv_heads=2, causal=True, paged_kv_cache_role="self", config=PAGED)
    for start, end in ((0, REAL), (REAL, LENGTH)):
        adapter = SimpleNamespace(
            prepare_layer_context=partial(prepare, common_metadata([end - start], [end]))
        )
        with omni.configured(), override_paged_kv_adapter(adapter):
            result = layer(*(part := [tensor[:, start:end] for tensor in inputs]))
    wanted = expected(*inputs, span_mask([[]], LENGTH, LENGTH))[:, REAL:]
    prove(result, wanted, expected(*part, span_mask([[]], LENGTH - REAL, LENGTH - REAL)))


def quantisation(omni, precision, platform):
    """The request reaches MindIE-SD's operator, or is refused if that would drop a restriction."""
    from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

    omni.mindie.quant_attention = lambda *tensors, precision, **options: precision
    layer, inputs = omni.layer(config={"diffusion_kv_cache_dtype": precision}), random_inputs(1, 4, 4)
    assert layer(*inputs) == precision
    with pytest.raises(NotImplementedError, match=f"{precision} attention cannot honour"):
        layer(*inputs, AttentionMetadata(extra={"valid_kv_length": 2}))


def backend_proofs(omni, native=None):
    def head_size(size):
        spans(omni, head_size=size, fused=False)

    return {
        "supports_piecewise_spans": partial(spans, omni),
        "supports_attention_mask": partial(masks, omni),
        "supports_prefix_kv_slicing": partial(key_prefix, omni),
        "supports_packed_mask_free": partial(packed_padding, omni),
        "supports_multi_doc_packed_varlen": partial(documents, omni),
        "supports_paged_kv": partial(paged_kv, omni, native),
        "supports_head_size": head_size,
        "get_supported_head_sizes": partial(head_size, 24),  # any
        "supported_platforms": partial(spans, omni),  # any, and so this one
        "supports_cross_kv_mask": partial(cross_call, omni, torch.arange(LENGTH)[None] % 3 > 0),
        "supports_cross_pair_mask": partial(
            cross_call, omni, torch.ones(1, 1, LENGTH, LENGTH).tril(2).bool()
        ),
        "supports_cross_head_geometry": lambda *heads: cross_call(omni, heads=heads),
    }


ARGUMENTS = {"supports_attention_mask": [(None,)], "supports_head_size": HEAD_SIZES}
ARGUMENTS["supports_cross_head_geometry"] = [(2, 2), (4, 2), (3, 2)]


@pytest.mark.parametrize(
    ("platform", "auto"), [(None, False), ("unspecified", True), ("xpu", True), ("npu", True)]
)
def test_every_claim_is_proved(omni, engine_kernel, configure, monkeypatch, platform, auto):  # noqa: F811
    from vllm_omni.diffusion.attention.backends.abstract import AttentionBackend, AttentionImpl
    from vllm_omni.platforms import current_omni_platform

    monkeypatch.setenv(settings.SELF_CHECK_VARIABLE, "0")  # it would replace a kernel that ignored a feature
    monkeypatch.setattr(get_kernel("xpu"), "fallback", "torch")  # Triton's interpreter is slow
    paged = platform in ("xpu", "npu")
    native = RealLayer(configure(checkpoints.QWEN2, dtype="float16")) if paged else None
    omni.start(engine_kernel, platform=platform, auto=auto, mindie=True)
    layer = omni.layer()
    proofs = backend_proofs(omni, native)
    claimed = walk(layer.attn_backend, AttentionBackend, proofs, ARGUMENTS)
    # Beside a stock backend, models must pack as they do for it.
    packing = {"supports_prefix_kv_slicing", "supports_multi_doc_packed_varlen"}
    unclaimed = {"npu": packing, "xpu": packing | {"supports_packed_mask_free"}}
    cross = {name for name in proofs if "cross" in name}  # beside a stock backend, those claims are its own
    expected_claims = proofs.keys() - unclaimed.get(platform, {"supports_paged_kv"})
    assert claimed - cross == expected_claims - cross
    assert paged or cross <= claimed

    platform = current_omni_platform.device_name
    precisions = {"supports_kv_cache_dtype": [(each, platform) for each in ("fp8", "mxfp8", "mxfp4", "int8")]}
    assert not layer.attention.supports_kv_cache_dtype("fp8", "cuda")
    proofs = {"supports_kv_cache_dtype": partial(quantisation, omni)}
    assert bool(walk(layer.attention, AttentionImpl, proofs, precisions)) == (platform == "npu")


@pytest.mark.only_on("xpu")
def test_the_walk_fails_the_stock_xpu_backend(stock_xpu):
    from vllm_omni.diffusion.attention.backends.abstract import AttentionBackend

    proofs = backend_proofs(stock_xpu)
    only_spans = dict.fromkeys([*proofs, "accept_output_buffer"], lambda *arguments: None) | {
        "supports_piecewise_spans": partial(spans, stock_xpu)
    }
    with pytest.raises(AssertionError, match=r"supports_piecewise_spans\(\) is claimed, but its proof fails"):
        walk(stock_xpu.layer().attn_backend, AttentionBackend, only_spans, ARGUMENTS)


def test_vllm_omni_reads_each_capability_as_its_base_class_declares_it(omni):
    from vllm_omni.diffusion.attention.backends.abstract import AttentionBackend

    folder = Path(sys.modules["vllm_omni"].__file__).parent
    use = re.compile(rf"(?:backend|backend_cls)\.({'|'.join(capabilities(AttentionBackend))})\b(\(?)")
    uses = {found for path in folder.rglob("*.py") for found in use.findall(path.read_text())}
    assert {("supports_piecewise_spans", ""), ("supports_attention_mask", "(")} <= uses
    assert all(bool(call) == callable(getattr(AttentionBackend, name)) for name, call in uses)


@pytest.mark.parametrize(("kernel_name", "platform"), [("torch", "xpu"), (None, "unspecified")])
def test_paged_kv_is_refused_by_name_where_it_is_not_claimed(omni, kernel_name, platform):
    omni.start(kernel_name, platform=platform)
    with pytest.raises(NotImplementedError, match="diffusion_kv_mode=paged_scheduler"):
        omni.layer(paged_kv_cache_role="self", config=PAGED)
