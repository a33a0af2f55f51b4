"""vllm-ascend's own check of the configuration keeps our backend's name, and a graph mode that we fit."""

from collections.abc import Callable
from types import ModuleType

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from vllm_attn_plugin.engine.backend_names import kernel_of
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.model_rules import has_bidirectional_prompt, layer_kinds
from vllm_attn_plugin.engine.selection import treat
from vllm_attn_plugin.kernels.ascend.limits import BLOCK_SIZE
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap
from vllm_attn_plugin.platforms.ascend import full_graphs


def _check_config(check: Callable[..., None], platform: type, vllm_config: VllmConfig) -> None:
    """vllm-ascend resets `--attention-backend`, but workers need it to reach the same choice."""
    attention = vllm_config.attention_config
    _fit_graph_mode(vllm_config)
    _fit_block_size(vllm_config)
    if not kernel_of(asked := attention.backend):
        check(platform, vllm_config)
        return
    attention.backend = None
    try:
        check(platform, vllm_config)
    finally:
        attention.backend = asked


def _fit_graph_mode(config: VllmConfig) -> None:
    """vLLM would do so later, but by then vllm-ascend has set up compilation to suit the mode."""
    compilation, asked = config.compilation_config, config.compilation_config.cudagraph_mode
    if not asked.has_full_cudagraphs():
        return
    kernels = [(treat(config, kind.spec).kernel, kind.spec) for kind in layer_kinds(config)]
    obstacles = [full_graphs.why_not(config, kernel, spec) for kernel, spec in kernels if kernel]
    in_pieces = compilation.mode == CompilationMode.VLLM_COMPILE or asked.requires_piecewise_compilation()
    if reason := next(filter(None, obstacles), None):
        mode = CUDAGraphMode.PIECEWISE if in_pieces else CUDAGraphMode.NONE
    elif obstacles and asked == CUDAGraphMode.FULL:
        reason = "the ascend kernel is captured only for decoding"
        mode = CUDAGraphMode.FULL_AND_PIECEWISE if in_pieces else CUDAGraphMode.FULL_DECODE_ONLY
    else:
        return
    compilation.cudagraph_mode = mode
    logger.warning(
        "vllm-attn-plugin: changing cudagraph_mode from %s to %s, because %s.", asked.name, mode.name, reason
    )


def _fit_block_size(config: VllmConfig) -> None:
    """0.23 sets it only with prefix caching or chunked prefill, and a bidirectional prompt has neither."""
    cache, model = config.cache_config, config.model_config
    if model is None or model.is_hybrid or cache.user_specified_block_size:
        return
    if has_bidirectional_prompt(model) or any(
        treat(config, kind.spec).kernel for kind in layer_kinds(config)
    ):
        cache.block_size = BLOCK_SIZE


def _edit(platforms: ModuleType) -> None:
    wrap(type(platforms.current_platform), "check_and_update_config", _check_config, ["vllm_config"])


PATCH = Patch(
    "ascend_config",
    purpose="`--attention-backend PLUGIN_*` is kept; the graph mode and block size suit our layers",
    reason="vllm-ascend resets the flag, and sets up compilation before it asks backends about graphs. "
    "0.23 never asks them for a block size",
    scope="The plugin's backends under vllm-ascend",
    exit="Once it keeps a registered backend's name, and asks first",
    edits={"vllm.platforms": _edit},
)
