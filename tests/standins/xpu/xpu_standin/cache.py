"""`_C_cache_ops.reshape_and_cache_flash`."""

import torch

from xpu_standin import CALLS, Call, require

FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def place(slots, block_size):
    """Each slot's block, and its offset there."""
    return slots // block_size, slots % block_size


def stored(rows, kv_cache_dtype, scale):
    """The bytes that the cache holds for `rows`. Only the name decides the format."""
    if kv_cache_dtype != "auto":
        dtype = FORMATS[kv_cache_dtype]
        rows = (rows.float() / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    return rows.view(torch.uint8)


def reshape_and_cache_flash(
    key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale
):
    require(kv_cache_dtype in ("auto", *FORMATS), f"Unsupported data type of kv cache: {kv_cache_dtype}")
    require(slot_mapping.dtype == torch.int64, "expected scalar type Long")
    require(value.shape[2] == key.shape[2], "The write takes the values' head size from the keys")
    head_size = written = key.shape[2]
    if key_cache.stride(2) != head_size:
        beside = key_cache.data_ptr() + head_size * key_cache.element_size()
        require(
            value_cache.data_ptr() == beside, "new layout requires value_cache to be adjacent to key_cache"
        )
        written -= head_size % (16 // key.element_size())  # it copies whole vectors
    require(key_cache.stride(0) == value_cache.stride(0), "The caches' block strides differ")
    CALLS.append(Call("reshape_and_cache_flash", rows=len(slot_mapping), key_address=key_cache.data_ptr()))

    slots = slot_mapping.as_strided(slot_mapping.shape, (1,))
    real = (slots >= 0).nonzero()[:, 0]
    for rows, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        rows = rows.as_strided(rows.shape, (rows.stride(0), head_size, 1))  # only the token stride is read
        data = stored(rows[real][..., :written].contiguous(), kv_cache_dtype, scale)
        cache[..., :written].view(torch.uint8)[place(slots[real], cache.shape[1])] = data
