"""`_vllm_fa2_C.varlen_fwd`."""

from itertools import pairwise

import torch

from xpu_standin import CALLS, Call, compiled, require, splitting

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# 2 is Arc B, Max and Lunar Lake. 3 is Panther Lake, whose source we have not seen. 1 is Arc A.
GENERATION = 2
SURFACE_ROWS = 2**24
QUERY_TILE = 256


def first_position(query_len, key_len):
    """Masks are aligned bottom-right."""
    return key_len - query_len


def in_window(p, k, left, right):
    """Both edges are inclusive."""
    return (k >= p - left) & (k <= p + right)


def sink_logits(sinks):
    return None if sinks is None else sinks.float()


def read_pages(cache, blocks):
    """A 2D block load keeps its surface's height in 24 bits. Xe2's kernels split a taller one."""
    if GENERATION != 2:
        rows_per_block = cache.stride(0) // cache.stride(1)
        blocks = blocks.long() * rows_per_block % SURFACE_ROWS // rows_per_block
    return cache.view(torch.uint8)[blocks.long()].view(cache.dtype).flatten(0, 1)


def in_whole_tiles(cache, decodes):
    """The kernels count the distance between blocks in tiles of keys, and drop the remainder."""
    tile = compiled.decode_tile(cache.shape[1]) if decodes else min(cache.shape[1], 32)
    rows_per_block = cache.stride(0) // cache.stride(1) // tile * tile
    return cache.as_strided(cache.shape, (rows_per_block * cache.stride(1), *cache.stride()[1:]))


