"""What `attention()` accepts, and how it refuses the rest."""

import numpy as np
import pytest
import torch

from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.checks.case import mismatch
from vllm_attn_plugin.visibility.reference import reference_attention

GOOD = {
    "query": torch.zeros(5, 4, 16),
    "key": torch.zeros(20, 2, 16),
    "value": torch.zeros(20, 2, 16),
    "batch": [Visibility(5, 20)],
}
PAGES = {"key": torch.zeros(3, 16, 2, 16), "value": torch.zeros(3, 16, 2, 16)}


def table(*rows, dtype=torch.int32):
    return PAGES | {"block_table": torch.tensor(rows, dtype=dtype)}


@pytest.mark.parametrize(
    ("named", "changes"),
    [
        ("query", {"query": torch.zeros(5, 64)}),
        ("query", {"query": [[0.0]]}),
        ("query", {"query": torch.zeros(5, 4, 16).double()}),
        ("key", {"key": torch.zeros(20, 2, 16).half()}),
        ("key", {"key": torch.zeros(20, 2, 16, device="meta")}),
        ("key's 2 heads must divide", {"query": torch.zeros(5, 3, 16)}),
        ("key must have query's head size", {"query": torch.zeros(5, 4, 32)}),
        ("value", {"value": torch.zeros(19, 2, 16)}),
        ("batch", {"batch": Visibility(5, 20)}),
        ("batch's query_len", {"batch": [Visibility(4, 20)]}),
        ("batch's key_len", {"batch": [Visibility(5, 19)]}),
        ("key .*no block_table", PAGES),
        ("block_table .* at least 2 blocks", table([0])),
        ("block_table must have 1 rows", table([0, 1], [1, 2])),
        ("block_table must be int32", table([0, 1], dtype=torch.int64)),
        ("block_table names block 3", table([0, 3])),
        ("block_table names block -1", table([-1, 0])),
        ("scale", {"scale": float("nan")}),
        ("softcap", {"softcap": 0}),
        ("softcap", {"softcap": 1e39}),
        ("scale", {"scale": 1e-50}),
        ("scale", {"scale": 10**400}),
        ("softcap", {"softcap": 10**5000}),
        ("scale", {"scale": np.complex64(1 + 2j)}),
        ("sinks", {"sinks": [10**400] * 4}),
        ("sinks", {"sinks": torch.ones(4, dtype=torch.complex64)}),
        ("alibi_slopes", {"alibi_slopes": np.ones(4, np.complex64)}),
        ("strict", {"strict": torch.ones(2)}),
        ("sinks", {"sinks": torch.zeros(2)}),
        ("alibi_slopes", {"alibi_slopes": "steep"}),
        ("k_scale", {"k_scale": 2.0}),
        ("kernel", {"kernel": "off"}),
        ("strict", {"strict": "no"}),
    ],
)
def test_a_bad_argument_is_named(named, changes):
    with pytest.raises(ValueError, match=f"^{named}"):
        attention(**GOOD | changes)


def test_autocast_changes_nothing():
    tensors, batch = (
        3 * torch.randn(3, 40, 2, 64, generator=torch.Generator().manual_seed(0)),
        [Visibility(40, 40)],
    )
    options = {"softcap": 50, "sinks": np.arange(2.0)[::-1]}
    with torch.autocast("cpu"):
        out = attention(*tensors, batch, **options)
    assert torch.equal(out, attention(*tensors, batch, **options))


def test_an_empty_batch_gives_an_empty_result():
    empty = torch.zeros(0, 2, 16)
    assert attention(empty, empty, empty, []).shape == empty.shape


def test_blocks_behind_the_window_may_have_been_freed(kernel, device):
    cache = torch.ones(1, 128, 1, 64, dtype=torch.float16, device=device)
    blocks = torch.tensor([[-1, 0]], dtype=torch.int32, device=device)
    batch = [Visibility(2, 200, window=8)]
    assert (
        attention(cache[0, :2], cache, cache, batch, block_table=blocks, kernel=kernel, strict=True) == 1
    ).all()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 0, 3), (2, 0, 1, 3), (3, 2, 1, 0)], ids=str)
def test_packed_tensors_may_have_any_strides(kernel, device, order):
    fused = torch.randn(3, 20, 2, 64, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    tensors = fused.permute(order).contiguous().permute(*map(order.index, range(4)))
    batch = [Visibility(20, 20, spans=[(3, 9)])]
    out = attention(*tensors, batch, kernel=kernel, strict=True)
    assert mismatch(out, reference_attention(*fused, batch).cpu()) is None
