"""A checkpoint that quantises its KV cache is refused where the option of the same effect would be."""

from collections.abc import Callable
from types import ModuleType

from vllm.config import VllmConfig

from vllm_attn_plugin.engine.policy import current_policy
from vllm_attn_plugin.engine.refusals import refuse
from vllm_attn_plugin.engine.selection import choose
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _check_config(check: Callable[..., None], platform: type, vllm_config: VllmConfig) -> None:
    check(platform, vllm_config)
    if getattr(vllm_config.quant_config, "enable_c8_quant", False):
        refuse(current_policy().problems(vllm_config, choose(vllm_config)))


def _edit(platforms: ModuleType) -> None:
    wrap(type(platforms.current_platform), "check_and_update_config", _check_config, ["vllm_config"])


PATCH = Patch(
    "ascend_quantised_cache",
    purpose="A checkpoint's C8 cache is refused, before weights load, for layers that it would get wrong",
    reason="vllm-ascend's C8 attention ignores windows and spans, and it reads the checkpoint's quantisation "
    "only after the plugin's own check",
    scope="C8 checkpoints under vllm-ascend",
    exit="Once its C8 attention takes them",
    edits={"vllm.platforms": _edit},
)
