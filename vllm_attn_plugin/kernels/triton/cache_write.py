"""Writes keys and values to the cache in one launch, quantising them if it is fp8."""

import torch
import triton
import triton.language as tl

from vllm_attn_plugin.kernels.shape import FP8_DTYPES, Scoring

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
    value_dim = value_cache.shape[3]
    _write_token[(len(slots), triton.cdiv(heads * max(dim, value_dim), ELEMENTS_PER_PROGRAM))](
        slots, slots.stride(0),
        key, *key.stride(), key_cache, *key_cache.stride(), scoring.k_scale,
        value, *value.stride(), value_cache, *value_cache.stride(), scoring.v_scale,
        *(scoring.device_scales or (None, None)),
        LIMIT=torch.finfo(key_cache.dtype).max if key_cache.dtype in FP8_DTYPES else None,
        PAGE=page, HEADS=heads, DIM=dim, VALUE_DIM=value_dim, ELEMENTS=ELEMENTS_PER_PROGRAM,
    )  # fmt: skip


@triton.jit
def _copy(source, target, elements, scale, LIMIT: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr):
    """`source` and `target` are each a token's address, then its strides between heads and within one."""
    heads, dims, present = (elements // DIM).to(tl.int64), elements % DIM, elements < HEADS * DIM
    numbers = tl.load(source[0] + heads * source[1] + dims * source[2], mask=present)
    if LIMIT is not None:
        numbers = tl.clamp(tl.div_rn(numbers.to(tl.float32), scale), -LIMIT, LIMIT)
    places = target[0] + heads * target[1] + dims * target[2]
    tl.store(places, numbers.to(places.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["slots"])
def _write_token(
    slots, slot_stride,
    key, k_token, k_head, k_dim, key_cache, kc_page, kc_key, kc_head, kc_dim, k_scale,
    value, v_token, v_head, v_dim, value_cache, vc_page, vc_key, vc_head, vc_dim, v_scale,
    device_k_scale, device_v_scale,
    LIMIT: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, ELEMENTS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    if slot < 0:
        return
    if device_k_scale is not None:
        k_scale, v_scale = tl.load(device_k_scale), tl.load(device_v_scale)
    elements = tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    page, offset = slot // PAGE, slot % PAGE
    key_cache += page * kc_page + offset * kc_key
    value_cache += page * vc_page + offset * vc_key
    keys = (key + token * k_token, k_head, k_dim)
    values = (value + token * v_token, v_head, v_dim)
    _copy(keys, (key_cache, kc_head, kc_dim), elements, k_scale, LIMIT, HEADS, DIM)
    _copy(values, (value_cache, vc_head, vc_dim), elements, v_scale, LIMIT, HEADS, VALUE_DIM)
