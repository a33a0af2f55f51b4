"""Which cards and layers get Intel's tiles. `make intel` judges the tiles themselves."""

from types import SimpleNamespace

import pytest
import torch

from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.triton import intel_tiles, tuning
from vllm_attn_plugin.visibility.rule import Visibility

pytestmark = pytest.mark.only_on("xpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("block_loads", "grf_mode"), [(True, "256"), (False, None)])
def test_only_a_card_with_block_loads_gets_them(monkeypatch, block_loads, dtype, grf_mode):
    card = SimpleNamespace(
        has_subgroup_matrix_multiply_accumulate=True,
        has_subgroup_2d_block_io=block_loads,
        gpu_subslice_count=20,
    )
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: card)
    monkeypatch.setattr(tuning, "card_of", tuning.card_of.__wrapped__)
    for size in (64, 128, 256, 512):
        for tile in tuning.tiles_for.__wrapped__(
            LayerShape(torch.device("xpu"), dtype, dtype, 8, 2, size, size, 64)
        ):
            assert tile.launch_options().get("grf_mode") == grf_mode


@pytest.mark.parametrize(
    ("kv_dtype", "value_size", "descriptors"),
    [(torch.float16, 32, True), (torch.float16, 24, False), (torch.float8_e5m2, 32, False)],
)
def test_rows_too_narrow_for_a_block_load_get_no_descriptors(kv_dtype, value_size, descriptors):
    layer = LayerShape(torch.device("xpu"), torch.float16, kv_dtype, 8, 2, 64, value_size, 64)
    assert {tile.descriptors for tile in intel_tiles.tiles_for(layer)} == {descriptors}


@pytest.mark.parametrize(("head_size", "value_size"), [(80, 80), (320, 136)])
def test_a_head_in_parts_gives_the_right_result(monkeypatch, head_size, value_size):
    """Under the interpreter, with a decode long enough to be split."""
    batch = (Visibility(40, 70), Visibility(1, 300))
    case = Case("parts", batch, heads=2, kv_heads=1, head_size=head_size, value_size=value_size)
    tiles = intel_tiles.tiles_for(case.layer(torch.float16, torch.device("cpu")))
    tiles = tiles._make(tile._replace(keys=64, grf_mode=None) for tile in tiles)
    monkeypatch.setattr(tuning, "tiles_for", lambda layer: tiles)
    assert check(case, get_kernel("triton"), torch.float16, torch.device("cpu")) is None
