"""Our latent kernel takes the place of vLLM's Triton kernels. `latent_choice.py` decides whether it does."""

from types import ModuleType

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap
from vllm_attn_plugin.platforms.xpu.latent_stock import SEAMS


def _edit(module: ModuleType) -> None:
    for seam in SEAMS:
        if seam.module == module.__name__:
            wrap(module, seam.name, seam.ours)


PATCH = Patch(
    "xpu_latent_kernel",
    purpose="Latent layers run on our kernel, wherever vLLM's Triton kernel is wrong or clearly slower",
    reason="vLLM's Triton kernels serve latent layers. Its sparse one takes no fp8 cache, and its offsets "
    "wrap past 4 GiB",
    scope="XPU: DeepSeek V3.2 and V4, GLM-5, and MLA on `TRITON_MLA`",
    exit="Once Intel has fused kernels for these layers",
    edits=dict.fromkeys((seam.module for seam in SEAMS), _edit),
)
