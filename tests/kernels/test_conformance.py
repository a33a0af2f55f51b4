"""Every kernel against the dense reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.strategies import batches
from vllm_attn_plugin.checks.case import Case, Inputs, check, mismatch, poison_for
from vllm_attn_plugin.checks.catalogue import CASES
from vllm_attn_plugin.kernels.route import FallbackError, get_kernel
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, dtype_name

# On a CPU, cases with more multiply-adds than this run in float16 alone.
LARGE = 5e8


def assert_conforms(case, kernel, dtype, device):
    """A case that the kernel accepts runs on it alone. One that it refuses is refused, or falls back."""
    if case.unsupported(get_kernel(kernel), dtype, device) is None:
        assert check(case, get_kernel(kernel), dtype, device) is None
        return
    inputs = Inputs.of(case, dtype, device, poison_for(get_kernel(kernel)))
    with pytest.raises(FallbackError, match=f"The {kernel} kernel cannot run"):
        inputs.attention(kernel, strict=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)  # fall back to torch: the interpreter is slow
        assert mismatch(inputs.attention(kernel, strict=False), inputs.reference()) is None


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        runs = [
            pytest.param(case, dtype, id=f"{index}-{case.topic}-{dtype_name(dtype)}")
            for index, case in enumerate(CASES)
            for dtype in FLOAT_DTYPES
            if torch.cuda.is_available() or case.size < LARGE or dtype == torch.float16
        ]
        metafunc.parametrize(("case", "dtype"), runs)


def test_catalogue(kernel, case, dtype, device):
    assert_conforms(case, kernel, dtype, device)


@settings(max_examples=60)
@given(batch=batches(longest=300), layout=st.sampled_from(["packed", "interleaved"]), sinks=st.booleans())
def test_any_batch(kernel, device, batch, layout, sinks):
    assert_conforms(
        Case("random", batch, layout=layout, heads=2, kv_heads=1, sinks=sinks), kernel, torch.float16, device
    )
