"""Fits the graph mode and the block size to our layers, before vllm-ascend sets up compilation by them."""

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from vllm_attn_plugin.engine.audit.forecast import has_bidirectional_prompt
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.kernels.ascend.contract import BLOCK_SIZE
from vllm_attn_plugin.platforms.ascend import full_graphs, stock


def keep_images_out_of_graphs(config: VllmConfig) -> None:
    """Leave FULL, the only graph mode that replays a prefill, if we run a stock layer's image steps."""
    selections = forecast_of(config).selections.values()
    has_span_steps = any(stock.SPAN_STEPS in selection.mends for selection in selections)
    if has_span_steps and config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL:
        _change_mode(config, CUDAGraphMode.FULL_DECODE_ONLY, "a graph would replay an image as causal")


def fit_graph_mode(config: VllmConfig) -> None:
    """Keep out of full graphs whatever our kernels cannot replay."""
    compilation, asked = config.compilation_config, config.compilation_config.cudagraph_mode
    if not asked.has_full_cudagraphs():
        return
    selections = forecast_of(config).selections.items()
    obstacles = [full_graphs.why_not(config, each.kernel, spec) for spec, each in selections if each.kernel]
    in_pieces = compilation.mode == CompilationMode.VLLM_COMPILE or asked.requires_piecewise_compilation()
    if reason := next(filter(None, obstacles), None):
        _change_mode(config, CUDAGraphMode.PIECEWISE if in_pieces else CUDAGraphMode.NONE, reason)
    elif obstacles and asked == CUDAGraphMode.FULL:
        mode = CUDAGraphMode.FULL_AND_PIECEWISE if in_pieces else CUDAGraphMode.FULL_DECODE_ONLY
        _change_mode(config, mode, "the ascend kernel is captured only for decoding")


def fit_block_size(config: VllmConfig) -> None:
    """Set the block size that our kernel reads in place.

    vllm-ascend 0.23 sets it only under prefix caching or chunked prefill.
    """
    cache, model = config.cache_config, config.model_config
    if model is None or model.is_hybrid or cache.user_specified_block_size:
        return
    if has_bidirectional_prompt(config) or any(
        each.kernel for each in forecast_of(config).selections.values()
    ):
        cache.block_size = BLOCK_SIZE


def _change_mode(config: VllmConfig, mode: CUDAGraphMode, reason: str) -> None:
    asked, config.compilation_config.cudagraph_mode = config.compilation_config.cudagraph_mode, mode
    logger.warning(
        "vllm-attn-plugin: changing cudagraph_mode from %s to %s, because %s.", asked.name, mode.name, reason
    )
