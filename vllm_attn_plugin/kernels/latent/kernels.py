"""The kernels of latent attention, by name."""

from collections.abc import Callable

import torch

from vllm_attn_plugin.kernels.latent import in_torch
from vllm_attn_plugin.kernels.latent.call import LatentCall

LatentKernel = Callable[[LatentCall], torch.Tensor]
LATENT_KERNELS = ("triton", "torch")


def latent_kernel(name: str) -> LatentKernel:
    if name not in LATENT_KERNELS:
        raise NotImplementedError(
            f"The {name} kernel has no latent attention. Use {' or '.join(LATENT_KERNELS)}."
        )
    if name == "torch":
        return in_torch.attend
    from vllm_attn_plugin.kernels.latent import list_launch  # which imports Triton

    return list_launch.attend
