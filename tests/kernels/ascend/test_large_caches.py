"""vllm-ascend's cache, whose keys and values share each page, is never copied whole."""

from dataclasses import replace

import pytest
import torch

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring

pytestmark = pytest.mark.only_on("ascend")


def pages(blocks, sizes, dtype=torch.float16, device="cpu"):
    memory = torch.zeros(blocks, 128 * 2 * sum(sizes), dtype=dtype, device=device)
    parts = memory.split([128 * 2 * size for size in sizes], 1)
    return [part.unflatten(1, (128, 2, -1)) for part in parts]


@pytest.mark.parametrize("sizes", [(64, 64), (72, 72), (192, 128)], ids=str)
@pytest.mark.parametrize("name", ["torch", "ascend"])
def test_a_write_and_a_read_in_plain_torch_repack_nothing(name, sizes):
    from torch_npu.device import Repacking

    key, value = caches = pages(4, sizes, torch.float32)
    rows = [torch.randn(4, 2, size) for size in sizes]
    slots, table = torch.tensor([256, 257, -1, 258]), torch.tensor([[2]], dtype=torch.int32)
    with Repacking(key) as watch:
        get_kernel("torch").write_cache(CacheWrite(*rows, key, value, slots, Scoring(1.0)))
        for batch in ([Visibility(1, 3)], [Visibility(3, 3)]):
            attention(rows[0][: batch[0].query_len], key, value, batch, block_table=table, kernel=name)
    assert watch.operators == []
    for cache, written in zip(caches, rows, strict=True):
        assert torch.equal(cache[2, :3], written[[0, 1, 3]])
        assert int(cache.count_nonzero()) == written[:3].numel()


@pytest.mark.parametrize(("gib", "for_soft_cap", "for_atb"), [(3, 2, 2), (7, 2, None), (9, None, None)])
def test_each_operator_reads_in_place_as_far_as_it_can_address(gib, for_soft_cap, for_atb):
    from vllm_attn_plugin.kernels.ascend.pages import block_step

    key, value = pages(gib * 2**30 // (128 * 2 * 512 * 2), (256, 256), device="meta")
    layer = LayerShape(key.device, key.dtype, key.dtype, 2, 2, 256, 256, 128)
    steps = [block_step(key, value, replace(layer, softcap=capped)) for capped in (True, False)]
    assert steps == [for_soft_cap, for_atb]
