"""vLLM's selector returns our backend for each layer whose selection is one of our kernels."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm.config import get_current_vllm_config

from vllm_attn_plugin.engine.backend_names import kernel_of
from vllm_attn_plugin.engine.selection.construction import our_backend_path
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _backend_path(
    stock: Callable[..., str],
    platform: type,
    selected_backend: Any,
    attn_selector_config: Any,
    *args: Any,
    **kwargs: Any,
) -> str:
    if path := our_backend_path(get_current_vllm_config(), selected_backend, attn_selector_config):
        return path
    selected_backend = None if kernel_of(selected_backend) else selected_backend
    return stock(platform, selected_backend, attn_selector_config, *args, **kwargs)


def _edit(platforms: ModuleType) -> None:
    wrap(type(platforms.current_platform), "get_attn_backend_cls", _backend_path, ["attn_selector_config"])


PATCH = Patch(
    "backend_selection",
    purpose="The layers that the plugin serves get its backends",
    reason="vllm-ascend and the XPU platform ignore or reject a backend that is not theirs",
    scope="Every platform",
    exit="Once platforms honour a registered backend",
    edits={"vllm.platforms": _edit},
    skippable=False,
)
