"""The metadata builder, shared by all kernels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from vllm_attn_plugin.engine import lifecycle
from vllm_attn_plugin.engine.backend.impl import PluginImpl
from vllm_attn_plugin.engine.backend.step import Step
from vllm_attn_plugin.engine.compat import with_cross_bounds
from vllm_attn_plugin.engine.unknown_options import STEP_FIELDS, refuse_fields
from vllm_attn_plugin.kernels.base import Kernel


class PluginMetadataBuilder(AttentionMetadataBuilder[Step]):
    known_fields = STEP_FIELDS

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
        # Self-check here: every runner makes its builders once the cache's layout is known, and before it
        # serves.
        layers = _our_layers(vllm_config, layer_names)
        lifecycle.cache_laid_out(vllm_config, layers, kv_cache_spec.block_size, device)
        # This lets a drafter put all its steps in one graph. It is off with prompt lengths, which only
        # `build` refreshes.
        self.supports_draft_decode_metadata_update = self._prompt_lens is None and all(
            kernel.replays_any_lengths for kernel in _kernels(layers)
        )

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        names = vllm_config.compilation_config.static_forward_context
        layers = _our_layers(vllm_config, names)
        if not all(kernel.replays_in_graphs for kernel in _kernels(layers)):
            return AttentionCGSupport.NEVER
        # A graph is captured without spans, so it must never replay two tokens of one prompt. The V2 runner
        # keeps such steps out of its uniform graphs. The V1 runner goes by the batch's shape alone.
        if any(layer.impl.spec.mask.spans for layer in layers):
            if getattr(vllm_config, "use_v2_model_runner", True):
                return AttentionCGSupport.UNIFORM_BATCH
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        follows = all(kernel.replays_any_lengths for kernel in _kernels(layers))
        if follows and _graphs_hold_prompts(vllm_config) and all(layer.impl.spec.cached for layer in layers):
            return AttentionCGSupport.ALWAYS
        return AttentionCGSupport.UNIFORM_BATCH

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Step:
        # Check again: the V1 runner chooses its graph mode before the self-check can change a route.
        config = self.vllm_config
        unfit = self.get_cudagraph_support(config, self.kv_cache_spec) == AttentionCGSupport.NEVER
        if unfit and config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            raise RuntimeError(
                "This model's attention runs on a kernel that cannot be captured in a graph. "
                "Set cudagraph_mode to PIECEWISE, or pass --enforce-eager."
            )
        step = self.build(0, common_attn_metadata)
        if _graphs_hold_prompts(config):
            step.batch = replace(step.batch, query_lens_vary=True)
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """Nothing to update: a step reads the drafter's buffers in place."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        refuse_fields(common_attn_metadata, self.known_fields)
        common, prompt_lens = with_cross_bounds(common_attn_metadata), None
        if self._prompt_lens is not None:
            prompt_lens = self._prompt_lens[: common.num_reqs]
            if common.rswa_prefix_lens is not None:  # the dummy batch of a graph's capture has none
                prompt_lens.copy_(common.rswa_prefix_lens[: common.num_reqs], non_blocking=True)
        return Step.of(common, self._bounds_are_exact, prompt_lens)


def _graphs_hold_prompts(config: VllmConfig) -> bool:
    return config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL


def _kernels(layers: list[Any]) -> set[Kernel]:
    """Each kernel that these layers may run on. After a fallback, simple steps still use `route.asked`."""
    return {kernel for layer in layers for kernel in (layer.impl.route.asked, layer.impl.route.kernel)}


def _our_layers(config: VllmConfig, names: Iterable[str]) -> list[Any]:
    layers = map(config.compilation_config.static_forward_context.get, names)
    return [layer for layer in layers if isinstance(getattr(layer, "impl", None), PluginImpl)]
