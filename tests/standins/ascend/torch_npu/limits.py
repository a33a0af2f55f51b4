"""What the operators reject. Where the vendor's sources disagree, the stricter reading is taken."""

from itertools import pairwise

import torch

HALF = (torch.float16, torch.bfloat16)
MAX_TOKENS = 2**20
MAX_INFERENCE_SEQUENCES = 4096
MAX_TRAINING_SEQUENCES = 1024
# vllm-ascend relies on three things that the manual forbids: strided rows, spare rows in a block table,
# and padding requests with more rows than keys. Clear this to run its backend.
BY_THE_MANUAL = True


def require(condition, message):
    if not condition:
        raise RuntimeError(f"torch-npu stand-in: {message}")


def advise(condition, message):
    require(condition or not BY_THE_MANUAL, message)


def check_query(query, key, value, layout, heads, dtypes):
    if layout != "TND":
        raise NotImplementedError(f"The stand-in models the TND layout, not {layout}.")
    require(query.dim() == 3, "a TND query has three axes")
    require(query.dtype in dtypes, f"dtype {query.dtype} is not supported")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must share a dtype")
    require(key.shape[:-1] == value.shape[:-1], "key and value must share a shape, but for its last axis")
    require(query.numel() and key.numel(), "empty tensors are not supported")
    advise(query.is_contiguous(), "query must be contiguous")
    require(heads == query.shape[1], f"the head count {heads} is not the query's")
    require(heads <= 256, "at most 256 heads")
    require(len(query) <= MAX_TOKENS, "too many query tokens")


def check_packed(query, key, value):
    require(
        key.dim() == 3 and key.shape[2] == query.shape[2], "packed keys are (T, N, D), with the query's D"
    )
    advise(key.is_contiguous() and value.is_contiguous(), "key and value must be contiguous")
    require(query.shape[1] % key.shape[1] == 0, "KV heads must divide the heads")
    require(len(key) <= MAX_TOKENS, "too many key tokens")


def check_cache_strides(*caches):
    require(
        all(cache[0].is_contiguous() for cache in caches), "a cache may be strided on its block axis only"
    )


def check_pages(cache, block_table, block_size, kv_heads, head_size, key_lens):
    shapes = ((block_size, kv_heads * head_size), (kv_heads, block_size, head_size))
    require(block_size in (128, 256, 384, 512), f"block_size {block_size} is not a multiple of 128 up to 512")
    require(cache.shape[1:] in shapes, "a cache is (blocks, block_size, N * D) or (blocks, N, block_size, D)")
    require(cache.dim() == 4 or cache.shape[2] <= 65535, "a cache's N * D is at most 65535")
    require(block_table.dtype == torch.int32, "block_table must be int32")
    require(block_table.dim() == 2 and block_table.is_contiguous(), "block_table must be a contiguous matrix")
    require(len(block_table) >= len(key_lens), "block_table needs one row per sequence")
    advise(len(block_table) == len(key_lens), "block_table needs one row per sequence")
    require(min(key_lens) >= 0, "key lengths must not be negative")
    require(block_table.shape[1] * block_size >= max(key_lens), "block_table is too narrow")


def lengths_of(cumulative, total, name):
    """Each sequence's length. A leading zero is no start offset: it is an empty sequence."""
    require(cumulative, f"TND needs {name}")
    lengths = [end - start for start, end in pairwise([0, *cumulative])]
    require(min(lengths) >= 0, f"{name} is cumulative, and must not decrease")
    require(cumulative[-1] == total, f"{name} must end at T = {total}, not {cumulative[-1]}")
    return lengths


def check_sequences(query_lens, key_lens, most):
    require(len(query_lens) == len(key_lens), "the two length lists must be equally long")
    require(len(query_lens) <= most, f"at most {most} sequences")


def check_mask(mask, sparse_mode, pre_tokens, next_tokens, query_lens, key_lens, dtypes):
    require(
        sparse_mode in (2, 3, 4), f"sparse_mode {sparse_mode} takes no compressed mask, and TND no full one"
    )
    require(mask.shape == (2048, 2048), "the compressed mask is 2048 x 2048")
    require(
        mask.dtype in dtypes and mask.is_contiguous(), f"the mask must be contiguous, and one of {dtypes}"
    )
    if sparse_mode != 2:
        fits = all(rows <= keys for rows, keys in zip(query_lens, key_lens, strict=True))
        advise(fits, f"sparse_mode {sparse_mode} needs no more queries than keys")
    if sparse_mode == 4:
        require(0 <= pre_tokens < 2**31 and 0 <= next_tokens < 2**31, "a band's ends must be in [0, 2^31)")
