"""The attention impl, shared by all kernels: a layer's options in, its step's plan run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.step import LayerRule, Step
from vllm_attn_plugin.engine.validation import check_encoder_layer
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.layer import FP8_DTYPES, Layer, Scoring, dtype_name
from vllm_attn_plugin.kernels.selection import cache_writer, route
from vllm_attn_plugin.kernels.self_check import self_check
from vllm_attn_plugin.visibility.features import Feature, Features

# vLLM's `[blocks, kv_heads, block_size, 2 * head_size]`, or vllm-ascend's keys and values apart.
KVCache = torch.Tensor | tuple[torch.Tensor, ...] | list[torch.Tensor]


class PluginImpl(AttentionImpl[Step]):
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
        self._strict = settings.strict()
        self._cached = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)
        self._writes_cache = self._cached and kv_sharing_target_layer_name is None

        config = get_current_vllm_config_or_none()
        model = config and config.model_config
        if config and attn_type == AttentionType.ENCODER_ONLY:
            check_encoder_layer(config)
        decoder = attn_type == AttentionType.DECODER
        rswa_window = model.rswa_window if model and decoder else None
        self.rule = LayerRule(decoder, rswa_window or sliding_window, keeps_prompt=rswa_window is not None)
        diffusion = bool(decoder and model and model.is_diffusion)
        self.expects_spans = bool(decoder and model and model.is_mm_prefix_lm and not diffusion)
        # vLLM builds each model, a drafter too, under its own dtype. Other callers leave torch's default.
        dtype = torch.get_default_dtype()
        if model and dtype == torch.float32:
            dtype = model.dtype
        self._kv_dtype = _cache_dtype(kv_cache_dtype, dtype) if self._cached else dtype
        self._refuse_unknown(other_options, dtype)

        block_size = self.kernel.preferred_block_size
        if config and config.cache_config.user_specified_block_size:
            block_size = config.cache_config.block_size
        self.layer = Layer(
            device,
            dtype,
            self._kv_dtype,
            num_heads,
            self.num_kv_heads,
            head_size,
            block_size if self._cached else None,
            self.scoring(None).features(self._kv_dtype),
        )
        non_causal = bool(config and config.attention_config.use_non_causal)  # as DFlash's decoder layers do
        # Routing the most that any step can ask brings a fallback's warning, or its error, before serving.
        self.features = self.layer.features | self._rule_features(diffusion, non_causal)
        self._route()

    def _route(self) -> None:
        self.routed_kernel = route(self.kernel, self.layer, self.features, self._strict)
        self._cache_writer = cache_writer(self.kernel, self.layer)

    def check(
        self, layer: Any, block_size: int, device: torch.device, allocate: Callable[..., KVCache]
    ) -> None:
        """Run the self-check, now that the cache's shape is settled. `allocate` makes a scratch cache."""
        # vLLM tells the layer of this option, but not its impl.
        if (value_size := getattr(layer, "head_size_v", self.head_size)) != self.head_size:
            raise _refusal([f"a value head size of {value_size} beside keys of {self.head_size}"])
        self.layer = replace(self.layer, device=device, block_size=block_size if self._cached else None)
        stored = torch.uint8 if self._kv_dtype in FP8_DTYPES else self._kv_dtype

        def caches(blocks: int) -> tuple[torch.Tensor, torch.Tensor]:
            return self.split_cache(allocate(self, blocks, block_size, stored, device))

        self_check(
            self.kernel,
            self.layer,
            self.features,
            window=self.rule.window,
            strict=self._strict,
            caches=caches,
        )
        self._route()

    def _refuse_unknown(self, other_options: dict[str, Any], dtype: torch.dtype) -> None:
        refused = [f"{name}={value!r}" for name, value in other_options.items() if value is not None]
        if self.attn_type == AttentionType.ENCODER_DECODER and self.rule.window is not None:
            refused.append("a sliding window on cross attention")
        if self.rule.window is not None and self.rule.window < 1:
            refused.append(f"a sliding window of {self.rule.window}")
        if self._kv_dtype not in (dtype, *FP8_DTYPES):
            refused.append(f"a {self.kv_cache_dtype} cache for a {dtype_name(dtype)} model")
        for name, values in (("sinks", self.sinks), ("alibi_slopes", self.alibi_slopes)):
            if values is not None and values.shape != (self.num_heads,):
                refused.append(f"{name} of shape {list(values.shape)} for {self.num_heads} heads")
        if refused:
            raise _refusal(refused)

    def _rule_features(self, diffusion: bool, non_causal: bool) -> Features:
        used = {
            Feature.CAUSAL: self.rule.decoder,
            Feature.BIDIRECTIONAL: diffusion or non_causal or not self.rule.decoder,
            Feature.DEVICE_FLAGS: diffusion,
            Feature.WINDOW: self.rule.window is not None,
            Feature.SPANS: self.expects_spans,
            Feature.PREFIX: self.rule.keeps_prompt,
        }
        return frozenset(feature for feature, is_used in used.items() if is_used)

    def scoring(self, layer: Any) -> Scoring:
        scales: tuple = ()
        if layer is not None and self._kv_dtype in FP8_DTYPES:
            scales = (layer._k_scale_float, layer._v_scale_float, (layer._k_scale, layer._v_scale))
        return Scoring(self.scale, self.logits_soft_cap, self.sinks, self.alibi_slopes, *scales)

    def split_cache(self, kv_cache: KVCache) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the keys and values, each `[blocks, block_size, kv_heads, head_size]`."""
        if isinstance(kv_cache, torch.Tensor) and kv_cache.dim() == 4:
            kv_cache = kv_cache.transpose(1, 2).split(self.head_size, -1)
        key, value = kv_cache[0], kv_cache[1]
        if key.dtype == torch.uint8:  # how vLLM stores fp8
            return key.view(self._kv_dtype), value.view(self._kv_dtype)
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
            self._cache_writer.write_cache(
                key[:count], value[:count], *caches, slot_mapping[:count], self.scoring(layer)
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
        if self._cached:
            key, value = self.split_cache(kv_cache)
        rule, scoring = self.rule, self.scoring(layer)
        if getattr(layer, "mm_prefix_clamp_sliding_window", False):
            rule = rule._replace(clamp_spans=True)
        plan, rows = attn_metadata.plan(rule, Layer.of(query, key, scoring), self.kernel, self._strict)
        result = output
        if rows < len(query):  # the rest is padding
            output[rows:].zero_()
            query, result = query[:rows], output[:rows]
            if not self._cached:
                key, value = key[:rows], value[:rows]
        plan.run(query, key, value, result, scoring)
        return output


def _refusal(options: list[str]) -> NotImplementedError:
    return NotImplementedError(
        f"vllm-attn-plugin cannot honour {' or '.join(options)}. Leave that out, or set "
        f"{settings.BACKEND_VARIABLE}=off to use the engine's own backend."
    )


def _cache_dtype(kv_cache_dtype: str, model_dtype: torch.dtype) -> torch.dtype:
    if kv_cache_dtype == "auto":
        return model_dtype
    if kv_cache_dtype in ("fp8", "fp8_e4m3"):
        return current_platform.fp8_dtype()
    known = {"fp8_e5m2": torch.float8_e5m2, "float16": torch.float16, "bfloat16": torch.bfloat16}
    if kv_cache_dtype not in known:
        raise NotImplementedError(f"vllm-attn-plugin has no {kv_cache_dtype} cache. Use auto or fp8.")
    return known[kv_cache_dtype]
