"""Writes keys and values to the cache in one launch, quantising them if it is fp8."""

import torch
import triton
import triton.language as tl

from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.shape import FP8_DTYPES
from vllm_attn_plugin.kernels.triton import tuning
from vllm_attn_plugin.kernels.triton.compiled import device_scales
from vllm_attn_plugin.kernels.triton.early_launch import OPTIONS, admit_next_launch, await_earlier_launches

ELEMENTS_PER_PROGRAM = 1024


def write_cache(write: CacheWrite) -> None:
    key, value, key_cache, value_cache, slots, scoring = write
    if len(slots) == 0:  # Intel's launcher would submit the empty grid
        return
    _, page, heads, dim = key_cache.shape
    value_dim, early = value_cache.shape[3], tuning.is_hopper(key.device)
    _write_token[(len(slots), -(-heads * max(dim, value_dim) // ELEMENTS_PER_PROGRAM))](
        slots, slots.stride(0),
        key, *key.stride(), key_cache, *key_cache.stride(), scoring.k_scale,
        value, *value.stride(), value_cache, *value_cache.stride(), scoring.v_scale,
        *device_scales(scoring, key_cache),
        LIMIT=torch.finfo(key_cache.dtype).max if key_cache.dtype in FP8_DTYPES else None,
        PAGE=page, HEADS=heads, DIM=dim, VALUE_DIM=value_dim, ELEMENTS=ELEMENTS_PER_PROGRAM,
        EARLY=early, **(OPTIONS if early else {}),
    )  # fmt: skip


@triton.jit
def _places(token, head_stride, dim_stride, elements, DIM: tl.constexpr):
    return token + (elements // DIM).to(tl.int64) * head_stride + elements % DIM * dim_stride


@triton.jit
def _store(places, numbers, mask, scale, LIMIT: tl.constexpr):
    if LIMIT is not None:
        numbers = tl.clamp(tl.div_rn(numbers.to(tl.float32), scale), -LIMIT, LIMIT)
    tl.store(places, numbers.to(places.dtype.element_ty), mask=mask)


@triton.jit(
    do_not_specialize=["slots", "slot_stride", "scales_on_device", "device_k_scale", "device_v_scale"]
)
def _write_token(
    slots, slot_stride,
    key, k_token, k_head, k_dim, key_cache, kc_page, kc_key, kc_head, kc_dim, k_scale,
    value, v_token, v_head, v_dim, value_cache, vc_page, vc_key, vc_head, vc_dim, v_scale,
    scales_on_device, device_k_scale, device_v_scale,
    LIMIT: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, ELEMENTS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        await_earlier_launches()
        admit_next_launch()
    token, elements = tl.program_id(0).to(tl.int64), tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    in_key, in_value = elements < HEADS * DIM, elements < HEADS * VALUE_DIM
    # Every load comes before any store, so that they make one trip to memory together.
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    keys = tl.load(_places(key + token * k_token, k_head, k_dim, elements, DIM), mask=in_key)
    values = tl.load(_places(value + token * v_token, v_head, v_dim, elements, VALUE_DIM), mask=in_value)
    if LIMIT is not None:
        k_scale = tl.load(device_k_scale, mask=scales_on_device != 0, other=k_scale)
        v_scale = tl.load(device_v_scale, mask=scales_on_device != 0, other=v_scale)
    page, offset = slot // PAGE, slot % PAGE
    key_places = _places(key_cache + page * kc_page + offset * kc_key, kc_head, kc_dim, elements, DIM)
    value_places = _places(
        value_cache + page * vc_page + offset * vc_key, vc_head, vc_dim, elements, VALUE_DIM
    )
    _store(key_places, keys, in_key & (slot >= 0), k_scale, LIMIT)
    _store(value_places, values, in_value & (slot >= 0), v_scale, LIMIT)
