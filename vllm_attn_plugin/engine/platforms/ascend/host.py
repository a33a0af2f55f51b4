"""What `auto` means under vllm-ascend, and what cannot run there."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl

from vllm_attn_plugin.engine.choice import choose
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.names import kernel_of
from vllm_attn_plugin.engine.platforms.ascend import bridges, stock
from vllm_attn_plugin.engine.platforms.host import Choice, Host
from vllm_attn_plugin.patches.wrapping import wrap


class AscendHost(Host):
    def attach(self) -> None:
        wrap(type(current_platform), "check_and_update_config", _check_config, ["vllm_config"])
        bridges.attach()

    def choose(self, config: VllmConfig) -> Choice:
        if (reason := stock.shortcoming(config)) is None:
            return Choice(None, "vllm-ascend serves this model as well as the plugin could")
        if stock.is_310p():
            return Choice(None, "the plugin does not run on the Ascend 310P")
        if options := [*stock.stock_only_options(config), *stock.context_parallel_options(config)]:
            return Choice(None, f"only vllm-ascend's backend supports {' and '.join(options)}")
        return Choice("ascend", reason)

    def problems(self, config: VllmConfig, choice: Choice) -> Iterator[Exception]:
        if choice.kernel is None:
            if reason := stock.shortcoming(config):
                cure = "Serve it on an A2 or A3 chip" if stock.is_310p() else "Leave that out"
                yield NotImplementedError(
                    f"This model needs vllm-attn-plugin's attention, because {reason}. "
                    f"But it would run on vllm-ascend's, because {choice.reason}. "
                    f"{cure}, or {stock.ACCEPT_STOCK}."
                )
        elif _has_dense_layers(config):
            if stock.is_310p():
                yield NotImplementedError(
                    f"The {choice.kernel} kernel does not run on the Ascend 310P, whose KV cache only "
                    f"vllm-ascend can read. Serve the model on an A2 or A3 chip, or {stock.ACCEPT_STOCK}."
                )
            for option in stock.stock_only_options(config):  # the common checks cover context parallelism
                yield NotImplementedError(
                    f"On Ascend, the {choice.kernel} kernel does not support {option}. "
                    "Leave that out, or name no kernel, so that vllm-ascend keeps the models it serves well."
                )

    def adapt(self, backend: Any) -> Any:
        from vllm_attn_plugin.engine.platforms.ascend.backend import adapted

        return adapted(backend)

    def scratch_cache(
        self,
        config: VllmConfig,
        impl: AttentionImpl,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[torch.Tensor, ...]:
        """Each page holds a block of keys, then that block's values."""
        shape = (blocks, 2, block_size, impl.num_kv_heads, impl.head_size)
        return torch.zeros(shape, dtype=dtype, device=device).unbind(1)


def _has_dense_layers(config: VllmConfig) -> bool:
    """An MLA model's drafter can be dense."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return bool(layer_kinds(config) or (draft and not draft.use_mla))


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
