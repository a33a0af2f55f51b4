"""Caches beyond 32-bit addresses, and prompts whose square would not fit in memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import Scoring

own_kernels = pytest.mark.parametrize("name", ["torch", "triton"])


@own_kernels
@pytest.mark.parametrize(
    ("block", "block_size", "kv_heads", "head_size"), [(262_144, 64, 1, 64), (65_536, 16, 8, 128)]
)
def test_a_block_beyond_2_to_the_31_elements(name, device, block, block_size, kv_heads, head_size):
    # 4 GiB of addresses, of which the host backs only the pages that are touched.
    cache = torch.empty(block + 1, block_size, kv_heads, 2 * head_size, dtype=torch.float16, device=device)
    key, value = cache.split(head_size, -1)
    cache[0], rows = 9, torch.arange(3, device=device).half()[:, None, None].expand(3, kv_heads, head_size)
    for place in (1, block):
        slots = place * block_size + torch.arange(3, device=device)
        get_kernel(name).write_cache(CacheWrite(0 * rows, rows, key, value, slots, Scoring(1.0)))
        table = torch.tensor([[place]], dtype=torch.int32, device=device)
        out = attention(
            0 * rows[:1], key, value, [Visibility(1, 3)], block_table=table, kernel=name, strict=True
        )
        assert (out == 1).all()
    assert (cache[0] == 9).all()


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [each.untyped_storage().nbytes() for each in tree_leaves(result) if torch.is_tensor(each)]
        self.nbytes = max([self.nbytes, *sizes])
        return result


@own_kernels
def test_a_long_windowed_prefill_makes_no_tensor_larger_than_a_few_of_its_inputs(name, device):
    if name == "triton" and device.type == "cpu":
        pytest.skip("too long for the interpreter")
    length, window = 131_072, 128
    zeros = torch.zeros(length, 1, 16, device=device)
    rule = Visibility(length, length, window=window, spans=[(1000, 1100)])
    values = zeros + torch.arange(length, device=device)[:, None, None]
    with LargestTensor() as largest:
        out = attention(zeros, zeros, values, [rule], kernel=name, strict=True)
    assert largest.nbytes <= 4 * zeros.nbytes
    assert out[[1000, -1], 0, 0].tolist() == pytest.approx([(873 + 1099) / 2, length - (window + 1) / 2])
