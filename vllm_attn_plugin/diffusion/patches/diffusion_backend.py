"""Our backend stands in vllm-omni's `FLASH_ATTN` slot, and becomes the platform's default."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _backend_path(
    original: Callable[..., str], platform: type, selected_backend: str | None, *args: Any, **kwargs: Any
) -> str:
    from vllm_attn_plugin.diffusion.choice import SLOT_PATH, choose, platform_name

    choice = choose(selected_backend)
    server = f"our {choice.kernel} kernel" if choice.kernel else "vllm-omni's own backend"
    logger.info_once("vllm-attn-plugin: diffusion attention runs on %s, because %s.", server, choice.reason)
    if choice.kernel is None:
        return original(platform, selected_backend, *args, **kwargs)
    if platform_name() == "npu":
        # This imports MindIE-SD, whose other operators fail unless that comes before any custom one runs.
        original(platform, selected_backend, *args, **kwargs)
    return SLOT_PATH


def _edit(platforms: ModuleType) -> None:
    from vllm_omni.diffusion.attention import selector
    from vllm_omni.diffusion.attention.backends.registry import register_diffusion_backend

    from vllm_attn_plugin.diffusion.choice import AUTO_PLATFORMS, SLOT, SLOT_PATH, platform_name

    wanted = settings.backend() != settings.AUTO or platform_name() in AUTO_PLATFORMS
    if wanted and not SLOT.is_overridden():
        register_diffusion_backend(SLOT, SLOT_PATH)
    wrap(
        type(platforms.current_omni_platform),
        "get_diffusion_attn_backend_cls",
        _backend_path,
        ["selected_backend"],
    )
    selector._cached_get_backend_cls.cache_clear()


PATCH = Patch(
    "diffusion_backend",
    purpose="Diffusion layers can run on the plugin's kernels",
    reason="vllm-omni has no slot for a new backend",
    scope="vllm-omni",
    exit="Once it lets a plugin register a backend",
    edits={"vllm_omni.platforms": _edit},
)
