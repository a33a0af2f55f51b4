"""Our backends for vLLM's `MLAAttention`. Every row takes the folded form, in prompts too."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionType,
    MLAAttentionImpl,
    MultipleOf,
)

from vllm_attn_plugin.engine.backend_names import backend_name
from vllm_attn_plugin.engine.unknown_options import STEP_FIELDS, refuse_fields
from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, Paged, slots_of
from vllm_attn_plugin.kernels.latent.formats import write_vectors
from vllm_attn_plugin.kernels.latent.kernels import latent_kernel
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES

_CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla"]
# The options of an impl that vLLM's own layer has already acted on, or that only tune its other backends.
_SETTLED = (
    *("num_kv_heads", "kv_sharing_target_layer_name", "q_lora_rank", "kv_b_proj", "indexer"),
    *("qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim", "index_group_builder"),
)


@dataclass
class LatentStep:
    """`lengths` is one more than each row's position, and 0 for a graph's padding."""

    num_actual_tokens: int
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    sequences: torch.Tensor
    lengths: torch.Tensor
    # vLLM hands all the rows that it counts as decodes to `forward_mqa`.
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int = 0
    decode: bool = True
    prefill: None = None


class LatentBuilder(AttentionMetadataBuilder[LatentStep]):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        most = max(vllm_config.scheduler_config.max_num_batched_tokens, padded)
        # A graph reads these in place.
        self._sequences, self._lengths = torch.zeros(2, most, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> LatentStep:
        common, count = common_attn_metadata, common_attn_metadata.num_actual_tokens
        refuse_fields(common, STEP_FIELDS)
        if common.causal is not True:
            raise NotImplementedError("The plugin's latent backend serves only causal steps.")
        ends = common.query_start_loc[1 : common.num_reqs + 1]
        rows = torch.arange(count, dtype=ends.dtype, device=ends.device)
        sequences = torch.searchsorted(ends, rows, right=True).clamp(max=common.num_reqs - 1)
        lengths = (common.seq_lens[sequences] - ends[sequences] + rows + 1).where(rows < ends[-1], 0)
        self._sequences[:count], self._lengths[:count], self._lengths[count:] = (
            sequences,
            lengths.clamp(min=0),
            0,
        )
        tensors = (
            common.block_table_tensor,
            common.slot_mapping,
            self._sequences[:count],
            self._lengths[:count],
        )
        return LatentStep(count, *tensors, common.num_reqs, count)


class ReplayableBuilder(LatentBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH


class LatentImpl(MLAAttentionImpl):
    kernel_name: ClassVar[str]
    supports_dense_mha_prefill = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_lora_rank: int,
        kv_cache_dtype: str,
        attn_type: str,
        topk_indices_buffer: torch.Tensor | None = None,
        **options: Any,
    ) -> None:
        parallel = get_current_vllm_config().parallel_config
        unserved = [name for name, value in options.items() if name not in _SETTLED and value is not None]
        unserved += [f"a {kv_cache_dtype} cache"] * (kv_cache_dtype not in _CACHE_DTYPES)
        unserved += [f"{attn_type} attention"] * (attn_type != AttentionType.DECODER)
        if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
            unserved.append("context parallelism")
        if unserved:
            raise NotImplementedError(
                f"The plugin's latent backend does not serve {' or '.join(unserved)}. "
                "Leave that out, or serve this model on another platform."
            )
        self.num_heads, self.head_size, self.scale, self.kv_lora_rank = (
            num_heads,
            head_size,
            scale,
            kv_lora_rank,
        )
        self.kv_cache_dtype, self.topk_indices_buffer = kv_cache_dtype, topk_indices_buffer
        self.is_sparse, self.attend = topk_indices_buffer is not None, latent_kernel(self.kernel_name)

    def record_logical_topk_ready(self) -> None:
        """Nothing to record: the indexer and the kernel run on one stream."""

    def do_kv_cache_update(
        self,
        latents: torch.Tensor,
        rotated: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not cache.numel():
            return
        vectors = torch.cat([latents, rotated.flatten(1)], 1)
        if self._has_plain_fp8:
            cache, vectors = cache.view(torch.float8_e4m3fn), vectors.float() / k_scale
        write_vectors(cache, slots.flatten()[: len(vectors)], vectors)

    def forward_mqa(
        self, query: Any, cache: torch.Tensor, step: LatentStep, layer: Any
    ) -> tuple[torch.Tensor, None]:
        source: Any = Paged(cache, step.block_table, step.lengths, step.sequences)
        if self.topk_indices_buffer is not None:
            chosen = self.topk_indices_buffer[: len(step.lengths)]
            chosen = chosen.where(chosen < step.lengths[:, None], -1)
            source = Listed(cache, slots_of(chosen, step.block_table[step.sequences], cache.shape[1]))
        cache_scale = layer._k_scale_float if self._has_plain_fp8 else 1.0
        return self.attend(
            LatentCall(query, (source,), self.scale, self.kv_lora_rank, None, cache_scale)
        ), None

    @property
    def _has_plain_fp8(self) -> bool:
        return self.kv_cache_dtype in ("fp8", "fp8_e4m3")


class LatentBackend(AttentionBackend):
    impl_class: ClassVar[type[LatentImpl]]
    builder_class: ClassVar[type[LatentBuilder]] = LatentBuilder
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = _CACHE_DTYPES

    @classmethod
    def get_name(cls) -> str:
        return f"{backend_name(cls.impl_class.kernel_name)}_MLA"

    @classmethod
    def get_impl_cls(cls) -> type[LatentImpl]:
        return cls.impl_class

    @classmethod
    def get_builder_cls(cls) -> type[LatentBuilder]:
        return cls.builder_class

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def is_mla(cls) -> bool:
        return True


class TorchLatentImpl(LatentImpl):
    kernel_name = "torch"


class TorchLatentBackend(LatentBackend):
    impl_class = TorchLatentImpl


class TritonLatentImpl(LatentImpl):
    kernel_name = "triton"


class TritonLatentBackend(LatentBackend):
    impl_class, builder_class = TritonLatentImpl, ReplayableBuilder


class NoPrefill:
    """Stands for the backend of unfolded prompts, which `MLAAttention` insists on building."""

    def __init__(self, **options: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "NONE"
