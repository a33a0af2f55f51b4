"""What `auto` means on an Intel GPU, and what cannot run there."""

from collections.abc import Iterator

import torch
from vllm import envs
from vllm.config import VllmConfig

from vllm_attn_plugin.engine.model_rules import is_encoder, layer_kinds
from vllm_attn_plugin.engine.policy import Policy
from vllm_attn_plugin.engine.treatment import Treatment
from vllm_attn_plugin.kernels.route import Choice, fallbacks, get_kernel
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.patching.registry import install, patches_in
from vllm_attn_plugin.platforms.xpu.stock import flash_fault, forced_off_flash, shortcoming

_DEVICE = torch.device("xpu")


class XpuPolicy(Policy):
    def install_patches(self) -> None:
        install(*patches_in(f"{__package__}.patches"))

    def choose(self, config: VllmConfig) -> Choice:
        from vllm_attn_plugin.engine.backend import PluginBackend

        if getattr(envs, "VLLM_BATCH_INVARIANT", False):
            return Choice(None, "only vLLM's Triton backend is batch invariant")
        if (cache_dtype := config.cache_config.cache_dtype) not in PluginBackend.supported_kv_cache_dtypes:
            return Choice(None, f"only vLLM's backends read a {cache_dtype} cache")
        xpu = get_kernel("xpu")
        layers = [(kind.spec.shape(xpu, _DEVICE), kind.spec.features) for kind in layer_kinds(config)]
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

    def treat(self, config: VllmConfig, spec: LayerSpec, drafter: bool = False) -> Treatment:
        return Treatment(*self.choose(config))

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
        for fault in filter(None, (flash_fault(kind.spec.features) for kind in kinds)):
            yield ValueError(
                f"--attention-backend FLASH_ATTN {fault} on XPU, so it cannot serve this model. "
                "Leave the flag out."
            )
