"""The arithmetic of the `torch` kernel, one stack of tiles at a time."""

from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.piecewise import with_positive_scale
from vllm_attn_plugin.kernels.shape import Scoring
from vllm_attn_plugin.kernels.torch.decodes import Decode
from vllm_attn_plugin.kernels.torch.prompts import Prompt
from vllm_attn_plugin.kernels.torch.tiles import Keys, Stack


@dataclass(frozen=True)
class TiledBatch(Lowering):
    stacks: list[Stack]
    untiled: list[Prompt | Decode]  # sequences that need no tiles
    has_blind_rows: bool  # rows that see no key are in no tile

    def run(self, operands: Operands) -> None:
        query, key, value, out, scoring = operands
        if self.has_blind_rows:
            out.zero_()
        if key.dim() == 3:  # packed keys are pages of one key
            key, value = key[:, None], value[:, None]
        for sequence in self.untiled:
            sequence.attend(operands._replace(key=key, value=value))
        fits_sdpa = scoring.softcap is None and scoring.sinks is None and scoring.alibi_slopes is None
        for stack in self.stacks:
            keys, rows = stack.keys(), stack.rows.flatten()
            q = query.index_select(0, rows).unflatten(0, stack.rows.shape).transpose(1, 2)
            k, v = (keys.read(cache).to(q.dtype) for cache in (key, value))
            result = _sdpa(q, k, v, keys, scoring) if fits_sdpa else _explicit(q, k, v, stack, keys, scoring)
            if scoring.v_scale != 1:
                result = result * scoring.v_scale
            out.index_copy_(0, rows, result.transpose(1, 2).flatten(0, 1).to(out.dtype))


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keys: Keys, scoring: Scoring) -> torch.Tensor:
    """Attention over one stack, through SDPA. Tensors are `[tiles, heads, rows or keys, head_size]`."""
    shape, group = q.shape, q.shape[1] // k.shape[1]
    # A KV head's queries become rows of one head: its keys are read once, and no device needs GQA support.
    q = q.reshape(len(q), k.shape[1], -1, shape[-1])
    mask = keys.mask
    if mask is not None:
        mask = mask[:, None].expand(-1, group, -1, -1).flatten(1, 2)[:, None]
    q, scale = with_positive_scale(q, scoring.scale * scoring.k_scale)
    return scaled_dot_product_attention(q, k, v, mask, scale=scale).reshape(*shape[:3], -1)


def _explicit(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, stack: Stack, keys: Keys, scoring: Scoring
) -> torch.Tensor:
    """Attention from explicit float32 scores, for soft cap, sinks and ALiBi, which SDPA lacks."""
    by_kv_head = (len(q), k.shape[1], -1)
    scores = q.float().reshape(*by_kv_head, q.shape[-1]) @ k.float().transpose(2, 3)
    scores = scores.view(*q.shape[:3], -1).mul_(scoring.scale * scoring.k_scale)
    if scoring.softcap is not None:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    if scoring.alibi_slopes is not None:
        distance = (stack.positions[:, None, :, None] - keys.positions[:, None, None, :]).abs().float()
        scores.addcmul_(scoring.alibi_slopes.float()[:, None, None], distance, value=-1)
    if keys.mask is not None:
        scores += keys.mask[:, None]
    result = (scores.softmax(-1).view(*by_kv_head, stack.num_keys) @ v.float()).view(*q.shape[:3], -1)
    if scoring.sinks is not None:
        result *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - scoring.sinks.float()[:, None, None])
    return result
