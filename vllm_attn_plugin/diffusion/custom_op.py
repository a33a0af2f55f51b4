"""`diffusion_attention` as one opaque operator, so that `torch.compile` need not break its graph there."""

from collections.abc import Sequence

import torch

from vllm_attn_plugin.diffusion.attention import diffusion_attention
from vllm_attn_plugin.diffusion.shared import Layer


def traceable_attention(
    layer: Layer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    reason: str,
    causal: bool,
    mask: torch.Tensor | None = None,
    spans: Sequence[Sequence[Sequence[int]]] | None = None,
    query_ranges: Sequence[Sequence[int]] | None = None,
    cu_seqlens: Sequence[torch.Tensor] | None = None,
    valid_keys: int | None = None,
) -> torch.Tensor:
    """Call `diffusion_attention` through the custom operator, flattening the nested lists for it."""
    return _operator(
        query,
        key,
        value,
        mask,
        list(cu_seqlens or ()),
        None if spans is None else [len(sample) for sample in spans],
        [edge for sample in spans or () for start, end in sample for edge in (start, end)],
        None if query_ranges is None else [number for row in query_ranges for number in row],
        valid_keys,
        layer.handle,
        reason,
        causal,
    )


# The operator reads masks and lengths on the host, which a replayed graph would skip.
@torch.library.custom_op(
    "vllm_attn_plugin::diffusion_attention", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _operator(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    cu_seqlens: Sequence[torch.Tensor],
    span_counts: Sequence[int] | None,
    span_edges: Sequence[int],
    query_ranges: Sequence[int] | None,
    valid_keys: int | None,
    handle: torch.Tensor,
    reason: str,
    causal: bool,
) -> torch.Tensor:
    spans = iter(_cut(span_edges, 2))
    return diffusion_attention(
        Layer.behind(handle),
        query,
        key,
        value,
        reason=reason,
        causal=causal,
        mask=mask,
        spans=None if span_counts is None else [[next(spans) for _ in range(n)] for n in span_counts],
        query_ranges=None if query_ranges is None else _cut(query_ranges, 3),
        cu_seqlens=cu_seqlens or None,
        valid_keys=valid_keys,
    )


@_operator.register_fake
def _result_shape(query: torch.Tensor, *others: object) -> torch.Tensor:
    return query.new_empty(query.shape)


def _cut(numbers: Sequence[int], width: int) -> list[Sequence[int]]:
    return [numbers[first : first + width] for first in range(0, len(numbers), width)]
