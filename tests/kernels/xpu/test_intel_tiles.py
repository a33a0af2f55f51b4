"""Which cards and layers get Intel's tiles. `make intel-compile` judges the tiles themselves."""

from types import SimpleNamespace

import pytest
import torch

from vllm_attn_plugin.checks.case import Case, check
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.triton import tuning
from vllm_attn_plugin.visibility.rule import Visibility

pytestmark = pytest.mark.only_on("xpu")


@pytest.mark.parametrize(
    ("block_loads", "dtype", "grf_mode"),
    [(True, torch.bfloat16, "256"), (True, torch.float32, None), (False, torch.bfloat16, None)],
)
def test_only_half_precision_on_a_card_with_block_loads_gets_them(monkeypatch, block_loads, dtype, grf_mode):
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


@pytest.mark.parametrize(("head_size", "value_size"), [(80, 80), (320, 136)])
def test_a_head_in_parts_gives_the_right_result(monkeypatch, head_size, value_size):
    """Under the interpreter, with a decode long enough to be split."""
    tiles = [tile._replace(keys=64, grf_mode=None) for tile in tuning.TILES["intel"][512]]
    monkeypatch.setattr(tuning, "tiles_for", lambda layer: tuning.Tiles(*tiles))
    batch = (Visibility(40, 70), Visibility(1, 300))
    case = Case("parts", batch, heads=2, kv_heads=1, head_size=head_size, value_size=value_size)
    assert check(case, get_kernel("triton"), torch.float16, torch.device("cpu")) is None
