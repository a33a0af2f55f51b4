"""The cache write, with the wheel's schema, for CPU tensors."""

import torch
from xpu_standin.cache import reshape_and_cache_flash

SCHEMA = (
    "reshape_and_cache_flash(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, "
    "Tensor slot_mapping, str kv_cache_dtype, Tensor k_scale, Tensor v_scale) -> ()"
)

_library = torch.library.Library("_C_cache_ops", "FRAGMENT")
_name = _library.define(SCHEMA)
for _key in ("CPU", "XPU"):  # the second makes the operator available to a faked device
    _library.impl(_name, reshape_and_cache_flash, _key)
