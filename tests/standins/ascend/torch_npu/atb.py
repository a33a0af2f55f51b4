"""The two operators of the ATB library. Their schemas are in its binary, so they are spelled out here."""

import torch

from . import behaviour, limits, operators
from .limits import HALF, require

_PAGED = (
    "Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads, float scale_value, "
    "Tensor block_table, Tensor context_lens, Tensor(a!) out"
)
SCHEMAS = {
    "_npu_paged_attention": f"({_PAGED}, *, Tensor? workspace=None) -> ()",
    "_npu_paged_attention_get_workspace": f"({_PAGED}) -> Tensor",
    "_npu_reshape_and_cache": "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_indices) -> ()",
}


def _npu_paged_attention(
    query,
    key_cache,
    value_cache,
    num_kv_heads,
    num_heads,
    scale_value,
    block_table,
    context_lens,
    out,
    workspace,
):
    """One row for each sequence, which sees all its keys."""
    limits.check_query(query, key_cache, value_cache, "TND", num_heads, HALF)
    require(key_cache.is_contiguous() and value_cache.is_contiguous(), "ATB's caches must be contiguous")
    require(key_cache.shape[2:] == (num_kv_heads, query.shape[2]), "a cache is (blocks, block_size, N, D)")
    require(query.shape[2] <= 576, f"head size {query.shape[2]} is above 576")
    require(key_cache.shape[1] % 16 == 0 and key_cache.shape[1] <= 128, "blocks are at most 128, by 16s")
    require(context_lens.dtype == block_table.dtype == torch.int32, "lengths and table must be int32")
    require(len(context_lens) == len(query) <= len(block_table), "one length and table row per query row")
    require(out.is_contiguous() and out.shape[:2] == query.shape[:2], "out is contiguous, and has T rows")
    for row, key_len in enumerate(context_lens.tolist()):
        require(key_len <= block_table.shape[1] * key_cache.shape[1], "block_table is too narrow")
        read = operators.page_reader((key_cache, value_cache), block_table[row])
        result = behaviour.attend(query[row : row + 1], read, key_len, scale_value, None, 0, None, 0, 0)[0]
        out[row] = result[0, :, : out.shape[2]]


def _npu_paged_attention_get_workspace(
    query, key_cache, value_cache, num_kv_heads, num_heads, scale_value, block_table, context_lens, out
):
    return torch.empty(query.numel(), dtype=torch.uint8)


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    require(slot_indices.dtype == torch.int32, "ATB's slots must be int32")
    operators.npu_scatter_pa_kv_cache(
        key.contiguous(), value.contiguous(), key_cache, value_cache, slot_indices, "Norm"
    )
