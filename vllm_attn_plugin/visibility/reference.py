"""Dense float64 attention, written straight from the rule. It shares no code with the lowerings."""

from collections.abc import Sequence

import torch

from vllm_attn_plugin.visibility.rule import Visibility


def dense_mask(
    rule: Visibility, device: torch.device | None = None, rows: torch.Tensor | None = None
) -> torch.Tensor:
    """`[query_len, key_len]`, or only these `rows` of it. True where the row sees the key."""
    p = torch.arange(rule.key_len - rule.query_len, rule.key_len, device=device)[:, None]
    p = p if rows is None else p[rows]
    k = torch.arange(rule.key_len, device=device)[None, :]
    everywhere = torch.ones(len(p), rule.key_len, dtype=torch.bool, device=device)
    near = everywhere if rule.window is None else (p - k).abs() < rule.window
    base = ((k <= p) | (not rule.causal)) & (near | (k < rule.prefix))
    shared = ~everywhere
    for start, end in rule.spans:
        shared |= ((start <= p) & (p < end)) & ((start <= k) & (k < end))
    if rule.clamp_spans and rule.window is not None:
        shared &= p - k < rule.window
    return base | shared


def reference_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    batch: Sequence[Visibility],
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> torch.Tensor:
    """Attention over packed keys, computed in `dtype`. Needs memory for query_len x key_len scores."""
    heads, head_size = query.shape[1:]
    group = heads // key.shape[1]
    out = torch.zeros(len(query), heads, value.shape[-1], dtype=dtype, device=query.device)
    query_lens, key_lens = [rule.query_len for rule in batch], [rule.key_len for rule in batch]
    queries, outs = query.to(dtype).split(query_lens), out.split(query_lens)
    keys, values = key.to(dtype).split(key_lens), value.to(dtype).split(key_lens)
    for rule, q, k, v, result in zip(batch, queries, keys, values, outs, strict=False):
        visible = dense_mask(rule, query.device)
        v = v.masked_fill(~visible.any(0)[:, None, None], 0)
        for head in range(heads):
            scores = q[:, head] @ k[:, head // group].T * (head_size**-0.5 if scale is None else scale)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            if alibi_slopes is not None:
                scores = scores - (float(alibi_slopes[head]) * _distances(rule, query.device)).to(dtype)
            scores = scores.masked_fill(~visible, -torch.inf)
            sink = scores.new_full((rule.query_len, 1), -torch.inf if sinks is None else float(sinks[head]))
            weights = torch.cat([scores, sink], 1).softmax(1)[:, :-1].masked_fill(~visible, 0)
            result[:, head] = weights @ v[:, head // group]
    return out


def _distances(rule: Visibility, device: torch.device) -> torch.Tensor:
    positions = torch.arange(rule.key_len - rule.query_len, rule.key_len, dtype=torch.float64, device=device)
    return (positions[:, None] - torch.arange(rule.key_len, device=device)).abs()
