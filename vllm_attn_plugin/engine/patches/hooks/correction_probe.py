"""Once its cache exists, each worker calls `lifecycle.cache_ready`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _allocate(allocate: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    allocate(wrapper, *args, **kwargs)
    if not getattr(wrapper.vllm_config.cache_config, "enable_extensible_kv_cache", False):
        lifecycle.cache_ready(wrapper.worker)


def _extend(extend: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Extend the cache, then probe. An extensible cache has no memory when it is first allocated."""
    extend(wrapper, *args, **kwargs)
    lifecycle.cache_ready(wrapper.worker)


def _edit(module: ModuleType) -> None:
    wrapper = member(module, "WorkerWrapperBase")
    wrap(wrapper, "initialize_from_config", _allocate)
    if hasattr(wrapper, "extend_kv_cache"):
        wrap(wrapper, "extend_kv_cache", _extend)


PATCH = Patch(
    "correction_probe",
    purpose="Each kind of layer is probed on the device before it serves",
    reason="A backend can be wrong on one card or release, or a vendor's change can turn a mend into a "
    "fault, and "
    "nothing would say so",
    scope="Every platform. On CUDA, only the layers that the plugin replaces",
    exit="Once plugins get a hook after the cache is allocated",
    edits={"vllm.v1.worker.worker_base": _edit},
)
