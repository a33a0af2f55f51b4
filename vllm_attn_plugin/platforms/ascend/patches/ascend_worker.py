"""A worker calls `lifecycle.device_ready` and `lifecycle.before_cache`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm.config import set_current_vllm_config

from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _init_device(init_device: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    init_device(wrapper, *args, **kwargs)
    lifecycle.device_ready(wrapper.vllm_config, wrapper.worker.device)


def _allocate(allocate: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    with set_current_vllm_config(wrapper.vllm_config):
        lifecycle.before_cache(wrapper.vllm_config, wrapper.worker.device)
    allocate(wrapper, *args, **kwargs)


def _edit(module: ModuleType) -> None:
    wrapper = member(module, "WorkerWrapperBase")
    wrap(wrapper, "init_device", _init_device)
    wrap(wrapper, "initialize_from_config", _allocate)


PATCH = Patch(
    "ascend_worker",
    purpose="The self-check runs outside sleep mode's pools, and flash-attn-npu opens its cards before any "
    "worker measures its memory",
    reason="Inside one of sleep mode's pools the self-check would stop start-up, and a sleep would discard "
    "the kernel's mask. flash-attn-npu's first masked call takes memory on every visible card",
    scope="The plugin's kernels under vllm-ascend",
    exit="Once plugins get hooks on a worker's start-up",
    edits={"vllm.v1.worker.worker_base": _edit},
    skippable=False,
)
