"""Attention over `[samples, tokens, heads, head_size]`, with plans and mask inspections shared by layers."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import index

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.diffusion.dense import attend_densely
from vllm_attn_plugin.diffusion.lowering import lower
from vllm_attn_plugin.diffusion.masks import ALL_KEYS, DenseMask, KeptKeys, inspect_mask
from vllm_attn_plugin.diffusion.rule import Rows, Rule
from vllm_attn_plugin.kernels.arguments import check_tensors
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.memo import remembered
from vllm_attn_plugin.kernels.route import report_fallback
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.kernels.transfer import is_capturing

DENSE_COST = (
    "This attn_mask holds finite biases, or hides different keys from different rows or heads, which no "
    "fused kernel can express. Honouring it scores every query against every key, in time that grows with "
    "their product, and keeps one more copy of the mask; full_attn_spans and key masks avoid both"
)

_lower = lru_cache(maxsize=64)(lower)
# A captured graph points into its plans' tensors, so those must outlive the cache.
_captured: list[Lowering] = []


@torch.no_grad()
def diffusion_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    kernel: Kernel,
    scale: float,
    strict: bool = False,
    causal: bool = False,
    mask: torch.Tensor | None = None,
    spans: Iterable[Iterable[Sequence[int]]] | None = None,
    query_ranges: Iterable[Sequence[int]] | None = None,
    cu_seqlens: Sequence[torch.Tensor] | None = None,
    valid_keys: int | None = None,
) -> torch.Tensor:
    """A row sees the keys that all the arguments allow, and is zero if there are none.

    Args:
        causal: Aligned bottom-right, unless `query_ranges` places the rows.
        mask: `[samples, keys]`, `[samples, queries, keys]` or `[samples, heads, queries, keys]`.
            Booleans and integers keep keys; floats are added to the scaled scores.
        spans: Each sample's half-open ranges. Their rows see up to their end, and other rows are causal.
        query_ranges: `(local_start, local_end, global_start)`, tiling the query.
        cu_seqlens: The cumulative query and key lengths of documents packed into one sample.
        valid_keys: The number of keys before the padding.
    """
    layer = _layer(query, key, value)
    capturing = is_capturing(query.device)
    if capturing and (mask is not None or cu_seqlens is not None):
        raise NotImplementedError(
            "vllm-attn-plugin reads attn_mask and cu_seqlens on the host, so a captured graph would replay "
            f"their old values. Run the model without graphs, or set {settings.BACKEND_VARIABLE}=off."
        )
    rule = Rule(
        len(query),
        query.shape[1],
        key.shape[1],
        causal,
        None if spans is None else tuple(_rows("full_attn_spans", sample, 2) for sample in spans),
        None if query_ranges is None else _rows("query_ranges", query_ranges, 3),
        None if cu_seqlens is None else tuple(map(_on_host, cu_seqlens)),
        valid_keys,
    )
    if query.numel() == 0 or key.numel() == 0:
        return query.new_zeros(query.shape)

    verdict: KeptKeys | DenseMask = ALL_KEYS
    if mask is not None:
        question = (rule, layer.num_heads, layer.dtype)
        verdict = remembered(mask, question, lambda mask: inspect_mask(mask, *question))
    if isinstance(verdict, DenseMask):
        report_fallback(DENSE_COST, "dense-mask SDPA", strict)
        return attend_densely(query, key, value, verdict, scale)

    lowering = _lower(rule, verdict, layer, kernel, strict)
    if capturing and not any(each is lowering for each in _captured):
        _captured.append(lowering)
    out = query.new_empty(query.shape)
    lowering.run(
        Operands(
            query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), out.flatten(0, 1), Scoring(scale)
        )
    )
    return out


def _layer(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> LayerShape:
    if not query.dim() == key.dim() == 4 or len(query) != len(key) or value.shape != key.shape:
        raise ValueError(
            "query, key and value must be [batch, tokens, heads, head_size], with one batch size and the "
            f"value shaped like the key, got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    return _checked_layer(
        *((tensor.shape[2:], tensor.dtype, tensor.device) for tensor in (query, key, value))
    )


@lru_cache(maxsize=64)
def _checked_layer(*kinds: tuple[torch.Size, torch.dtype, torch.device]) -> LayerShape:
    query, key, value = (torch.empty(0, *shape, dtype=dtype, device=device) for shape, dtype, device in kinds)
    check_tensors(query, key, value, paged=False)
    return LayerShape.of(query, key, value, Scoring(1.0))


def _rows(name: str, rows: Iterable[Sequence[int]], width: int) -> Rows:
    try:
        result = tuple(tuple(map(index, row)) for row in rows)
    except TypeError:
        result = ((),)
    if any(len(row) != width for row in result):
        raise ValueError(f"{name} must list tuples of {width} integers, got {rows!r}")
    return result


def _on_host(lengths: torch.Tensor) -> tuple[int, ...]:
    if lengths.dim() != 1 or lengths.is_floating_point():
        raise ValueError(f"cu_seqlens must be 1D integers, got {lengths.dtype} {list(lengths.shape)}")
    return remembered(lengths, "values", lambda tensor: tuple(tensor.tolist()))
