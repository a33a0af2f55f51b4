"""vllm-ascend's own check of the configuration passes through `lifecycle.check_platform`."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

from vllm.config import VllmConfig

from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _check_config(check: Callable[..., None], platform: type, vllm_config: VllmConfig) -> None:
    lifecycle.check_platform(vllm_config, partial(check, platform, vllm_config))


def _edit(platforms: ModuleType) -> None:
    wrap(type(platforms.current_platform), "check_and_update_config", _check_config, ["vllm_config"])


PATCH = Patch(
    "ascend_platform_check",
    purpose="`--attention-backend PLUGIN_*` is kept, and the graph mode and block size suit our layers "
    "(`ascend_config`). A checkpoint's C8 cache is refused where it would be wrong "
    "(`ascend_quantised_cache`). Those two names can be skipped",
    reason="vllm-ascend resets `--attention-backend`, sets up compilation before it asks backends about "
    "graphs, and reads a checkpoint's quantisation only after the plugin's own check",
    scope="vllm-ascend",
    exit="Once vllm-ascend keeps a registered backend's name, and asks backends first",
    edits={"vllm.platforms": _edit},
    skippable=False,
)
