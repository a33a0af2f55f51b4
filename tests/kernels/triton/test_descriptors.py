"""Keys and values through a tensor descriptor for each page, as Intel's cards take them."""

from dataclasses import replace

import pytest
import torch
import triton

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.triton import launch

# Every key that no row sees is NaN, on either side of a window and between it and the prefix.
STEP = Case(
    "", (Visibility(70, 400), Visibility(9, 300, window=40, prefix=5), Visibility(1, 700)), kv_heads=1
)


@pytest.mark.parametrize(
    ("changes", "uses_descriptors"),
    [
        ({"layout": "packed"}, True),
        ({"layout": "head-major", "head_size": 80, "block_size": 48}, True),
        ({"layout": "interleaved", "head_size": 192, "value_size": 128}, True),
        ({"fp8": torch.float8_e4m3fn}, True),
        ({"block_size": 8}, False),
        ({"head_size": 20}, False),
    ],
    ids=str,
)
def test_descriptors_serve_where_pages_and_strides_allow(device, retile, changes, uses_descriptors):
    retile(descriptors=True, stages=1)  # NVIDIA's back end cannot pipeline the making of descriptors
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
    assert check(replace(STEP, **changes), get_kernel("triton"), torch.float16, device) is None
    (programs,) = launch._programs.values()
    assert {program.constants.descriptors for program in programs.values()} == {uses_descriptors}
