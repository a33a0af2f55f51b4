"""Whether torch-npu's operators can run on a device. Asking does not initialise the device."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

OPERATORS = ("npu_fused_infer_attention_score_v2", "npu_fusion_attention", "npu_scatter_pa_kv_cache")
FLASH_MODULE = "flash_attn_npu_3"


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
    if "310P" in (chip := _chip(device)).upper():
        return f"the Ascend 310P ({chip}) lacks the fused attention operators of the A2 and A3 chips"
    return None


def why_no_softcap(device: torch.device) -> str | None:
    """Why a soft cap is unsupported, or None.

    Importing flash-attn-npu would initialise the device, so this only looks for the package.
    """
    if find_spec(FLASH_MODULE) is None:
        return "no torch-npu attention operator takes one, and flash-attn-npu is not installed"
    if "950" in (chip := _chip(device)):
        return f"flash-attn-npu has none on this chip, {chip}"
    return None


def has_paged_operator(device: torch.device) -> bool:
    """Whether ATB's paged attention is there. It comes with the NNAL package, for the A2 and A3 chips."""
    if _import_failure():  # so the question is about another host, where vllm-ascend requires NNAL
        return True
    return hasattr(torch.ops.atb, "_npu_paged_attention") and "950" not in _chip(device)


def _chip(device: torch.device) -> str:
    """The NPU's name, or an empty string on a host that has none."""
    if _import_failure() or (npu := import_module("torch_npu").npu).device_count() == 0:
        return ""
    # Without an index, torch-npu would initialise the device to learn which one is current.
    return npu.get_device_name(device.index or 0)


@cache
def _import_failure() -> str | None:
    """Why importing torch_npu fails, or None.

    Cached, as a second attempt would trip over the remains of the first and hide the cause.
    """
    try:
        import_module("torch_npu")
    except Exception as error:
        cause = f" ({type(error.__cause__).__name__}: {error.__cause__})" if error.__cause__ else ""
        return f"importing torch_npu failed with {type(error).__name__}: {error}{cause}"
    return None


def _has_kernel(operator: str, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{operator}", key)
