"""Heads that are no power of two, which Hopper cuts into unequal parts or fetches through tensor maps."""

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.triton import launch
from vllm_attn_plugin.kernels.triton.constants import part_widths
from vllm_attn_plugin.kernels.triton.tile import Tile

# Whole tiles from the start, in splits, nowhere, and after a gap. The gap comes last: its keys are NaN,
# and a tile that read them by mistake would be redone rightly.
BATCH = (
    Visibility(70, 300, causal=False),
    Visibility(70, 1300),
    Visibility(40, 40),
    Visibility(70, 500, window=330, prefix=5),
)
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32
PAGES = pytest.mark.parametrize(
    "pages", [{"layout": "packed"}, {"block_size": 16}, {"block_size": 128, "layout": "interleaved"}], ids=str
)


def test_parts_cover_a_head_with_the_least_padding():
    tile = Tile(64, 32, 4, 2, unequal_parts=2)
    sizes = {8: (16,), 72: (64, 16), 104: (128,), 136: (128, 16), 152: (128, 32), 200: (256,)}
    assert {size: part_widths(size, tile) for size in sizes} == sizes


@PAGES
@pytest.mark.parametrize("fields", [{"unequal_parts": 2}, {"tensor_maps": True}], ids=str)
def test_each_way(fields, pages, device, retile):
    retile(rows=64, keys=32, warps=4, stages=2, steady=True, masks_all=False, **{"unequal_parts": 0} | fields)
    case = Case("", BATCH, heads=4, kv_heads=2, head_size=72, **pages)
    assert check(case, get_kernel("triton"), DTYPE, device) is None
    (programs,) = launch._programs.values()
    for _, constants in programs.values():
        assert constants.tensor_maps == ("tensor_maps" in fields and pages != {"block_size": 16})
        assert constants.k.parts == fields.get("unequal_parts", 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@PAGES
@pytest.mark.parametrize("head_size", [72, 80, 136, 160, 168, 200, 248])
def test_the_cards_own_tiles(head_size, pages, device):
    case = Case("", BATCH, heads=32, kv_heads=16, head_size=head_size, **pages)
    assert check(case, get_kernel("triton"), DTYPE, device) is None
