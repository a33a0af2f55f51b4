"""The metadata builder, shared by all kernels."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from vllm_attn_plugin.engine.impl import PluginImpl
from vllm_attn_plugin.engine.step import Step


class PluginMetadataBuilder(AttentionMetadataBuilder[Step]):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._bounds_are_exact = vllm_config.num_speculative_tokens == 0
        self._prompt_lens: torch.Tensor | None = None
        if vllm_config.model_config is not None and vllm_config.model_config.rswa_window is not None:
            # The engine's tensor is new on every step, and a graph needs one that stays in place.
            most = vllm_config.scheduler_config.max_num_seqs
            self._prompt_lens = torch.zeros(most, dtype=torch.int32, device=device)
        # Every runner makes its builders once the cache's layout is known, and before it serves.
        for layer in _our_layers(vllm_config, layer_names):
            layer.impl.settle(layer, vllm_config, kv_cache_spec.block_size, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        names = vllm_config.compilation_config.static_forward_context
        impls = [layer.impl for layer in _our_layers(vllm_config, names)]
        if not all(
            impl.route.asked.replays_in_graphs and impl.route.kernel.replays_in_graphs for impl in impls
        ):
            return AttentionCGSupport.NEVER
        # Spans are fixed when a graph is captured. A one-token query is never inside one that matters.
        if any(impl.spec.mask.spans for impl in impls):
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.UNIFORM_BATCH

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Step:
        # The V1 runner chooses its graph mode before the self-check can change a route.
        config = self.vllm_config
        unfit = self.get_cudagraph_support(config, self.kv_cache_spec) == AttentionCGSupport.NEVER
        if unfit and config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            raise RuntimeError(
                "This model's attention runs on a kernel that cannot be captured in a graph. "
                "Set cudagraph_mode to PIECEWISE, or pass --enforce-eager."
            )
        return self.build(0, common_attn_metadata)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common, prompt_lens = common_attn_metadata, None
        if self._prompt_lens is not None:
            prompt_lens = self._prompt_lens[: common.num_reqs]
            if common.rswa_prefix_lens is not None:  # the dummy batch of a graph's capture has none
                prompt_lens.copy_(common.rswa_prefix_lens[: common.num_reqs], non_blocking=True)
        return Step.of(common, self._bounds_are_exact, prompt_lens)


def _our_layers(config: VllmConfig, names: Iterable[str]) -> list[Any]:
    layers = map(config.compilation_config.static_forward_context.get, names)
    return [layer for layer in layers if isinstance(getattr(layer, "impl", None), PluginImpl)]
