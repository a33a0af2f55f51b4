"""Workloads of latent attention, beside the Triton kernels that vLLM has for them, and the card's limit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from vllm_attn_plugin.cli.bench.contest import Contest, Peer, TimedCall, Workload
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, Paged
from vllm_attn_plugin.kernels.latent.formats import CacheFormat, write_vectors
from vllm_attn_plugin.kernels.latent.kernels import latent_kernel

_BLOCK, _CONTEXT, _WINDOW = 64, 32768, 128


@dataclass(frozen=True)
class LatentShape:
    family: str  # "mla", "sparse" or "v4"
    rows: int
    keys: int  # of a row. In V4 they are groups, beside a window of 128
    heads: int
    sequence_rows: int = 1
    packed: bool = False
    filled: float = 1.0  # the share of a list that is no padding

    @property
    def width(self) -> int:
        return 512 if self.family == "v4" else 576

    def call(self, device: torch.device) -> LatentCall:
        torch.manual_seed(0)
        query = torch.randn(self.rows, self.heads, self.width, device=device, dtype=torch.bfloat16)
        sequences = torch.arange(self.rows, device=device, dtype=torch.int32) // self.sequence_rows
        count, scale = self.rows // self.sequence_rows, self.width**-0.5
        if self.family == "mla":
            table = torch.randperm(count * self.keys // _BLOCK, device=device).int().view(count, -1)
            lengths = torch.full_like(sequences, self.keys)
            source = Paged(self._cache(count * self.keys, device), table, lengths, sequences)
            return LatentCall(query, (source,), scale, 512)
        among = _CONTEXT // (4 if self.family == "v4" else 1)
        length = int(self.keys * self.filled)
        chosen = (
            torch.rand(self.rows, among, device=device).topk(self.keys).indices + sequences[:, None] * among
        )
        chosen[:, length:] = -1
        far = Listed(self._cache(count * among, device), chosen.int(), torch.full_like(sequences, length))
        if self.family == "sparse":
            return LatentCall(query, (far,), scale, 512)
        starts = torch.arange(self.rows, device=device) + sequences * _WINDOW
        recent = (starts[:, None] + torch.arange(_WINDOW, device=device)).int()
        near_cache = self._cache(self.rows + (count + 1) * _WINDOW, device)
        near = Listed(near_cache, recent, torch.full_like(sequences, _WINDOW))
        sinks = torch.randn(self.heads, device=device)
        if self.packed:
            return LatentCall(query, (far, near), scale, 512, sinks)
        # As vLLM hands them over in bfloat16: one buffer, and one list.
        slots = torch.cat([far.slots, near.slots + count * among], 1)
        return LatentCall(query, (Listed(torch.cat([far.cache, near.cache]), slots),), scale, 512, sinks)

    def _cache(self, slots: int, device: torch.device) -> torch.Tensor:
        blocks = -(-slots // _BLOCK)
        vectors = torch.randn(blocks, _BLOCK, self.width, device=device, dtype=torch.bfloat16)
        if not self.packed:
            return vectors
        form = CacheFormat.PACKED_V4 if self.family == "v4" else CacheFormat.PACKED
        cache = torch.zeros(blocks, _BLOCK, form.value, device=device, dtype=torch.uint8)
        write_vectors(cache, torch.arange(blocks * _BLOCK, device=device), vectors.flatten(0, 1))
        return cache

    def least_ms(self, call: LatentCall) -> float:
        """The longer of moving each byte once and of multiplying, at the rates that this card reaches."""
        keys = int(self.keys * self.filled) + _WINDOW * (self.family == "v4")
        cache = call.sources[0].cache
        distinct = min(
            self.rows // self.sequence_rows * keys * (1 if self.family == "mla" else self.sequence_rows),
            sum(each.cache.shape[:2].numel() for each in call.sources),
        )
        moved = distinct * cache.shape[2] * cache.element_size() + 2 * self.rows * self.heads * (
            self.width + 512
        )
        operations = 2 * self.rows * self.heads * keys * (self.width + 512)
        bytes_per_ms, operations_per_ms = _rates(cache.device)
        return max(moved / bytes_per_ms, operations / operations_per_ms)


@cache
def _rates(device: torch.device) -> tuple[float, float]:
    from triton.testing import do_bench

    block, matrix = (
        torch.zeros(2**28, device=device),
        torch.zeros(8192, 8192, device=device, dtype=torch.bfloat16),
    )
    return 2**30 / do_bench(block.sum, 5, 20), 2 * 8192**3 / do_bench(lambda: matrix @ matrix, 5, 20)


def _triton_mla(call: LatentCall) -> TimedCall:
    from vllm.v1.attention.backends.mla.triton_mla import _compute_num_kv_splits
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    from vllm_attn_plugin.kernels.triton.tuning import card_of

    (query,), source = call.query_parts, call.sources[0]
    assert isinstance(source, Paged)
    splits = _compute_num_kv_splits(source.block_table.shape[1] * _BLOCK, card_of(query.device).compute_units)
    cache, table, one = (
        source.cache.unsqueeze(2),
        source.block_table[source.sequences],
        query.new_ones(()).float(),
    )
    out, logs = query.new_empty(*query.shape[:2], 512), query.new_empty(query.shape[:2]).float()
    partials = query.new_empty(*query.shape[:2], splits, 513).float()
    tensors = (query, cache, cache[..., :512], out, logs, table, source.lengths, partials)

    def run() -> torch.Tensor:
        decode_attention_fwd(*tensors, splits, call.scale, _BLOCK, k_scale=one, v_scale=one, is_mla=True)
        return out

    return run


def _xpu_sparse(call: LatentCall) -> TimedCall:
    from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface as attend

    (query,), (cache, slots, *_) = call.query_parts, call.sources[0]
    tensors = (query, cache.view(-1, 1, cache.shape[2]), slots[:, None])
    return lambda: attend(*tensors, call.scale, 512, query.shape[2] - 512, call.sinks)[0]


def _xpu_packed(call: LatentCall) -> TimedCall:
    from vllm.models.deepseek_v4.xpu.xpu_sparse_decode_fp8 import xpu_sparse_decode_fp8

    (query,), far, near = call.query_parts, call.sources[0], call.sources[-1]
    out = torch.empty_like(query)
    lists = (far.cache, near.cache, False, *far[1:], *near[1:])
    return lambda: (xpu_sparse_decode_fp8(query, *lists, call.sinks, call.scale, 512, 448, 64, out), out)[1]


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
    call, attend = shape.call(device), latent_kernel(kernel.name)
    if shape.family == "mla":
        peers = {"TRITON_MLA": _triton_mla}
    elif shape.packed:
        peers = {"XPU sparse": _xpu_packed} if shape.family == "v4" else {}
    else:
        is_v4_decode = shape.family == "v4" and shape.sequence_rows == 1
        peers = {"XPU sparse": _xpu_sparse} | ({"ROCm split": _rocm_split} if is_v4_decode else {})
    against = [Peer(name, partial(prepare, call)) for name, prepare in peers.items()]
    return Contest(
        partial(attend, call), against, least_ms=shape.least_ms(call) if device.type != "cpu" else None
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
