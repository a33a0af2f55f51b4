"""Who serves a diffusion layer: one of our kernels, vllm-omni's own backend, or both.

vllm-omni has no slot for a new backend, so ours stands in the `FLASH_ATTN` slot. Every process loads
plugins, so devices are left alone until a layer asks.
"""

import os
import sys
from importlib.util import find_spec
from typing import NamedTuple

import torch
from vllm_omni import platforms
from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.route import conflict, get_kernel, report_unavailable

SLOT, SDPA = DiffusionAttentionBackendEnum.FLASH_ATTN, DiffusionAttentionBackendEnum.TORCH_SDPA
# `backend.py` resolves `Chosen` to the class that suits the result of `select`.
SLOT_PATH = "vllm_attn_plugin.diffusion.backend.Chosen"
MENDED_SDPA_PATH = "vllm_attn_plugin.diffusion.backend.MendedSDPABackend"
MINDIE_VARIABLE = "MINDIE_SD_FA_TYPE"
VENDOR_PLATFORMS = ("npu", "xpu")
# The platforms on which `auto` acts, each with its type of device.
AUTO_PLATFORMS = {"npu": "npu", "xpu": "xpu", "unspecified": "cpu"}


class DiffusionSelection(NamedTuple):
    kernel: str | None  # None leaves every call to vllm-omni's own backend
    reason: str  # completes "because ..."
    keeps_stock: bool = False  # the kernel gets only the calls that the stock backend cannot serve

    def __str__(self) -> str:
        server = f"our {self.kernel} kernel" if self.kernel else "vllm-omni's own backend"
        if self.keeps_stock:
            server = f"vllm-omni's own backend, and on {server} where that would be wrong, fail or be unfused"
        return f"{server}, because {self.reason}"


def select(selected: str | None = None, stock_path: str | None = None) -> DiffusionSelection:
    """Decide whether our kernel, vllm-omni's own backend or both serve the diffusion layers.

    `selected` is the backend that vllm-omni's settings ask for, and `stock_path` is the class that vllm-omni
    resolved it to.
    """
    name, owner, platform = settings.backend(), SLOT.get_path(), platform_name()
    rival = None
    if selected is not None and selected.upper() != SLOT.name and stock_path != SLOT_PATH:
        rival = f"the diffusion attention backend {selected} (DIFFUSION_ATTENTION_BACKEND or its config)"
    elif owner not in (SLOT_PATH, SLOT.value):
        rival = f"another plugin's {owner} in vllm-omni's {SLOT.name} slot"

    if name != settings.AUTO:
        if rival:
            raise conflict(rival)
        source = f"{settings.BACKEND_VARIABLE}={name}"
        if (cause := get_kernel(name).unavailable(device())) is None:
            if platform == "npu" and os.environ.get(MINDIE_VARIABLE) and has_mindie():
                return DiffusionSelection(
                    name, f"{source} and {MINDIE_VARIABLE} ask for both", keeps_stock=True
                )
            return DiffusionSelection(name, f"{source} asks for it")
        report_unavailable(name, source, cause, settings.strict())
    if rival:
        return DiffusionSelection(None, f"auto gives way to {rival}")
    if platform not in AUTO_PLATFORMS:
        return DiffusionSelection(None, "auto leaves this platform to its own backends")
    if platform == "xpu" and stock_path == SDPA.get_path():
        return DiffusionSelection(
            None, "auto gives way where vllm-omni finds the card unfit for flash attention"
        )
    return _platforms_kernel(platform)


def _platforms_kernel(platform: str) -> DiffusionSelection:
    causes = []
    for kernel in map(get_kernel, settings.KERNEL_NAMES):
        if AUTO_PLATFORMS[platform] not in kernel.default_on:
            continue
        if (cause := kernel.unavailable(device())) is not None:
            causes.append(f"the {kernel.name} kernel is unavailable: {cause}")
        elif platform in VENDOR_PLATFORMS:
            return DiffusionSelection(
                kernel.name, "; ".join(["auto mends the stock backend", *causes]), keeps_stock=True
            )
        else:
            return DiffusionSelection(
                kernel.name, "vllm-omni has no backend for a machine with no accelerator"
            )
    return DiffusionSelection(None, "; ".join(causes))


def has_mindie() -> bool:
    return sys.modules.get("mindiesd") is not None or find_spec("mindiesd") is not None


def platform_name() -> str:
    return platforms.current_omni_platform._omni_enum.value


def device() -> torch.device:
    """This worker's device, with its index, as its tensors will name it."""
    return torch.empty(0, device=platforms.current_omni_platform.get_torch_device()).device
