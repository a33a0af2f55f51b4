"""Attention under a mask that no fused kernel can express."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm_attn_plugin.diffusion.masks import DenseMask

# Some devices' SDPA holds all scores in memory, so a call gets at most `SCORE_BUDGET` scores, unless that
# would leave it fewer than `MIN_ROWS` rows.
SCORE_BUDGET, MIN_ROWS = 2**28, 256


def attend_densely(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dense: DenseMask, scale: float
) -> torch.Tensor:
    """SDPA under `dense`, a run of rows at a time. Tensors are `[samples, tokens, heads, head_size]`."""
    samples, query_len, heads, _ = query.shape
    if (group := heads // key.shape[2]) > 1:
        key, value = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2)
    out = query.new_empty(query.shape)
    q, k, v, result = (tensor.transpose(1, 2) for tensor in (query, key, value, out))
    mask = dense.mask.to(query.device).expand(samples, -1, query_len, -1)
    step = max(SCORE_BUDGET // (samples * heads * key.shape[1]), MIN_ROWS)
    for first in range(0, query_len, step):
        rows = slice(first, first + step)
        # Ascend's operator does not broadcast a mask over rows.
        part = mask[:, :, rows].contiguous() if query.device.type == "npu" else mask[:, :, rows]
        result[:, :, rows] = scaled_dot_product_attention(q[:, :, rows], k, v, part, scale=scale)
    if dense.blind is not None:
        result.masked_fill_(dense.blind.to(query.device), 0)
    return out
