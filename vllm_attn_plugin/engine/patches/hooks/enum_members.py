"""Our backends join vLLM's enum."""

import copyreg
from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from vllm_attn_plugin.engine.backend_names import ENGINE_KERNELS, backend_name, kernel_of
from vllm_attn_plugin.engine.policy import host_policy
from vllm_attn_plugin.patching.patch import Patch


def _register_all() -> None:
    for kernel in ENGINE_KERNELS:
        _registered(backend_name(kernel), host_policy().backend_path(kernel))


def _registered(name: str, path: str) -> AttentionBackendEnum:
    if name not in AttentionBackendEnum.__members__:
        _add_member(name, path)
    elif (other := AttentionBackendEnum[name].get_path()) != path:
        raise RuntimeError(
            f"The attention backend {name} is claimed by both vllm-attn-plugin and {other}. "
            "Leave one of the two plugins out of VLLM_PLUGINS."
        )
    copyreg.pickle(AttentionBackendEnum, _reduce)
    return AttentionBackendEnum[name]


def _reduce(member: AttentionBackendEnum) -> Any:
    # A spawned process unpickles its configuration before it loads plugins.
    return (_registered, (member.name, member.get_path())) if kernel_of(member) else member.__reduce_ex__(2)


def _add_member(name: str, path: str) -> None:
    if hasattr(AttentionBackendEnum, "register"):
        register_backend(name, path)
        return
    # Before 0.32 the enum is closed, but every attention layer looks its backend's name up in it.
    member = object.__new__(AttentionBackendEnum)
    member._name_, member._value_ = name, path
    AttentionBackendEnum._member_map_[name] = AttentionBackendEnum._value2member_map_[path] = member


PATCH = Patch(
    "backend_names",
    purpose="The `PLUGIN_*` backends are in vLLM's enum, and survive pickling",
    reason="Before vLLM 0.32 the enum is closed. A spawned process unpickles a backend's name before it "
    "loads plugins",
    scope="Every platform",
    exit="Once vLLM pickles a registered backend by name",
    edits={"vllm.v1.attention.backends.registry": lambda module: _register_all()},
    skippable=False,
)
