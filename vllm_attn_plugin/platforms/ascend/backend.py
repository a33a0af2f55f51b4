"""Our backends on Ascend. They add what vllm-ascend's allocator, runner and connectors need."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

from vllm_attn_plugin.engine.backend.builder import PluginMetadataBuilder
from vllm_attn_plugin.engine.backend.classes import PluginBackend
from vllm_attn_plugin.engine.backend.impl import PluginImpl
from vllm_attn_plugin.engine.backend.step import Step
from vllm_attn_plugin.engine.policy import KVCache
from vllm_attn_plugin.kernels.ascend.contract import BLOCK_SIZE
from vllm_attn_plugin.kernels.ascend.graphs import rewrite_tilings
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.platforms.ascend import full_graphs, step_fields
from vllm_attn_plugin.platforms.ascend.step import AclGraph, NpuStep
from vllm_attn_plugin.platforms.ascend.stock import ACCEPT_STOCK

_STOCK_IMPL = "AscendAttentionBackendImpl"
# The fields that vllm-ascend 0.23 to 0.35 adds to vLLM's metadata. We read each, or it changes no dense
# layer's result.
_STEP_FIELDS = frozenset(
    """actual_seq_lengths_q attn_state context_parallel_metadata copy_sfa_draft_index copy_sfa_restore_tails
    decode_token_per_req draft_index graph_pad_size group_key_cache_idx group_key_idx group_len
    kvcomp_metadata num_computed_tokens_cpu num_input_tokens offload_dummy parallel_draft_num_reject_cpu
    parallel_draft_num_reject_event parallel_draft_num_reject_num_reqs parallel_draft_seq_lens_cpu
    pcp_cache_group_idx pcp_context positions_cpu prefill_context_parallel_metadata replay_start
    req_ids_tensor req_topk_buffer_active req_topk_buffer_slots req_topk_buffer_stable_prefixes seq_lens_cpu
    token_to_req""".split()  # noqa: SIM905
)


class NpuImpl(PluginImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        # Layerwise connectors wait for two signals: to send this layer's cache, and to load the next one's.
        self._notify_written: Callable[[], None] = lambda: None
        self._transfer_window: Callable[[], AbstractContextManager] = nullcontext
        if config is not None and config.kv_transfer_config is not None:
            stock = import_module("vllm_ascend.attention.attention_v1")
            self._notify_written = stock.notify_kv_cache_written
            self._transfer_window = getattr(stock, "attention_transfer_window", None) or partial(
                _after, stock.record_attention_compute_start
            )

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


@contextmanager
def _after(signal: Callable[[], None]) -> Iterator[None]:
    """Send `signal` on entry, and nothing on exit: vllm-ascend 0.23 signals only the start of attention."""
    signal()
    yield


class NpuMetadataBuilder(PluginMetadataBuilder):
    known_fields = PluginMetadataBuilder.known_fields | _STEP_FIELDS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        step_fields.require(vllm_config)
        layers = vllm_config.compilation_config.static_forward_context
        for impl in (layers[name].impl for name in layer_names if name in layers):
            if not isinstance(impl, PluginImpl):  # a quantised checkpoint swaps the class as it loads
                raise NotImplementedError(
                    f"This checkpoint quantises its KV cache, which only vllm-ascend's {type(impl).__name__} "
                    f"reads. Use one that does not, or {ACCEPT_STOCK}."
                )
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._graph = AclGraph(next(iter(layer_names), ""))
        self._host_lengths_are_exact = _has_exact_host_lengths(vllm_config)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        for impl in _impls(vllm_config):
            if not isinstance(impl, PluginImpl):
                continue
            if impl.route.failed or full_graphs.why_not(vllm_config, impl.kernel.name, impl.spec):
                return AttentionCGSupport.NEVER
        return AttentionCGSupport.UNIFORM_BATCH

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Step:
        step = super().build_for_cudagraph_capture(common_attn_metadata)
        assert isinstance(step, NpuStep)
        if self.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            step.graph = self._graph
        return step

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> NpuStep:
        common = copy(common_attn_metadata)  # other builders share it
        for name, value in step_fields.fields(self.vllm_config.model_config).items():
            setattr(common, name, value)
        # vllm-ascend pads with requests that own the padding tokens, and may have no keys or block-table row.
        starts = common.query_start_loc_cpu.numpy()[: common.num_reqs]
        common.num_reqs = int(starts.searchsorted(common.num_actual_tokens))
        common.slot_mapping = common.slot_mapping[: common.num_actual_tokens]
        exact = common.seq_lens_cpu if self._host_lengths_are_exact else None
        if exact is not None:
            common.seq_lens_cpu_upper_bound = exact
        fields = vars(super().build(common_prefix_len, common, fast_build))
        step = NpuStep(**fields, decode_rows=1 + self.vllm_config.num_speculative_tokens)
        if exact is not None:
            step.batch = replace(step.batch, bounds_are_exact=True)
        rewrite_tilings(self._graph.tilings, step.batch)
        return step


def _impls(config: VllmConfig) -> list[Any]:
    layers = config.compilation_config.static_forward_context.values()
    return [layer.impl for layer in layers if hasattr(layer, "impl")]


def _has_exact_host_lengths(config: VllmConfig) -> bool:
    """Whether the runner takes rejected drafts off `seq_lens_cpu`, which spares us a wait for the device.

    It does so for its plain backend. It may not if the model has other backends, which read the device's
    lengths.
    """
    model = config.model_config
    if not config.num_speculative_tokens or model.is_hybrid or model.is_encoder_decoder:
        return False
    return all(isinstance(impl, PluginImpl) or type(impl).__name__ == _STOCK_IMPL for impl in _impls(config))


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
        """One size, so that the runner splits hybrid models' pages, which are too large to read in place."""
        return [BLOCK_SIZE]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return BLOCK_SIZE


class NpuAscendImpl(NpuImpl):
    kernel = get_kernel("ascend")


class NpuAscendBackend(NpuBackend):
    impl_class = NpuAscendImpl


class NpuXpuImpl(NpuImpl):
    kernel = get_kernel("xpu")


class NpuXpuBackend(NpuBackend):
    impl_class = NpuXpuImpl


class NpuTritonImpl(NpuImpl):
    kernel = get_kernel("triton")


class NpuTritonBackend(NpuBackend):
    impl_class = NpuTritonImpl


class NpuTorchImpl(NpuImpl):
    kernel = get_kernel("torch")


class NpuTorchBackend(NpuBackend):
    impl_class = NpuTorchImpl
