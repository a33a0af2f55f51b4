"""vllm-ascend's own check of the configuration keeps our backend's name, and leaves us out of graphs."""

from collections.abc import Callable
from types import ModuleType

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from vllm_attn_plugin.engine.backend_names import kernel_of
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.selection import choose
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap


def _check_config(check: Callable[..., None], platform: type, vllm_config: VllmConfig) -> None:
    """vllm-ascend resets `--attention-backend`, but workers need it to reach the same choice."""
    attention = vllm_config.attention_config
    if layer_kinds(vllm_config) and choose(vllm_config).kernel:
        _keep_attention_out_of_graphs(vllm_config)
    if not kernel_of(asked := attention.backend):
        check(platform, vllm_config)
        return
    attention.backend = None
    try:
        check(platform, vllm_config)
    finally:
        attention.backend = asked


def _keep_attention_out_of_graphs(config: VllmConfig) -> None:
    """A graph would freeze the operators' lengths. Settled here, as vllm-ascend compiles to suit the mode."""
    compilation, asked = config.compilation_config, config.compilation_config.cudagraph_mode
    if asked.has_full_cudagraphs():
        in_pieces = compilation.mode == CompilationMode.VLLM_COMPILE or asked.requires_piecewise_compilation()
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE if in_pieces else CUDAGraphMode.NONE
        logger.warning(
            "vllm-attn-plugin: changing cudagraph_mode from %s to %s, because its attention cannot be "
            "captured on Ascend.",
            asked.name,
            compilation.cudagraph_mode.name,
        )


def _edit(platforms: ModuleType) -> None:
    wrap(type(platforms.current_platform), "check_and_update_config", _check_config, ["vllm_config"])


PATCH = Patch(
    "ascend_config",
    purpose="`--attention-backend PLUGIN_*` is kept, and full graphs are off where they would be wrong",
    reason="vllm-ascend resets the flag, and a graph would freeze our operators' lengths",
    scope="The plugin's backends under vllm-ascend",
    exit="Once it keeps a registered backend's name, and our kernel replays in graphs",
    edits={"vllm.platforms": _edit},
)
