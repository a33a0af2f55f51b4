"""Every kernel's cache write."""

import pytest
import torch

from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.route import resolve
from vllm_attn_plugin.kernels.shape import Scoring, dtype_name

BLOCK, HEADS, HEAD_SIZE = 16, 3, 80


def caches(layout, dtype, device):
    both = torch.full((2, BLOCK, HEADS, 2 * HEAD_SIZE), 7.0).to(device, dtype)
    if layout == "head-major":
        both = both.transpose(1, 2).contiguous().transpose(1, 2)
    return [half.contiguous() if layout == "apart" else half for half in both.split(HEAD_SIZE, -1)]


@pytest.mark.parametrize("layout", ["apart", "interleaved", "head-major"])
@pytest.mark.parametrize("stored", [torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=dtype_name)
@pytest.mark.parametrize("slots", [[3, 20, -1, -1], [-1, -1, -1, -1], []], ids=["padded", "padding", "empty"])
def test_real_rows_are_stored_and_padding_is_not(kernel, device, layout, stored, slots):
    rows = torch.randn(len(slots), 2, HEADS, HEAD_SIZE, generator=torch.Generator().manual_seed(0)).half()
    slots = torch.tensor(slots, dtype=torch.int64)
    rows[..., 0] = 60_000  # fp8 must saturate
    rows[slots < 0] = torch.nan
    scales = (1.0, 1.0) if stored == torch.float16 else (0.5, 0.25)
    written = caches(layout, stored, device)
    scoring = Scoring(1.0, k_scale=scales[0], v_scale=scales[1])
    resolve(kernel, device, strict=True).write_cache(
        CacheWrite(*rows.to(device).unbind(1), *written, slots.to(device), scoring)
    )

    limit = torch.finfo(stored).max
    for cache, source, scale in zip(written, rows.unbind(1), scales, strict=True):
        expected = torch.full((2 * BLOCK, HEADS, HEAD_SIZE), 7.0)
        expected[slots[slots >= 0]] = (
            (source[slots >= 0].float() / scale).clamp(-limit, limit).to(stored).float()
        )
        assert torch.equal(cache.cpu().float().flatten(0, 1), expected)
