"""The cache write, and fp8."""

import pytest
import torch

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import Scoring

pytestmark = pytest.mark.only_on("xpu")

BLOCKS, BLOCK, HEADS, SIZE = 2, 16, 2, 64
# Each makes keys and values, `[blocks, block, heads, size]`, from a flat buffer.
LAYOUTS = {
    "apart": lambda flat: flat.view(2, BLOCKS, BLOCK, HEADS, SIZE).unbind(),
    "interleaved": lambda flat: flat.view(BLOCKS, BLOCK, HEADS, -1).split(SIZE, -1),
    "head-major": lambda flat: flat.view(BLOCKS, HEADS, BLOCK, -1).transpose(1, 2).split(SIZE, -1),
    "head-major and apart": lambda flat: flat.view(2, BLOCKS, HEADS, BLOCK, SIZE).transpose(2, 3).unbind(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_is_written_is_attended_and_padding_is_written_nowhere(calls, layout, dtype):
    caches = LAYOUTS[layout](torch.full((2 * BLOCKS * BLOCK * HEADS * SIZE,), 7.0).to(dtype))
    scales = {"k_scale": 0.5, "v_scale": 4.0} if dtype.itemsize == 1 else {}
    # As a model has them: views of one projection. Small whole numbers are exact in every format.
    projected = torch.randint(
        -4, 5, (4, 3, HEADS, SIZE), generator=torch.Generator().manual_seed(0)
    ).bfloat16()
    projected[2:] = torch.nan
    query, key, value = projected.unbind(1)
    slots = torch.tensor([16, 17, -1, -1], dtype=torch.int32)
    get_kernel("xpu").write_cache(CacheWrite(key, value, *caches, slots, Scoring(1.0, **scales)))

    native = layout != "head-major and apart"  # Intel's write would scramble that one
    assert [call.operator for call in calls] == ["reshape_and_cache_flash"] * native
    assert all(
        (cache.float() != 7).any((2, 3)).flatten().nonzero().tolist() == [[16], [17]] for cache in caches
    )
    table, batch = torch.tensor([[1]], dtype=torch.int32), [Visibility(2, 2)]
    out = attention(query[:2], *caches, batch, block_table=table, kernel="xpu", strict=True, **scales)
    torch.testing.assert_close(out, attention(query[:2], key[:2], value[:2], batch, kernel="torch"))


def test_values_of_another_size_are_not_written_natively(calls):
    caches = torch.zeros(BLOCKS, BLOCK, HEADS, SIZE + 32, dtype=torch.float16).split(SIZE, -1)
    rows = [torch.full((1, HEADS, size), size, dtype=torch.float16) for size in (SIZE, 32)]
    get_kernel("xpu").write_cache(CacheWrite(*rows, *caches, torch.tensor([17]), Scoring(1.0)))
    assert [cache.count_nonzero() for cache in caches] == [HEADS * SIZE, HEADS * 32]
    assert all(cache[1, 1].equal(row[0]) for cache, row in zip(caches, rows, strict=True))
    assert not calls
