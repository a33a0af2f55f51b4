"""Writes keys and values to the cache in one launch, quantising them if it is fp8."""

import torch
import triton
import triton.language as tl

from vllm_attn_plugin.kernels.layer import FP8_DTYPES, Scoring

ELEMENTS_PER_PROGRAM = 1024


def write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    scoring: Scoring,
) -> None:
    _, page, heads, dim = key_cache.shape
    _write_token[(len(slots), triton.cdiv(heads * dim, ELEMENTS_PER_PROGRAM))](
        slots, slots.stride(0),
        key, *key.stride(), key_cache, *key_cache.stride(), scoring.k_scale,
        value, *value.stride(), value_cache, *value_cache.stride(), scoring.v_scale,
        *(scoring.live_scales or (None, None)),
        LIMIT=torch.finfo(key_cache.dtype).max if key_cache.dtype in FP8_DTYPES else None,
        PAGE=page, HEADS=heads, DIM=dim, ELEMENTS=ELEMENTS_PER_PROGRAM,
    )  # fmt: skip


@triton.jit
def _copy(source, target, present, scale, LIMIT: tl.constexpr):
    elements = tl.load(source, mask=present)
    if LIMIT is not None:
        elements = tl.clamp(tl.div_rn(elements.to(tl.float32), scale), -LIMIT, LIMIT)
    tl.store(target, elements.to(target.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["slots"])
def _write_token(
    slots, slot_stride,
    key, k_token, k_head, k_dim, key_cache, kc_page, kc_key, kc_head, kc_dim, k_scale,
    value, v_token, v_head, v_dim, value_cache, vc_page, vc_key, vc_head, vc_dim, v_scale,
    live_k_scale, live_v_scale,
    LIMIT: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, ELEMENTS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    if slot < 0:
        return
    if live_k_scale is not None:
        k_scale, v_scale = tl.load(live_k_scale), tl.load(live_v_scale)
    elements = tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    heads, dims, present = (elements // DIM).to(tl.int64), elements % DIM, elements < HEADS * DIM
    page, offset = slot // PAGE, slot % PAGE
    key_cache += page * kc_page + offset * kc_key + heads * kc_head + dims * kc_dim
    value_cache += page * vc_page + offset * vc_key + heads * vc_head + dims * vc_dim
    _copy(key + token * k_token + heads * k_head + dims * k_dim, key_cache, present, k_scale, LIMIT)
    _copy(value + token * v_token + heads * v_head + dims * v_dim, value_cache, present, v_scale, LIMIT)
