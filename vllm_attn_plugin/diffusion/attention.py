"""Attention over `[samples, tokens, heads, head_size]`, with plans and mask inspections shared by layers."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from operator import index

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.route_table import RouteRow
from vllm_attn_plugin.diffusion.dense import attend_densely
from vllm_attn_plugin.diffusion.lowering import Planned
from vllm_attn_plugin.diffusion.masks import ALL_KEYS, DenseMask, inspect_mask
from vllm_attn_plugin.diffusion.rule import Rows, Rule
from vllm_attn_plugin.diffusion.shared import Layer, SharedState
from vllm_attn_plugin.kernels.arguments import check_tensors
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.route import Cause, report_fallback
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.kernels.transfer import is_capturing

DENSE = "dense-mask SDPA"
DENSE_COST = (
    "This attn_mask holds finite biases, or a pattern that no fused kernel can express. Honouring it scores "
    "every query against every key, in time that grows with their product, and keeps two more copies of the "
    "mask; full_attn_spans and key masks avoid both"
)


@torch.no_grad()
def diffusion_attention(
    layer: Layer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    reason: str = "",
    causal: bool = False,
    mask: torch.Tensor | None = None,
    spans: Iterable[Iterable[Sequence[int]]] | None = None,
    query_ranges: Iterable[Sequence[int]] | None = None,
    cu_seqlens: Sequence[torch.Tensor] | None = None,
    valid_keys: int | None = None,
) -> torch.Tensor:
    """Attention in which a row sees the keys that all the arguments allow, and is zero if there are none.

    Args:
        reason: Why the call comes to us, for the table of routes.
        causal: Aligned bottom-right, unless `query_ranges` places the rows.
        mask: `[samples, keys]`, `[samples, queries, keys]` or `[samples, heads, queries, keys]`.
            Booleans and integers keep keys; floats are added to the scaled scores.
        spans: Each sample's half-open ranges. A row in a span sees up to its end; other rows are causal.
        query_ranges: `(local_start, local_end, global_start)`, tiling the query.
        cu_seqlens: The cumulative query and key lengths of documents packed into one sample.
        valid_keys: The number of keys before the padding.
    """
    shape, step = _shape(query, key, value), layer.shared.enter(layer)
    tensors = [tensor for tensor in (mask, *(cu_seqlens or ())) if tensor is not None]
    if tensors and is_capturing(query.device):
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
        valid_keys=valid_keys,
    )
    if query.numel() == 0 or key.numel() == 0:
        return query.new_zeros(query.shape)

    prepare = partial(_prepare, layer.shared, rule, shape, mask, cu_seqlens)
    attend = partial(_attend, layer, reason, query, key, value)
    return step.run((rule, shape), tensors, prepare, attend) if tensors else attend(prepare())


def _prepare(
    shared: SharedState,
    rule: Rule,
    shape: LayerShape,
    mask: torch.Tensor | None,
    cu_seqlens: Sequence[torch.Tensor] | None,
) -> Planned | DenseMask:
    if cu_seqlens is not None:
        rule = rule._replace(documents=tuple(map(_on_host, cu_seqlens)))
    verdict = ALL_KEYS if mask is None else inspect_mask(mask, rule, shape.num_heads, shape.dtype)
    if isinstance(verdict, DenseMask):
        report_fallback(DENSE_COST, DENSE, shared.routes.strict)
        return verdict
    planned = shared.lower(rule, verdict, shape)
    if is_capturing(shape.device):
        shared.captured[id(planned.lowering)] = planned.lowering
    return planned


def _attend(
    layer: Layer,
    reason: str,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    work: Planned | DenseMask,
) -> torch.Tensor:
    if isinstance(work, DenseMask):
        kind = f"dense mask, {query.shape[2]}/{key.shape[2]} heads of {query.shape[3]}"
        layer.report(
            RouteRow("", kind, DENSE, asked=layer.shared.routes.kernel.name, cause=Cause.UNSUPPORTED)
        )
        return attend_densely(query, key, value, work, layer.scale)
    if work.route is not None:
        layer.report(work.route, reason)
    out = query.new_empty(query.shape)
    query, key, value, rows = (tensor.flatten(0, 1) for tensor in (query, key, value, out))
    work.lowering.run(Operands(query, key, value, rows, Scoring(layer.scale)))
    return out


def _shape(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> LayerShape:
    if not query.dim() == key.dim() == 4 or len(query) != len(key) or value.shape != key.shape:
        raise ValueError(
            "query, key and value must be [batch, tokens, heads, head_size], with one batch size and the "
            f"value shaped like the key, got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    return _checked_shape(
        *((tensor.shape[2:], tensor.dtype, tensor.device) for tensor in (query, key, value))
    )


@lru_cache(maxsize=64)
def _checked_shape(*kinds: tuple[torch.Size, torch.dtype, torch.device]) -> LayerShape:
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
    return tuple(lengths.tolist())
