"""The operators. Their parameters are the part of each schema that is modelled."""

from functools import partial
from itertools import accumulate

import torch

from . import behaviour, limits
from .limits import HALF, require


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    pse_shift,
    atten_mask,
    actual_seq_qlen,
    actual_seq_kvlen,
    block_table,
    learnable_sink,
    num_query_heads,
    num_key_value_heads,
    softmax_scale,
    pre_tokens,
    next_tokens,
    input_layout,
    sparse_mode,
    block_size,
    return_softmax_lse,
):
    if input_layout == "BSND":
        if block_table is None or learnable_sink is not None or return_softmax_lse or sparse_mode:
            raise NotImplementedError("In BSND, the stand-in models only pages, a bias and a full mask.")
        require(query.dim() == 4 and query.shape[2] == num_query_heads, "a BSND query is (B, S, N, D)")
        pages = (key, value, block_table, block_size, num_key_value_heads, actual_seq_kvlen)
        return _over_padded_rows(query, *pages, softmax_scale, pse_shift, atten_mask), torch.empty(0)
    require(pse_shift is None, "TND takes no pse_shift")
    limits.check_query(query, key, value, input_layout, num_query_heads, HALF)
    head_size, kv_heads = query.shape[2], num_key_value_heads
    require(head_size % 16 == 0 and head_size <= 256, f"head size {head_size} is not supported in TND")
    value_size = value.shape[-1] * head_size // key.shape[-1]
    require(
        value_size == head_size or (head_size, value_size) == (192, 128), "these head sizes must be equal"
    )
    require(kv_heads > 0 and num_query_heads % kv_heads == 0, "num_key_value_heads must divide the heads")
    require(num_query_heads // kv_heads <= 64, "at most 64 heads to a KV head")
    query_lens = limits.lengths_of(actual_seq_qlen, len(query), "actual_seq_qlen")
    if block_table is None:
        limits.check_packed(query, key, value)
        require(kv_heads == key.shape[1], "num_key_value_heads is not the key's")
        key_lens = limits.lengths_of(actual_seq_kvlen, len(key), "actual_seq_kvlen")
        readers = _packed_readers(key, value, key_lens)
    else:
        require(actual_seq_kvlen, "paged attention needs actual_seq_kvlen")
        key_lens = actual_seq_kvlen  # here they are not cumulative
        limits.check_pages(key, block_table, block_size, kv_heads, head_size, key_lens)
        limits.check_cache_strides(key, value)
        # Four axes always mean that heads come before tokens.
        pages = [c.transpose(1, 2) if c.dim() == 4 else c.unflatten(2, (kv_heads, -1)) for c in (key, value)]
        readers = [page_reader(pages, row) for row in block_table[: len(key_lens)]]
    limits.check_sequences(query_lens, key_lens, limits.MAX_INFERENCE_SEQUENCES)
    masking = (sparse_mode, atten_mask, pre_tokens, next_tokens)
    if atten_mask is None:
        require(sparse_mode == 0, f"sparse_mode {sparse_mode} needs a mask")
    else:
        dtypes = (torch.bool, torch.int8, torch.uint8)
        limits.check_mask(atten_mask, sparse_mode, pre_tokens, next_tokens, query_lens, key_lens, dtypes)
    if learnable_sink is not None:
        require(learnable_sink.shape == (num_query_heads,), "one sink per head")
        require(learnable_sink.dtype == query.dtype == torch.bfloat16, "sinks and query must be bfloat16")
        require(head_size in (64, 128), "sinks need head size 64 or 128")
    out, *statistics = _attend(query, query_lens, readers, key_lens, softmax_scale, learnable_sink, masking)
    out = out[..., :value_size].contiguous()
    return out, behaviour.log_sum_exp(*statistics)[..., None] if return_softmax_lse else torch.empty(0)


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    atten_mask,
    scale,
    pre_tockens,
    next_tockens,
    actual_seq_qlen,
    actual_seq_kvlen,
    sparse_mode,
    softmax_layout,
    sink,
):
    limits.check_query(query, key, value, input_layout, head_num, (*HALF, torch.float32))
    limits.check_packed(query, key, value)
    require(key.shape == value.shape, "key and value must share a shape")
    require(query.shape[2] <= 768, f"head size {query.shape[2]} is above 768")
    require(softmax_layout in ("", "TND"), "softmax_layout is TND or empty")
    require(0 <= sparse_mode <= 8, f"there is no sparse_mode {sparse_mode}")
    query_lens = limits.lengths_of(_in_use(actual_seq_qlen), len(query), "actual_seq_qlen")
    key_lens = limits.lengths_of(_in_use(actual_seq_kvlen), len(key), "actual_seq_kvlen")
    limits.check_sequences(query_lens, key_lens, limits.MAX_TRAINING_SEQUENCES)
    if atten_mask is not None:  # Without one, every mode is full attention, and nothing says so.
        dtypes = (torch.bool, torch.uint8)
        limits.check_mask(atten_mask, sparse_mode, pre_tockens, next_tockens, query_lens, key_lens, dtypes)
    if sink is not None:
        require(sink.shape == (head_num,) and sink.dtype == torch.float32, "one float32 sink per head")
    masking = (sparse_mode, atten_mask, pre_tockens, next_tockens)
    readers = _packed_readers(key, value, key_lens)
    out, *statistics = _attend(query, query_lens, readers, key_lens, scale, sink, masking)
    if softmax_layout != "TND":  # the shape stays (T, N, 8), but each sequence's data is head-major
        statistics = [torch.cat([part.T.flatten() for part in s.split(query_lens)]) for s in statistics]
    row_max, row_sum = (s.view(*query.shape[:2], 1).repeat(1, 1, 8) for s in statistics)
    return out, row_max, row_sum, torch.empty(0), 0, 0, 0


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    require(cache_mode == "Norm", f"cache_mode {cache_mode} needs a blocked cache; a plain one needs Norm")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slots must be int32 or int64")
    require(slot_mapping.shape == key.shape[:1] and slot_mapping.is_contiguous(), "one slot per token")
    require(key.numel(), "empty tensors are not supported")
    slots = slot_mapping[slot_mapping >= 0]
    require(len(slots.unique()) == len(slots), "slots must be unique")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        require(rows.dim() == 3 and rows.is_contiguous(), "key and value must be contiguous (T, N, D)")
        require(cache.shape[2:] == rows.shape[1:], "a cache is (blocks, block_size, N, D)")
        require(cache.dtype == rows.dtype, "a cache must have its rows' dtype")
        require((slots < cache.shape[0] * cache.shape[1]).all(), "a slot lies outside the cache")
        limits.check_cache_strides(cache)
        behaviour.store(rows, cache, slot_mapping.long())


