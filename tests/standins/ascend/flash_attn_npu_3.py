"""A strict CPU stand-in for flash-attn-npu 0.4.2 on the Ascend 910, from its source. Only pages are modelled.

Its traps are kept. It ignores the strides of the query and the cache. Without a tiling it reads the lengths
on the host, so it cannot be captured. With one, the tiling decides how many sequences there are, and must
have been made from the lengths that the call finds. Calls are logged in `torch_npu.calls`.
"""

import torch
from torch_npu import behaviour, graphs, npu
from torch_npu.limits import HALF, lengths_of, require
from torch_npu.operators import page_reader
from torch_npu.registration import log

__version__ = "0.4.2.post1+standin"

# The first masked call makes one on every visible card, and keeps them.
masks = []
# With a tiling, the workspace is about this many bytes for each head, row, 512 keys and element of a head.
_SPLIT_BYTES, _MOST_WORKSPACE = 8, 2**30


def get_scheduler_metadata(
    batch_size,
    max_seqlen_q,
    max_seqlen_k,
    num_heads_q,
    num_heads_kv,
    headdim,
    cache_seqlens,
    qkv_dtype=torch.bfloat16,
    cu_seqlens_q=None,
    page_size=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    softmax_scale=None,
):
    require(not graphs.is_current_stream_capturing(), "the scheduler's own stream cannot be captured")
    require(cache_seqlens.dtype == cu_seqlens_q.dtype == torch.int32, "lengths must be int32")
    tiling = torch.tensor([batch_size, _digest(cu_seqlens_q, cache_seqlens, batch_size)])
    shape = (num_heads_q, num_heads_kv, headdim, qkv_dtype, page_size, max_seqlen_q, max_seqlen_k)
    tiling.made_for = (*shape, causal, tuple(window_size), softcap, softmax_scale or headdim**-0.5)
    return tiling


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    page_table,
    cu_seqlens_q,
    max_seqlen_q,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    scheduler_metadata=None,
):
    (heads, head_size), (page_size, kv_heads) = q.shape[1:], k_cache.shape[1:3]
    scale, most_keys = softmax_scale or head_size**-0.5, page_size * page_table.shape[1]
    require(q.dtype in HALF and q.dtype == k_cache.dtype == v_cache.dtype, "only float16 and bfloat16")
    require(head_size <= 256 and heads % kv_heads == 0 and softcap >= 0, "heads or soft cap out of range")
    require(cache_seqlens.dtype == cu_seqlens_q.dtype == page_table.dtype == torch.int32, "int32 only")
    require(k_cache.numel() <= 2**32, "its offsets into the cache are unsigned, of 32 bits")
    if scheduler_metadata is None:
        require(not graphs.is_current_stream_capturing(), "reading the lengths cannot be captured")
    else:
        shape = (heads, kv_heads, head_size, q.dtype, page_size, max_seqlen_q, most_keys)
        asked = (*shape, causal, tuple(window_size), softcap, scale)
        require(getattr(scheduler_metadata, "made_for", None) == asked, "the tiling is for other arguments")
        workspace = _SPLIT_BYTES * heads * max_seqlen_q * (most_keys // 512 + 1) * head_size
        require(workspace <= _MOST_WORKSPACE, f"a workspace of {workspace} bytes is out of memory")
    left, right = window_size[0], 0 if causal else window_size[1]
    lengths = (cu_seqlens_q, cache_seqlens, scheduler_metadata)
    return _forward(q, k_cache, v_cache, page_table, *lengths, scale, left, right, softcap)


@torch.library.custom_op("flash_attn_npu_3::_flash_attn_forward", mutates_args=())
def _forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    page_table: torch.Tensor,
    query_starts: torch.Tensor,
    key_lens: torch.Tensor,
    tiling: torch.Tensor | None,
    scale: float,
    left: int,
    right: int,
    softcap: float,
) -> torch.Tensor:
    log("flash_attention", {"key": key, "value": value, "tiling": tiling, "window_size": (left, right)})
    query, key, value, page_table = map(_without_strides, (query, key, value, page_table))
    count = len(query_starts) - 1
    if tiling is not None:
        count, digest = tiling.tolist()
        require(digest == _digest(query_starts, key_lens, count), "the tiling is of other lengths")
    ends = query_starts[1 : count + 1].tolist()
    reach = [behaviour.MAX if each < 0 else each for each in (left, right)]
    if (is_masked := max(left, right) >= 0) and not masks:
        masks.extend(torch.ones(2048, 2048, dtype=torch.bool).triu(1) for _ in range(npu.device_count()))
    masking = (4, masks[0], *reach) if is_masked else (0, None, 0, 0)
    adjust = (lambda scores, rows, keys: behaviour.capped(scores, softcap)) if softcap else None
    out = torch.full_like(query, torch.nan)
    for n, (end, rows) in enumerate(zip(ends, lengths_of(ends, ends[-1], "cu_seqlens_q"), strict=True)):
        read, own = page_reader((key, value), page_table[n]), slice(end - rows, end)
        out[own] = behaviour.attend(query[own], read, int(key_lens[n]), scale, None, *masking, adjust)[0]
    return out


def _without_strides(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def _digest(query_starts, key_lens, count):
    return hash((*query_starts[: count + 1].tolist(), *key_lens[:count].tolist()))
