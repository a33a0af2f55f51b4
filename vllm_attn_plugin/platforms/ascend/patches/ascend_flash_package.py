"""vllm-ascend does not pick its flash backend for a build of flash-attn-npu that the backend cannot call."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.kernels.ascend.softcap import tiling_takes
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap
from vllm_attn_plugin.platforms.ascend import release

_PICKS, _ARGUMENT = "_validate_flash_attn_npu_3", "has_softcap"


def _needed(platform: ModuleType) -> bool:
    # The flash backend cannot be called without a device, so look in its source for the argument that PyPI's
    # build takes.
    is_fixed = release.file_has("attention/flash_attention_v3.py", " softcap=softcap,")
    return hasattr(platform, _PICKS) and not is_fixed


def _picks_flash(picks: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    if not picks(*args, **kwargs):
        return False
    if not (fits := tiling_takes(_ARGUMENT)):
        logger.info_once(
            "vllm-attn-plugin: vllm-ascend's flash backend cannot call this build of flash-attn-npu, so its "
            "usual backend serves, as without the package."
        )
    return fits


def _edit(platform: ModuleType) -> None:
    wrap(platform, _PICKS, _picks_flash)


PATCH = Patch(
    "ascend_flash_package",
    purpose="Qwen3 starts with speculation even if PyPI's flash-attn-npu, which soft caps need, is installed",
    reason="With flash-attn-npu installed, vllm-ascend picks its own flash backend, which passes an argument "
    "that PyPI's build lacks",
    scope="vllm-ascend 0.35, where it would pick that backend and the package lacks `has_softcap`",
    exit="Once vllm-ascend checks the package's build",
    edits={"vllm_ascend.platform": _edit},
    needed=_needed,
)
