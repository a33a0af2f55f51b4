"""Our backends' names in vLLM's enum. None takes `CUSTOM`, which all plugins share."""

import copyreg
from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.compat import add_backend_member

# IPEX cannot be installed beside any vLLM that we support.
ENGINE_KERNELS = tuple(name for name in settings.KERNEL_NAMES if name != "ipex")


def backend_name(kernel: str) -> str:
    return f"PLUGIN_{kernel.upper()}"


def backend_path(kernel: str) -> str:
    return f"vllm_attn_plugin.engine.backend.{kernel.title()}Backend"


def kernel_of(member: AttentionBackendEnum | None) -> str | None:
    """The kernel behind one of our members, or None for anything else."""
    return next((name for name in ENGINE_KERNELS if member and member.name == backend_name(name)), None)


def register_backends() -> None:
    for kernel in ENGINE_KERNELS:
        name, path = backend_name(kernel), backend_path(kernel)
        if name not in AttentionBackendEnum.__members__:
            add_backend_member(name, path)
        elif (other := AttentionBackendEnum[name].get_path()) != path:
            raise RuntimeError(
                f"The attention backend {name} is claimed by both vllm-attn-plugin and {other}. "
                "Leave one of the two plugins out of VLLM_PLUGINS."
            )
    copyreg.pickle(AttentionBackendEnum, _reduce)


def _reduce(member: AttentionBackendEnum) -> Any:
    # A spawned process unpickles its configuration before it loads plugins.
    return (_registered_member, (member.name,)) if kernel_of(member) else member.__reduce_ex__(2)


def _registered_member(name: str) -> AttentionBackendEnum:
    register_backends()
    return AttentionBackendEnum[name]
