"""What `auto` means on an Intel GPU, and what cannot run there."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig

from vllm_attn_plugin.engine.model_rules import is_encoder, layer_kinds
from vllm_attn_plugin.engine.platforms.host import Choice, Host
from vllm_attn_plugin.engine.platforms.xpu.stock import flash_fault, forced_off_flash, shortcoming
from vllm_attn_plugin.kernels.selection import fallbacks, get_kernel
from vllm_attn_plugin.kernels.xpu.operators import check_addressable
from vllm_attn_plugin.patches.wrapping import wrap

_DEVICE = torch.device("xpu")


class XpuHost(Host):
    def attach(self) -> None:
        from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

        wrap(AttentionLayerBase, "bind_kv_cache", _bind_checked, ["kv_cache"])

    def choose(self, config: VllmConfig) -> Choice:
        from vllm_attn_plugin.engine.backend import PluginBackend

        if getattr(envs, "VLLM_BATCH_INVARIANT", False):
            return Choice(None, "only vLLM's Triton backend is batch invariant")
        if (cache_dtype := config.cache_config.cache_dtype) not in PluginBackend.supported_kv_cache_dtypes:
            return Choice(None, f"only vLLM's backends read a {cache_dtype} cache")
        xpu = get_kernel("xpu")
        layers = [(kind.layer(config, xpu, _DEVICE), kind.features) for kind in layer_kinds(config)]
        reason = next(filter(None, (shortcoming(*layer) for layer in layers)), None)
        if (reason := reason or forced_off_flash(layer for layer, _ in layers)) is None:
            return Choice(None, "it serves this model as well as the plugin could")
        # One layer on the fused kernel is worth it: the others fall back one by one.
        refusals = [xpu.unavailable(_DEVICE) or xpu.refusal(*layer) for layer in layers]
        if not all(refusals):
            return Choice(xpu.name, reason)
        return Choice(
            next(fallbacks(xpu, _DEVICE)).name, f"{reason}, and the xpu kernel cannot help: {refusals[0]}"
        )

    def problems(self, config: VllmConfig, choice: Choice) -> Iterator[Exception]:
        """Of vLLM's own backends, which its XPU platform never validates. The common checks cover ours."""
        if choice.kernel is not None or not (kinds := layer_kinds(config)):
            return
        selected, size = config.attention_config.backend, config.parallel_config.prefill_context_parallel_size
        if size > 1 and not is_encoder(config.model_config):
            yield NotImplementedError(
                f"prefill_context_parallel_size={size} is not supported by any dense attention backend "
                "on XPU. Set it to 1, and use tensor parallelism instead."
            )
        # For float32, vLLM swaps in its Triton backend.
        if selected is None or selected.name != "FLASH_ATTN" or config.model_config.dtype == torch.float32:
            return
        for fault in filter(None, (flash_fault(kind.features) for kind in kinds)):
            yield ValueError(
                f"--attention-backend FLASH_ATTN {fault} on XPU, so it cannot serve this model. "
                "Leave the flag out."
            )


def _bind_checked(bind: Callable[..., None], layer: Any, kv_cache: torch.Tensor) -> None:
    """An eager engine has no warm-up, and would otherwise learn of a bad cache from its first request."""
    impl: Any = getattr(layer, "impl", None)
    if getattr(impl, "routed_kernel", None) is get_kernel("xpu"):
        check_addressable(*impl.split_cache(kv_cache))
    bind(layer, kv_cache)
