"""What `auto` means under vllm-ascend, and what cannot run there."""

from collections.abc import Iterator
from math import prod

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.policy import KVCache, Policy
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.kernels.route import Choice
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.patching.registry import install, patches_in
from vllm_attn_plugin.platforms.ascend import stock


class AscendPolicy(Policy):
    backends = f"{__package__}.backend"

    def install_patches(self) -> None:
        install(*patches_in(f"{__package__}.patches"))

    def choose(self, config: VllmConfig) -> Choice:
        if (reason := stock.shortcoming(config)) is None:
            return Choice(None, "vllm-ascend serves this model as well as the plugin could")
        if stock.is_310p():
            return Choice(None, "the plugin does not run on the Ascend 310P")
        if options := [*stock.stock_only_options(config), *stock.context_parallel_options(config)]:
            return Choice(None, f"only vllm-ascend's backend supports {' and '.join(options)}")
        return Choice("ascend", reason)

    def treat(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Treatment:
        return Treatment(*self.choose(config))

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

    def scratch_cache(self, config: VllmConfig, shape: LayerShape, blocks: int) -> KVCache:
        """Each page holds a block of keys, then that block's values."""
        rows = (shape.block_size or 0, shape.num_kv_heads)
        sizes = [prod(rows) * size for size in (shape.head_size, shape.value_size)]
        pages = torch.zeros(blocks, sum(sizes), dtype=shape.kv_dtype, device=shape.device)
        return tuple(part.unflatten(1, (*rows, -1)) for part in pages.split(sizes, 1))


def _has_dense_layers(config: VllmConfig) -> bool:
    """An MLA model's drafter can be dense."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return bool(layer_kinds(config) or (draft and not draft.use_mla))
