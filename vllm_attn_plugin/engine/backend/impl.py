"""The attention impl: it holds a layer's spec and route, and runs each step's lowering."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.audit.layer_arguments import built_spec
from vllm_attn_plugin.engine.backend.step import Step
from vllm_attn_plugin.engine.compat import layers_opt_out_of_spans
from vllm_attn_plugin.engine.layers import RoutedImpl
from vllm_attn_plugin.engine.limits import scratch_limits
from vllm_attn_plugin.engine.policy import KVCache
from vllm_attn_plugin.engine.selection.validation import check_encoder_layer
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.route import choose_route
from vllm_attn_plugin.kernels.shape import FP8_DTYPES, LayerShape, Scoring, dtype_name
from vllm_attn_plugin.models.spec import Direction, MaskRule, ScoreOptions


class PluginImpl(AttentionImpl[Step], RoutedImpl):
    kernel: ClassVar[Kernel]

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **other_options: Any,
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.logits_soft_cap = logits_soft_cap or None  # vLLM spells "no cap" as 0 too
        self.sinks = sinks
        device = torch.device(current_platform.device_type)
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=device)
        config = get_current_vllm_config_or_none()
        if config and attn_type == AttentionType.ENCODER_ONLY:
            check_encoder_layer(config)
        scores = ScoreOptions(self.scale, self.logits_soft_cap, sinks is not None, alibi_slopes is not None)
        heads = (num_heads, self.num_kv_heads, head_size)
        self.spec = built_spec(config, attn_type, sliding_window, scores, heads, kv_cache_dtype)
        building = config and state_of(config).building
        self._is_compared = bool(building and building.compared)
        self._mask = self._mask_for_steps()
        self._writes_cache = self.spec.cached and kv_sharing_target_layer_name is None
        self._refuse_unknown(other_options)
        # Route for the most that any step can ask, so that a fallback is reported before serving.
        shape = self.spec.shape(self.kernel, device)
        self.route = choose_route(self.kernel, shape, self.spec.features, settings.strict())

    def run_self_check(self, layer: Any, config: VllmConfig, block_size: int, device: torch.device) -> None:
        """Complete the spec with what only the layer and its cache know, and run the self-check."""
        clamps = getattr(layer, "mm_prefix_clamp_sliding_window", self.spec.mask.clamp_spans)
        spans = self.spec.mask.spans or getattr(layer, "doc_range_segments", False)
        if layers_opt_out_of_spans():  # a model can change that after the layer is built
            spans = spans and getattr(layer, "use_mm_prefix", True)
        # The slopes were made in the weights' pool, which a level-2 sleep discards.
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.clone()
        self.spec = replace(
            self.spec,
            mask=replace(self.spec.mask, spans=spans, clamp_spans=clamps),
            value_size=getattr(layer, "head_size_v", self.head_size),
            block_size=block_size if self.spec.cached else None,
        )
        self._mask = self._mask_for_steps()
        shape = self.spec.shape(self.kernel, device)

        def caches(blocks: int) -> tuple[torch.Tensor, torch.Tensor]:
            stored = replace(shape, kv_dtype=torch.uint8) if shape.kv_dtype in FP8_DTYPES else shape
            return self.split_cache(state_of(config).policy.scratch_cache(config, stored, blocks))

        limits = scratch_limits(config, shape)
        self.route = state_of(config).self_check.route(
            self.kernel, self.spec, device, self.route.strict, caches, limits, self.scoring(layer)
        )
        self.self_checked = settings.self_check()

    def _mask_for_steps(self) -> MaskRule:
        """The mask rule for steps. A causal layer follows each step's flag, unless it has a reference."""
        mask = self.spec.mask
        follows_flag = mask.direction is Direction.CAUSAL and not self._is_compared
        return replace(mask, direction=Direction.BY_STEP) if follows_flag else mask

    def _refuse_unknown(self, other_options: dict[str, Any]) -> None:
        window, dtype = self.spec.mask.window, self.spec.dtype
        refused = [f"{name}={value!r}" for name, value in other_options.items() if value is not None]
        if self.attn_type == AttentionType.ENCODER_DECODER and window is not None:
            refused.append("a sliding window on cross attention")
        if window is not None and window < 1:
            refused.append(f"a sliding window of {window}")
        if self.spec.kv_dtype not in (dtype, *FP8_DTYPES):
            refused.append(f"a {self.kv_cache_dtype} cache for a {dtype_name(dtype)} model")
        for name, values in (("sinks", self.sinks), ("alibi_slopes", self.alibi_slopes)):
            if values is not None and values.shape != (self.num_heads,):
                refused.append(f"{name} of shape {list(values.shape)} for {self.num_heads} heads")
        if refused:
            raise NotImplementedError(
                f"vllm-attn-plugin cannot honour {' or '.join(refused)}. Leave that out, or set "
                f"{settings.BACKEND_VARIABLE}=off to use the engine's own backend."
            )

    def scoring(self, layer: Any) -> Scoring:
        scales: tuple = ()
        if self.spec.kv_dtype in FP8_DTYPES:
            scales = (layer._k_scale_float, layer._v_scale_float, (layer._k_scale, layer._v_scale))
        return Scoring(self.scale, self.logits_soft_cap, self.sinks, self.alibi_slopes, *scales)

    def split_cache(self, kv_cache: KVCache) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the keys and values, each `[blocks, block_size, kv_heads, head_size]`."""
        if isinstance(kv_cache, torch.Tensor) and kv_cache.dim() == 4:
            kv_cache = kv_cache.transpose(1, 2).tensor_split([self.head_size], -1)
        key, value = kv_cache[0], kv_cache[1]
        if key.dtype == torch.uint8:  # how vLLM stores fp8
            return key.view(self.spec.kv_dtype), value.view(self.spec.kv_dtype)
        return key, value

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: KVCache,
        slot_mapping: torch.Tensor,
    ) -> None:
        # While vLLM profiles memory, the cache is still empty.
        if self._writes_cache and len(kv_cache) and (count := min(len(key), len(slot_mapping))):
            caches = self.split_cache(kv_cache)
            self.route.cache_writer.write_cache(
                CacheWrite(key[:count], value[:count], *caches, slot_mapping[:count], self.scoring(layer))
            )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: KVCache,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError(
                "vllm-attn-plugin does not quantise its output. Turn off fuse_attn_quant."
            )
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        if self.spec.cached:
            key, value = self.split_cache(kv_cache)
        scoring, rows = self.scoring(layer), attn_metadata.batch.num_rows
        shape = LayerShape.of(query, key, value, scoring)
        lowering = attn_metadata.lowering(self._mask, shape, self.route, _steps_of_this_pass())
        result = output
        if attn_metadata.batch.query_lens_vary:  # only the device knows where the padding starts
            output.zero_()
        if rows < len(query):  # the rest is padding
            output[rows:].zero_()
            query, result = query[:rows], output[:rows]
            if not self.spec.cached:
                key, value = key[:rows], value[:rows]
        lowering.run(Operands(query, key, value, result, scoring))
        return output


def _steps_of_this_pass() -> Iterator[Step]:
    if is_forward_context_available() and isinstance(by_layer := get_forward_context().attn_metadata, dict):
        yield from (each for each in by_layer.values() if isinstance(each, Step))
