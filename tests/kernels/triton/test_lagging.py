"""The loop that adds each tile's values a step late, which only Hopper's settings choose."""

import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.triton import launch

# Whole tiles from the start, after a gap, and none.
BATCH = (Visibility(20, 300), Visibility(20, 500, window=260, prefix=5), Visibility(20, 40))


def test_each_weight_meets_its_own_value(device, retile):
    retile(rows=64, keys=32, warps=4, steady=True, lags=True, masks_all=False, split_keys=(512, 512))
    case = Case("", BATCH, heads=2, kv_heads=1, head_size=16, block_size=64)
    assert check(case, get_kernel("triton"), torch.float32, device) is None
    (programs,) = launch._programs.values()
    assert all(program.constants.lags for program in programs.values())
