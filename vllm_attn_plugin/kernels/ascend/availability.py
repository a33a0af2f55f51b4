"""Whether torch-npu's operators can run on a device. Asking does not initialise the device."""

from functools import cache
from importlib import import_module

import torch

OPERATORS = ("npu_fused_infer_attention_score_v2", "npu_fusion_attention", "npu_scatter_pa_kv_cache")


def why_unavailable(device: torch.device) -> str | None:
    if failure := _import_failure():
        return failure
    torch_npu = import_module("torch_npu")
    if missing := [name for name in OPERATORS if not hasattr(torch.ops.npu, name)]:
        return f"torch-npu {torch_npu.__version__} lacks {' and '.join(missing)}; install 2.13 or 2.14"
    if device.type != "npu" and not all(_has_kernel(name, device) for name in OPERATORS):
        return f"torch-npu's operators do not run on {device.type} tensors"
    if torch_npu.npu.device_count() == 0:
        return "torch-npu finds no NPU; check the driver and ASCEND_RT_VISIBLE_DEVICES"
    # Without an index, torch-npu would initialise the device to learn which one is current.
    if "310P" in (chip := torch_npu.npu.get_device_name(device.index or 0)).upper():
        return f"the Ascend 310P ({chip}) lacks the fused attention operators of the A2 and A3 chips"
    return None


@cache
def _import_failure() -> str | None:
    """Remembered, as a second attempt would trip over the remains of the first and hide the cause."""
    try:
        import_module("torch_npu")
    except Exception as error:
        cause = f" ({type(error.__cause__).__name__}: {error.__cause__})" if error.__cause__ else ""
        return f"importing torch_npu failed with {type(error).__name__}: {error}{cause}"
    return None


def _has_kernel(operator: str, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{operator}", key)
