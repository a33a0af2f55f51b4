"""Our backends' names in vLLM's enum. None of them uses `CUSTOM`, which all plugins share."""

from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_attn_plugin import settings

# IPEX cannot be installed beside any vLLM that we support.
ENGINE_KERNELS = tuple(name for name in settings.KERNEL_NAMES if name != "ipex")


def backend_name(kernel: str) -> str:
    return f"PLUGIN_{kernel.upper()}"


def kernel_of(member: AttentionBackendEnum | None) -> str | None:
    """The kernel behind one of our members, or None for anything else."""
    return next((name for name in ENGINE_KERNELS if member and member.name == backend_name(name)), None)
