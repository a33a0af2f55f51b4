"""Who serves a diffusion layer: one of our kernels, or vllm-omni's own backend.

vllm-omni has no slot for a new backend, so ours stands in the `FLASH_ATTN` slot, and becomes the
platform's default. Every process loads plugins, so devices are left alone until a layer asks.
"""

import torch
from vllm_omni import platforms
from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.route import Choice, conflict, default_kernel, get_kernel, report_unavailable

SLOT = DiffusionAttentionBackendEnum.FLASH_ATTN
# `backend` resolves this name to the class that `choose` picks.
SLOT_PATH = "vllm_attn_plugin.diffusion.backend.Chosen"
# The platforms that `auto` takes, and why.
AUTO_PLATFORMS = {
    "npu": "vllm-omni's NPU flash backend ignores spans and misreads additive masks",
    "xpu": "vllm-omni's XPU flash backend ignores spans and fails on 3D and 4D masks",
    "unspecified": "vllm-omni has no backend for a machine with no accelerator",
}


def choose(selected: str | None = None) -> Choice:
    """`selected` is the backend that vllm-omni's own settings ask for."""
    name, owner = settings.backend(), SLOT.get_path()
    rival = None
    if selected is not None and selected.upper() != SLOT.name:
        rival = f"the diffusion attention backend {selected} (DIFFUSION_ATTENTION_BACKEND or its config)"
    elif owner not in (SLOT_PATH, SLOT.value):
        rival = f"another plugin's {owner} in vllm-omni's {SLOT.name} slot"

    if name != settings.AUTO:
        if rival:
            raise conflict(rival)
        source = f"{settings.BACKEND_VARIABLE}={name}"
        if (cause := get_kernel(name).unavailable(device())) is None:
            return Choice(name, f"{source} asks for it")
        report_unavailable(name, source, cause, settings.strict())
    if rival:
        return Choice(None, f"auto gives way to {rival}")
    if reason := AUTO_PLATFORMS.get(platform_name()):
        return Choice(default_kernel(device()).name, reason)
    return Choice(None, "auto leaves this platform to its own backends")


def platform_name() -> str:
    return platforms.current_omni_platform._omni_enum.value


def device() -> torch.device:
    """This worker's device, with its index, as its tensors will name it."""
    return torch.empty(0, device=platforms.current_omni_platform.get_torch_device()).device