def varlen_fwd(
    q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes, max_seqlen_q,
    max_seqlen_k, p_dropout, q_scale, k_scale, v_scale, softmax_scale, softmax_sink, zero_tensors, is_causal,
    window_size_left, window_size_right, softcap, return_softmax, gen, num_splits, mix_batch, splits_per_seq,
    work_list,
):  # fmt: skip
    paged, local = block_table is not None, (window_size_left, window_size_right) != (-1, -1)
    require(GENERATION in (2, 3), "Only XE2/XE3 cutlass kernel is supported currently.")
    _check_tensors(q, k, v, k_scale, v_scale, softmax_sink)
    for name, index in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        require(index.dtype == torch.int32 and index.is_contiguous(), f"{name} must be contiguous int32")
    if paged:
        _check_pages(k, v, block_table, seqused_k)
    if return_softmax:
        raise NotImplementedError("The stand-in returns no LSE")

    count = len(cu_seqlens_q) - 1
    kernels = _kernels(paged, max_seqlen_q, mix_batch)
    splits = 1
    if kernels == ("decode",):
        reach = max_seqlen_k if window_size_left == -1 else min(max_seqlen_k, window_size_left + 1)
        splits = num_splits or splitting.split_count(count, q.shape[1], k.shape[2], reach, k.shape[1])
    else:  # it would read and write that many, whatever the tensors hold
        require(v.shape[-1] == q.shape[-1], "The prefill kernel takes the values' head size from the query")
    call = Call("varlen_fwd", kernels, len(q), count, paged, k.data_ptr(), splits)
    if missing := _missing(kernels, q, k, paged, is_causal, local, softmax_sink is not None):
        CALLS.append(call._replace(kernels=("not compiled",)))
        raise RuntimeError(f"{missing} kernel tuple not compiled for this configuration.")
    if paged and "prefill" in kernels:  # Xe3's limit
        require(k.shape[1] in (16, 32) or k.shape[1] % 64 == 0, "chunk_prefill: unsupported block_size")
    CALLS.append(call)

    out = q.new_full((*q.shape[:2], v.shape[-1]), torch.nan) if out is None else out
    left, right = (max_seqlen_k if edge == -1 else edge for edge in (window_size_left, window_size_right))
    window = (left, 0 if is_causal else right) if local else None
    scales = (float(k_scale.flatten()[0]), float(v_scale.flatten()[0])) if k.dtype in FP8 else (1.0, 1.0)
    if paged:  # These are read through bare pointers.
        table = _as_if_contiguous(block_table, (count, block_table.shape[1]))
        key_ranges = [(0, length) for length in _as_if_contiguous(seqused_k, (count,)).tolist()]
    else:
        key_ranges = list(pairwise(cu_seqlens_k.tolist()))

    # The decode kernel runs second.
    sequences = enumerate(pairwise(cu_seqlens_q.tolist()))
    for index, (start, end) in sorted(sequences, key=lambda each: each[1][0] - each[1][1]):
        decodes = kernels == ("decode",) or ("decode" in kernels and end - start <= 1)
        target = _as_if_contiguous(out, out.shape) if decodes else out
        key_start, key_end = key_ranges[index]
        key_len = key_end - key_start
        if decodes:  # always one row: for a sequence with none, that is the next one's
            end = min(start + 1, len(q))
            if key_len == 0 and splits == 1:
                continue
        if kernels != ("decode",):  # for which it only sets the splits
            require(key_len <= max_seqlen_k, f"max_seqlen_k={max_seqlen_k} is below a sequence's {key_len}")
        origin = first_position(end - start, key_len) - start
        end = min(end, start + max_seqlen_q)  # the launch grid ends there
        for first in range(start, end, QUERY_TILE):
            rows = slice(first, min(first + QUERY_TILE, end))
            p = origin + torch.arange(rows.start, rows.stop)[:, None]
            # Whole tiles are loaded, so NaN beside the visible keys reaches the output.
            tile = k.shape[1] if paged else 64
            low = min(max(origin + first - left, 0), key_len) // tile if local else 0
            if paged:
                blocks = table[index, low : -(-key_len // tile)]
                keys, values = (read_pages(in_whole_tiles(t, decodes), blocks) for t in (k, v))
            else:
                keys, values = (t[key_start + low * tile : key_end] for t in (k, v))
            position = low * tile + torch.arange(len(keys))
            visible = (position < key_len).expand(len(p), -1)
            if local:
                visible = visible & in_window(p, position, *window)
            elif is_causal and not decodes:
                visible = visible & (position <= p)
            result = _attend(q[rows], keys, values, visible, softmax_scale * scales[0], softmax_sink)
            if splits > 1 and splitting.is_split(len(keys), k.shape[1]):
                scores = _scores(q[rows], keys, visible, softmax_scale * scales[0])
                result = result + splitting.rounding_error(scores, values, splits, q.dtype)
            target[rows] = result * scales[1]
    return [out, torch.empty(0)]


def _scores(q, k, visible, scale):
    """`[heads, rows, keys]`. The mask comes before the scale, which must therefore be positive."""
    scores = q.float().transpose(0, 1).reshape(k.shape[1], -1, q.shape[2]) @ k.float().permute(1, 2, 0)
    return scores.view(-1, len(q), len(k)).masked_fill_(~visible, -torch.inf).mul_(scale)


def _attend(q, k, v, visible, scale, sinks):
    rows, kv_heads, group = len(q), k.shape[1], q.shape[1] // k.shape[1]
    if len(k) == 0:
        return q.new_full((*q.shape[:2], v.shape[-1]), torch.nan)
    scores = _scores(q, k, visible, scale)
    if (logits := sink_logits(sinks)) is not None:
        scores = torch.cat([scores, logits[:, None, None].expand(-1, rows, 1)], -1)
    weights = scores.softmax(-1)[..., : len(k)].reshape(kv_heads, group * rows, -1)
    return (weights @ v.float().transpose(0, 1)).view(kv_heads * group, rows, -1).transpose(0, 1)


def _kernels(paged, max_seqlen_q, mix_batch):
    if paged and max_seqlen_q <= 1:
        return ("decode",)
    return ("prefill", "decode") if paged and mix_batch else ("prefill",)


def _missing(kernels, q, k, paged, causal, local, sink):
    heads, head_size = q.shape[1:]
    if "prefill" in kernels and not compiled.has_prefill(head_size, paged, causal and not local, local, sink):
        return "Chunk prefill"
    if "decode" in kernels and not compiled.has_decode(
        heads // k.shape[2], head_size, k.shape[1], local, sink
    ):
        return "Paged decode"
    return None


def _as_if_contiguous(tensor, shape):
    return tensor.as_strided(shape, torch.empty(shape, device="meta").stride())


def _check_tensors(q, k, v, k_scale, v_scale, sinks):
    require(q.dtype in (torch.float16, torch.bfloat16), "VLLM Kernel XPU only supports fp16 and bf16 queries")
    require(v.dtype == k.dtype, "key and value must have the same dtype")
    require(k.dtype in (q.dtype, *FP8), "query and key must have the same dtype")
    require(q.dim() == 3, "query must be in ragged format")
    for tensor in (q, k, v):
        require(tensor.stride(-1) == 1, "Input tensor must have contiguous last dimension")
        require(tensor.shape[-1] * tensor.element_size() % 16 == 0, "The last dim is not 16-byte aligned")
        # The operator does not check this, and the hardware's result is undefined.
        steps = [step * tensor.element_size() for step in tensor.stride()[:-1]]
        require(all(at % 16 == 0 for at in (tensor.data_ptr(), *steps)), "A 2D block load is misaligned")
    if k.dtype in FP8:
        for scale in (k_scale, v_scale):
            require(scale is not None and scale.dtype == torch.float32, "FP8 KV needs float32 scales")
    if sinks is not None:  # the kernel would read any other as garbage
        require(sinks.dtype == q.dtype and sinks.is_contiguous(), "sinks must be contiguous, in q's dtype")


def _check_pages(k, v, block_table, seqused_k):
    require(block_table.dtype == torch.int32, "page_table must have dtype torch.int32")
    require(block_table.stride(-1) == 1, "page_table must have contiguous last dimension")
    require(seqused_k.dtype == torch.int32, "seqused_k must have dtype torch.int32")
    require(k.shape[1] % 16 == 0, f"unsupported block_size={k.shape[1]}")
    for cache in (k, v):
        require(min(cache.stride()[:2]) > 0, "Page and sequence strides must be positive")
        require(cache.stride(0) % cache.stride(1) == 0, "Page stride must be divisible by sequence stride")
    require(k.stride(0) // k.stride(1) == v.stride(0) // v.stride(1), "Paged K/V page strides must match")
    require(len(k) * (k.stride(0) // k.stride(1)) < 2**31, "effective_total exceeds int32 range")
