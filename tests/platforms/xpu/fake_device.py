"""A pytest plugin that makes torch report one XPU, before vLLM looks. No tensor can live on it."""

import os
import re
from types import SimpleNamespace

import torch
from vllm_xpu_kernels import WHEEL

from tests.support.layers import configure, plugin  # noqa: F401
from vllm_attn_plugin.patching.importing import when_imported

torch.xpu.is_available = lambda: True
torch.xpu.device_count = lambda: 1
torch.xpu.get_device_name = lambda device=None: "Faked XPU"
torch.xpu.get_device_properties = lambda device=None: SimpleNamespace(
    total_memory=2**34, max_compute_units=160
)
os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"  # vLLM 0.30 picks that runner only if Triton finds a driver

# vLLM's compiler passes name these operators as they are imported. None of them runs here.
_library = torch.library.Library("_C", "FRAGMENT")
for _schema in set(
    re.findall(rb"\0(\w+\(Tensor[^\0]*\) -> \(\))(?=\0)", (WHEEL / "_C.abi3.so").read_bytes())
):
    _library.define(_schema.decode())


def _as_in_a_later_wheel(module):
    """vLLM 0.36 passes an argument that no published wheel takes yet. No test here gives it a value."""
    released = module.flash_attn_varlen_func

    def flash_attn_varlen_func(*args, dynamic_causal=None, **kwargs):
        assert dynamic_causal is None
        return released(*args, **kwargs)

    module.flash_attn_varlen_func = flash_attn_varlen_func


when_imported("vllm._xpu_ops", _as_in_a_later_wheel)
