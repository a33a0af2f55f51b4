"""The Triton kernels on which vLLM runs latent attention on an XPU, and ours behind each one's signature."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch

from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, Paged
from vllm_attn_plugin.kernels.latent.kernels import latent_kernel

TimedCall = Callable[[], torch.Tensor]


def triton_mla(call: LatentCall, attend: Any = None) -> TimedCall:
    """`call` as vLLM would make it: to its own kernel, or else to `attend`. So are `sparse` and `packed`."""
    from vllm.v1.attention.backends.mla.triton_mla import _compute_num_kv_splits
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    from vllm_attn_plugin.kernels.triton.tuning import card_of

    (query,), source = call.query_parts, call.sources[0]
    assert isinstance(source, Paged)
    splits = _compute_num_kv_splits(
        source.block_table.shape[1] * source.cache.shape[1], card_of(query.device).compute_units
    )
    cache, table, one = (
        source.cache.unsqueeze(2),
        source.block_table[source.sequences],
        query.new_ones(()).float(),
    )
    out, logs = query.new_empty(*query.shape[:2], 512), query.new_empty(query.shape[:2]).float()
    partials = query.new_empty(*query.shape[:2], splits, 513).float()
    tensors = (query, cache, cache[..., :512], out, logs, table, source.lengths, partials)

    def run() -> torch.Tensor:
        (attend or decode_attention_fwd)(
            *tensors, splits, call.scale, source.cache.shape[1], k_scale=one, v_scale=one, is_mla=True
        )
        return out

    return run


def sparse(call: LatentCall, attend: Any = None) -> TimedCall:
    from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface as stock

    (query,), (cache, slots, *_) = call.query_parts, call.sources[0]
    tensors = (query, cache.view(-1, 1, cache.shape[2]), slots[:, None])
    sinks = [] if call.sinks is None else [call.sinks]
    return lambda: (attend or stock)(*tensors, call.scale, 512, query.shape[2] - 512, *sinks)[0]


def packed(call: LatentCall, attend: Any = None) -> TimedCall:
    from vllm.models.deepseek_v4.xpu.xpu_sparse_decode_fp8 import xpu_sparse_decode_fp8

    (query,), far, near = call.query_parts, call.sources[0], call.sources[-1]
    out = torch.empty_like(query)
    lists = (far.cache, near.cache, False, *far[1:], *near[1:])
    return lambda: (
        (attend or xpu_sparse_decode_fp8)(query, *lists, call.sinks, call.scale, 512, 448, 64, out),
        out,
    )[1]


def ours_as_triton_mla(
    stock: Any,
    query: torch.Tensor,
    cache: torch.Tensor,
    values: torch.Tensor,
    out: torch.Tensor,
    log_totals: torch.Tensor,
    table: torch.Tensor,
    lengths: torch.Tensor,
    partials: torch.Tensor,
    splits: int,
    scale: float,
    page_size: int,
    *,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    is_mla: bool,
    sliding_window: int | None = None,
) -> None:
    """It leaves `log_totals` unwritten. Only context parallelism reads them."""
    if sliding_window:
        tensors = (query, cache, values, out, log_totals, table, lengths, partials)
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        return stock(
            *tensors, splits, scale, page_size, **scales, is_mla=is_mla, sliding_window=sliding_window
        )
    is_fp8 = cache.element_size() == 1
    source = Paged(
        cache[:, :, 0], table, lengths, torch.arange(len(query), dtype=torch.int32, device=out.device)
    )
    result = _attend(LatentCall(query * k_scale if is_fp8 else query, (source,), scale, out.shape[2]))
    out.copy_(result * v_scale if is_fp8 else result)
    return None


def ours_as_sparse(
    stock: Any,
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    block_dpe: int = 64,
    attn_sink: torch.Tensor | None = None,
) -> tuple[torch.Tensor, None, None]:
    return _attend(LatentCall(q, (Listed(kv, indices[:, 0]),), sm_scale, d_v, attn_sink)), None, None


def ours_as_packed(
    stock: Any,
    q: torch.Tensor,
    kv_cache: Any,
    swa_kv_cache: torch.Tensor,
    swa_only: bool,
    topk_indices: Any,
    topk_lens: Any,
    swa_indices: torch.Tensor,
    swa_lens: torch.Tensor,
    attn_sink: torch.Tensor,
    softmax_scale: float,
    head_dim: int,
    nope_head_dim: int,
    rope_head_dim: int,
    out: torch.Tensor,
) -> None:
    near = Listed(swa_kv_cache, swa_indices.flatten(1), swa_lens.flatten())
    sources: Any = (
        (near,) if swa_only else (Listed(kv_cache, topk_indices.flatten(1), topk_lens.flatten()), near)
    )
    out.copy_(_attend(LatentCall(q, sources, softmax_scale, head_dim, attn_sink)))


_V4, _SPARSE = "vllm.models.deepseek_v4.xpu.xpu_sparse", "triton_bf16_mla_sparse_interface"


@dataclass(frozen=True)
class Seam:
    """A function of vLLM's, by its name in the module that calls it."""

    module: str
    name: str
    ours: Callable[..., Any]
    calling: Callable[..., TimedCall]

    @property
    def theirs(self) -> Any:
        return inspect.unwrap(getattr(import_module(self.module), self.name))


MLA = Seam(
    "vllm.v1.attention.backends.mla.triton_mla",
    "decode_attention_fwd",
    ours_as_triton_mla,
    triton_mla,
)
LISTS = Seam("vllm.v1.attention.backends.mla.xpu_mla_sparse", _SPARSE, ours_as_sparse, sparse)
V4_PROMPTS = replace(LISTS, module=_V4)
V4_DECODES = Seam(_V4, "xpu_sparse_decode_fp8", ours_as_packed, packed)
SEAMS = (MLA, LISTS, V4_PROMPTS, V4_DECODES)


def _attend(call: LatentCall) -> torch.Tensor:
    return latent_kernel("triton")(call)
