"""The Triton kernel's rounding, and the range of scores that it survives."""

from dataclasses import replace

import pytest
import torch

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.checks.case import Case, Inputs, mismatch
from vllm_attn_plugin.checks.catalogue import CASES
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, dtype_name
from vllm_attn_plugin.visibility.reference import reference_attention


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter reports the overflow
@pytest.mark.parametrize("far", [-500.0, -60.0, 60.0, 135.0, 150.0, 500.0])
@pytest.mark.parametrize("where", [slice(0, 640), slice(300, 301), slice(640, None)], ids=str)
def test_scores_far_from_those_on_the_diagonal(device, far, where):
    """Whole tiles keep the reference score of the masked ones, and must be redone if that overflows."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    query, key = torch.zeros(40, 4, 64), torch.zeros(700, 1, 64)
    query[..., 0], key[where, :, 0] = 1, far
    value = torch.randn(700, 1, 64, generator=torch.Generator().manual_seed(0))
    inputs, batch = [tensor.to(device, dtype) for tensor in (query, key, value)], [Visibility(40, 700)]
    out = attention(*inputs, batch, scale=1, kernel="triton", strict=True)
    assert mismatch(out, reference_attention(*inputs, batch, scale=1).cpu()) is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_large_values_under_large_weights(device):
    """The sum of the weights stays in range, but not that of the weighted values."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    query, key, value = torch.zeros(40, 4, 64), torch.zeros(700, 1, 64), torch.full((700, 1, 64), 2.0**60)
    query[..., 0], key[300, :, 0] = 1, 110
    inputs = (tensor.to(device, dtype) for tensor in (query, key, value))
    out = attention(*inputs, [Visibility(40, 700)], scale=1, kernel="triton", strict=True)
    assert mismatch(out / 2.0**60, torch.ones(out.shape)) is None


def test_small_values_under_small_weights(device):
    """A steady reference lies far above every score, so their products are near float32's least."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    inputs = Inputs.of(Case("", (Visibility(40, 700),), kv_heads=1), dtype, device)
    small = replace(inputs, value=inputs.value * 2.0**-30)
    assert mismatch(small.attention("triton") * 2.0**30, inputs.reference()) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("gain", [2.0**-40, 2.0**40])
def test_a_query_beyond_float16s_range_over_an_fp8_cache(device, gain):
    inputs = Inputs.of(Case("", (Visibility(2, 300),), fp8=torch.float8_e4m3fn), torch.bfloat16, device)
    scoring = replace(inputs.scoring, scale=inputs.scoring.scale / gain)
    scaled = replace(inputs, query=inputs.query * gain, scoring=scoring)
    assert mismatch(scaled.attention("triton"), inputs.reference()) is None


LARGE = [
    Case("prompt", (Visibility(4231, 4231, spans=[(135, 2000)]),), head_size=128),
    Case("soft cap", (Visibility(1000, 1000),), head_size=128, softcap=50.0, scale=0.5),
    Case("heads of 192", (Visibility(700, 1500),), head_size=192),
    Case("heads of 256", (Visibility(700, 1500, window=900),), head_size=256, softcap=50.0),
    Case("fp8", (Visibility(700, 1500),), head_size=128, fp8=torch.float8_e4m3fn),
    Case("decode", (Visibility(1, 40_000),) * 2, heads=8, head_size=128),
]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_name)
@pytest.mark.parametrize(
    "example", [*(case for case in CASES if case.size > 1e6), *LARGE], ids=lambda c: c.topic
)
def test_the_error_is_at_most_twice_plain_torchs(device, example, dtype):
    inputs = Inputs.of(example, dtype, device)
    exact = inputs.reference()
    ours, plain = inputs.attention("triton").cpu(), inputs.reference(dtype)
    # Where plain torch happens to be exact, a result is still allowed its own rounding.
    rounding = torch.finfo(dtype).eps * exact.abs().max() / 2
    assert (ours - exact).abs().max() <= 2 * max((plain - exact).abs().max(), rounding)
