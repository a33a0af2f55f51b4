"""Puts our backend in vllm-omni's `FLASH_ATTN` slot, and ahead of the platform's default."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _backend_path(
    original: Callable[..., str], platform: type, selected_backend: str | None, *args: Any, **kwargs: Any
) -> str:
    from vllm_attn_plugin.diffusion import selection

    ask_stock = partial(original, platform, selected_backend, *args, **kwargs)
    # On an NPU this also imports MindIE-SD, which must load before any custom operator, or its own fail.
    stock_path = ask_stock() if selection.platform_name() in selection.VENDOR_PLATFORMS else None
    chosen = selection.select(selected_backend, stock_path)
    logger.info_once("vllm-attn-plugin: diffusion attention runs on %s.", str(chosen))
    if notice := releases.notice("vllm-omni"):
        logger.warning_once("vllm-attn-plugin: %s", notice)
    if chosen.kernel is None:
        return stock_path or ask_stock()
    if chosen.keeps_stock and stock_path == selection.SDPA.get_path():
        return selection.MENDED_SDPA_PATH
    return selection.SLOT_PATH


def _edit(platforms: ModuleType) -> None:
    from vllm_omni.diffusion.attention import selector
    from vllm_omni.diffusion.attention.backends.registry import register_diffusion_backend

    from vllm_attn_plugin.diffusion.selection import AUTO_PLATFORMS, SLOT, SLOT_PATH, platform_name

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
    purpose="Diffusion calls that the stock backend cannot serve run on the plugin's kernels",
    reason="vllm-omni has no slot for a new backend",
    scope="vllm-omni",
    exit="Once vllm-omni lets a plugin register a backend",
    edits={"vllm_omni.platforms": _edit},
)