def _over_padded_rows(query, key, value, block_table, block_size, kv_heads, key_lens, scale, bias, mask):
    count, rows, heads, head_size = query.shape
    limits.check_query(query.flatten(0, 1), key, value, "TND", heads, HALF)
    limits.check_pages(key, block_table, block_size, kv_heads, head_size, key_lens)
    require(key.dim() == 3 and key.is_contiguous() and value.is_contiguous(), "BSND needs a contiguous cache")
    require(head_size % 16 == 0 and len(key_lens) == count, "head sizes go by 16s, and lengths by sequence")
    keys = block_table.shape[1] * block_size
    for name, given, width, dtype in (("pse_shift", bias, heads, query.dtype), ("mask", mask, 1, torch.bool)):
        if given is not None:
            require(given.shape == (count, width, rows, keys), f"{name} must span the whole block table")
            require(given.dtype == dtype and given.is_contiguous(), f"{name} must be contiguous {dtype}")

    def adjust(sequence, scores, rows, keys):
        if bias is not None:
            scores = behaviour.biased(scores, bias[sequence][:, rows, keys].view(scores.shape))
        if mask is None:
            return scores
        return scores.masked_fill(behaviour.hides(mask[sequence, 0][rows, keys]), -torch.inf)

    pages, unmasked = [cache.unflatten(2, (kv_heads, -1)) for cache in (key, value)], (0, None, 0, 0)
    results = [
        behaviour.attend(
            query[n], page_reader(pages, row), length, scale, None, *unmasked, partial(adjust, n)
        )
        for n, (row, length) in enumerate(zip(block_table, key_lens, strict=False))
    ]
    return torch.stack([result[0] for result in results])


def _in_use(cumulative):
    """Trailing zeros mark unused entries."""
    used = list(cumulative or ())
    while used and used[-1] == 0:
        used.pop()
    return used


def _packed_readers(key, value, key_lens):
    starts = accumulate(key_lens[:-1], initial=0)
    return [lambda keys, start=start: (key[start + keys], value[start + keys]) for start in starts]


def page_reader(pages, table_row):
    return partial(_read_pages, pages, table_row)


def _read_pages(pages, table_row, keys):
    blocks, block_size = pages[0].shape[:2]
    ids = table_row[keys // block_size].long()
    require(
        ((ids >= 0) & (ids < blocks)).all(), "a block lies outside the cache, which an NPU would not notice"
    )
    return [cache[ids, keys % block_size] for cache in pages]


def _attend(query, query_lens, readers, key_lens, scale, sinks, masking):
    results = [
        behaviour.attend(rows, read, key_len, scale, sinks, *masking)
        for rows, read, key_len in zip(query.split(query_lens), readers, key_lens, strict=True)
    ]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]
