"""Workloads of latent attention, beside the Triton kernels that vLLM has for them, and the card's limit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from vllm_attn_plugin.checks.latent_shape import WINDOW, LatentShape
from vllm_attn_plugin.cli.bench.contest import Contest, Peer, TimedCall, Workload
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.latent.call import LatentCall
from vllm_attn_plugin.kernels.latent.kernels import latent_kernel
from vllm_attn_plugin.platforms.xpu import latent_stock


def _least_ms(shape: LatentShape, call: LatentCall) -> float:
    """The longer of moving each byte once and of multiplying, at the rates that this card reaches."""
    keys, cache = int(shape.keys * shape.filled) + WINDOW * (shape.family == "v4"), call.sources[0].cache
    vectors = min(shape.rows * keys, sum(each.cache.shape[:2].numel() for each in call.sources))
    channels = shape.rows * shape.heads * (shape.width + 512)
    bytes_per_ms, operations_per_ms = _rates(cache.device)
    moved = vectors * cache.shape[2] * cache.element_size() + 2 * channels
    return max(moved / bytes_per_ms, 2 * channels * keys / operations_per_ms)


@cache
def _rates(device: torch.device) -> tuple[float, float]:
    from triton.testing import do_bench

    block, matrix = (
        torch.zeros(2**28, device=device),
        torch.randn(8192, 8192, device=device, dtype=torch.bfloat16),
    )
    return 2**30 / do_bench(block.sum, 5, 20), 2 * 8192**3 / do_bench(lambda: matrix @ matrix, 5, 20)


def _rocm_split(call: LatentCall) -> TimedCall:
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as rocm

    (query,), (cache, slots, *_) = call.query_parts, call.sources[0]
    starts = torch.arange(len(slots) + 1, device=slots.device, dtype=torch.int32) * slots.shape[1]
    splits = rocm.rocm_sparse_decode_bf16_num_splits(*query.shape[:2], slots.shape[1])
    tensors = (query, cache.flatten(0, 1), slots.flatten(), starts)
    return partial(
        rocm._rocm_sparse_attn_decode_ragged_bf16_triton, *tensors, call.scale, call.sinks, 448, 64, splits
    )


def _contest(shape: LatentShape, kernel: Kernel, device: torch.device) -> Contest:
    torch.manual_seed(0)
    call, attend = shape.call(device), latent_kernel(kernel.name)
    if shape.family == "mla":
        peers: dict[str, Any] = {"TRITON_MLA": latent_stock.triton_mla}
    elif shape.packed:
        peers = {"XPU sparse": latent_stock.packed} if shape.family == "v4" else {}
    else:
        is_v4_decode = shape.family == "v4" and shape.sequence_rows == 1
        peers = {"XPU sparse": latent_stock.sparse} | ({"ROCm split": _rocm_split} if is_v4_decode else {})
    against = [Peer(name, partial(prepare, call)) for name, prepare in peers.items()]
    return Contest(
        partial(attend, call), against, least_ms=_least_ms(shape, call) if device.type != "cpu" else None
    )


def _shapes() -> Iterator[tuple[str, LatentShape]]:
    for heads in (128, 16):
        for rows, keys in ((1, 32768), (8, 8192), (64, 8192)):
            yield f"mla-decode-{rows}x{keys}-h{heads}", LatentShape("mla", rows, keys, heads)
    for heads in (128, 64, 32, 16):
        sparse = LatentShape("sparse", 64, 2048, heads)
        yield f"sparse-decode-1-h{heads}", replace(sparse, rows=1)
        yield f"sparse-decode-64-h{heads}", sparse
        yield f"sparse-prefill-h{heads}", replace(sparse, rows=2048, sequence_rows=2048)
    yield "sparse-drafts-16x3-h16", replace(sparse, rows=48, sequence_rows=3)
    yield "sparse-padded-64-h16", replace(sparse, filled=0.1)
    yield "sparse-fp8-64-h16", replace(sparse, packed=True)
    for heads in (64, 16):
        v4 = LatentShape("v4", 64, 512, heads)
        yield f"v4-fp8-decode-64-h{heads}", replace(v4, packed=True)
        yield f"v4-decode-1-h{heads}", replace(v4, rows=1)
        yield f"v4-decode-64-h{heads}", v4
        yield f"v4-prefill-h{heads}", replace(v4, rows=2048, sequence_rows=2048)


SHAPES = dict(_shapes())
WORKLOADS = tuple(
    Workload(name, partial(_contest, shape), default_on="none", in_graph=True)
    for name, shape in SHAPES.items()
)
