"""What vllm-ascend's allocator, runner and connectors ask of a backend, beyond what vLLM's do."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_attn_plugin.engine.backend import PluginBackend
from vllm_attn_plugin.engine.builder import PluginMetadataBuilder
from vllm_attn_plugin.engine.impl import PluginImpl
from vllm_attn_plugin.engine.policy import KVCache
from vllm_attn_plugin.engine.step import Step
from vllm_attn_plugin.kernels.ascend.limits import BLOCK_SIZE
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.platforms.ascend import step_fields
from vllm_attn_plugin.platforms.ascend.stock import ACCEPT_STOCK


class NpuImpl(PluginImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        # Layerwise connectors wait for two signals: to send this layer's cache, and to load the next one's.
        self._notify_written: Callable[[], None] = lambda: None
        self._transfer_window: Callable[[], AbstractContextManager] = nullcontext
        if config is not None and config.kv_transfer_config is not None:
            from vllm_ascend.attention.attention_v1 import attention_transfer_window, notify_kv_cache_written

            self._notify_written, self._transfer_window = notify_kv_cache_written, attention_transfer_window

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: KVCache,
        attn_metadata: Step | None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        if attn_metadata is not None and key is not None and self._writes_cache:
            self.do_kv_cache_update(layer, key, value, kv_cache, attn_metadata.slot_mapping)
            self._notify_written()
        with nullcontext() if attn_metadata is None else self._transfer_window():
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs)


class NpuMetadataBuilder(PluginMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        step_fields.require(vllm_config.model_config)
        layers = vllm_config.compilation_config.static_forward_context
        for impl in (layers[name].impl for name in layer_names if name in layers):
            if not isinstance(impl, PluginImpl):  # a quantised checkpoint swaps the class as it loads
                raise NotImplementedError(
                    f"This checkpoint quantises its KV cache, which only vllm-ascend's {type(impl).__name__} "
                    f"reads. Use one that does not, or {ACCEPT_STOCK}."
                )
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common = copy(common_attn_metadata)  # other builders share it
        for name, value in step_fields.fields(self.vllm_config.model_config).items():
            setattr(common, name, value)
        # vllm-ascend pads with requests that own the padding tokens, and may have no keys or block-table row.
        starts = common.query_start_loc_cpu.numpy()[: common.num_reqs]
        common.num_reqs = int(starts.searchsorted(common.num_actual_tokens))
        common.slot_mapping = common.slot_mapping[: common.num_actual_tokens]
        return super().build(common_prefix_len, common, fast_build)


class NpuBackend(PluginBackend):
    builder_class = NpuMetadataBuilder
    # vllm-ascend's connectors expect the cache to be written inside the layer's forward.
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return 2, num_blocks, block_size, num_kv_heads, head_size

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        from vllm.v1.kv_cache_layout import KVCacheLayout  # vLLM 0.23 has none, and does not ask

        return (KVCacheLayout.LBNHC,)

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[Any]:
        """The runner then splits hybrid models' pages, which are too large to be read in place."""
        return [BLOCK_SIZE]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return BLOCK_SIZE


class AscendImpl(NpuImpl):
    kernel = get_kernel("ascend")


class AscendBackend(NpuBackend):
    impl_class = AscendImpl


class XpuImpl(NpuImpl):
    kernel = get_kernel("xpu")


class XpuBackend(NpuBackend):
    impl_class = XpuImpl


class TritonImpl(NpuImpl):
    kernel = get_kernel("triton")


class TritonBackend(NpuBackend):
    impl_class = TritonImpl


class TorchImpl(NpuImpl):
    kernel = get_kernel("torch")


class TorchBackend(NpuBackend):
    impl_class = TorchImpl
