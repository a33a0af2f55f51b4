"""Dense float64 attention over `[batch, tokens, heads, head_size]`, which shares nothing with the adapter."""

import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.visibility.reference import dense_mask

HEAD_SIZE = 64
SCALE = 0.1
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def random_inputs(samples, query_len, key_len, dtype=torch.float16, heads=2, kv_heads=1, head_size=HEAD_SIZE):
    generator = torch.Generator().manual_seed(0)
    shapes = [(query_len, heads), (key_len, kv_heads), (key_len, kv_heads)]
    return [torch.randn(samples, *shape, head_size, generator=generator).to(dtype) for shape in shapes]


def position_inputs(samples, query_len, key_len, heads=1):
    """Inputs for which a row's result is the mean position of the keys that it sees."""
    query, key, value = map(torch.zeros_like, random_inputs(samples, query_len, key_len, heads=heads))
    return query, key, value + torch.arange(key_len)[:, None, None]


def span_mask(spans, query_len, key_len):
    return torch.stack([dense_mask(Visibility(query_len, key_len, spans=own)) for own in spans])[:, None]


def additive(keep, dtype=torch.float32, hidden=-torch.inf):
    return torch.zeros(keep.shape, dtype=dtype).masked_fill(~keep, hidden)


def expected(query, key, value, mask=None, scale=SCALE):
    """`mask` broadcasts over `[batch, heads, queries, keys]`: True keeps, and a float is added."""
    group = query.shape[2] // key.shape[2]
    key, value = (tensor.double().repeat_interleave(group, 2) for tensor in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query.double() * scale, key)
    if mask is not None:
        scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num_(0), value)


def assert_matches(result, wanted):
    tolerance = TOLERANCE[result.dtype]
    torch.testing.assert_close(result.double(), wanted, atol=tolerance, rtol=tolerance)
    assert not result[wanted == 0].any()
