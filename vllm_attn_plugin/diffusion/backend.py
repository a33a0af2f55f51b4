"""vllm-omni's view of our kernels. It extends the flash backend, whose slot and paged forward it keeps."""

import os
from typing import Any

import torch
from torch.nn.functional import pad
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl
from vllm_omni.diffusion.config import get_current_diffusion_config_or_none
from vllm_omni.diffusion.diffusion_kv.config import DiffusionKVCacheMode

from vllm_attn_plugin import settings
from vllm_attn_plugin.diffusion import choice
from vllm_attn_plugin.diffusion.attention import diffusion_attention
from vllm_attn_plugin.diffusion.custom_op import traceable_attention
from vllm_attn_plugin.diffusion.engines import current_model
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, LayerShape

UNQUANTISED = (None, "auto", "float")


class DiffusionImpl(FlashAttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        num_kv_heads: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, head_size, softmax_scale, causal, num_kv_heads, *args, **kwargs)
        self.kernel = get_kernel(str(choice.choose().kernel))
        model = current_model(self.kernel, settings.strict())
        self.layer = model.new_layer(head_size**-0.5 if softmax_scale is None else float(softmax_scale))
        self._mindie_op_chosen = choice.platform_name() == "npu" and bool(os.environ.get("MINDIE_SD_FA_TYPE"))

        # Without a configuration the dtype is unknown, and the first forward does the checking.
        config = get_current_diffusion_config_or_none()
        if getattr(config, "diffusion_kv_mode", None) is DiffusionKVCacheMode.PAGED_SCHEDULER:
            _require_paged_kv()
        if (dtype := getattr(config, "dtype", None)) in FLOAT_DTYPES:
            layer = LayerShape(
                choice.device(),
                dtype,
                dtype,
                num_heads,
                num_kv_heads or num_heads,
                head_size,
                head_size,
                None,
            )
            model.router.check(layer, causal)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_metadata: AttentionMetadata | None = None,
    ) -> torch.Tensor:
        options = {} if attn_metadata is None else _options(attn_metadata, key.shape[1], self.causal)
        precision = None if attn_metadata is None else attn_metadata.extra.get("kv_cache_dtype")
        # MindIE-SD's operators, which only an NPU can be asked for, would miss some of these restrictions.
        restrictions = options.keys() - ({"query_ranges"} if not self.causal else set())
        if precision not in UNQUANTISED and restrictions:
            raise NotImplementedError(
                f"{precision} attention cannot honour this model's {' and '.join(sorted(restrictions))}. "
                "Set diffusion_kv_cache_dtype to auto."
            )
        if precision not in UNQUANTISED or (self._mindie_op_chosen and not restrictions):
            return self.forward_npu(query, key, value, attn_metadata)

        if torch.is_autocast_enabled(query.device.type):  # as SDPA does
            dtype = torch.get_autocast_dtype(query.device.type)
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        attend = traceable_attention if torch.compiler.is_compiling() else diffusion_attention
        with torch.autocast(query.device.type, enabled=False):  # kernels choose their own precision
            return attend(self.layer, query, key, value, reason="", causal=self.causal, **options)

    def forward_paged(self, paged_kv_context: Any) -> torch.Tensor:
        _require_paged_kv()
        return super().forward_paged(paged_kv_context)


class DiffusionBackend(FlashAttentionBackend):
    """vllm-omni reads the attributes and calls the methods, so neither may become the other."""

    accept_output_buffer = False
    supports_piecewise_spans = True
    supports_prefix_kv_slicing = True
    supports_paged_kv = False

    @classmethod
    def supports_packed_mask_free(cls) -> bool:
        return True

    @classmethod
    def supports_multi_doc_packed_varlen(cls) -> bool:
        return True

    @staticmethod
    def get_supported_head_sizes() -> list[int]:
        return []  # any: what a kernel lacks runs on its fallback

    @staticmethod
    def get_impl_cls() -> type[DiffusionImpl]:
        return DiffusionImpl


class PagedDiffusionBackend(DiffusionBackend):
    supports_paged_kv = True


def __getattr__(name: str) -> type[FlashAttentionBackend]:
    if f"{__name__}.{name}" != choice.SLOT_PATH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if choice.choose().kernel is None:
        return FlashAttentionBackend
    return PagedDiffusionBackend if _has_paged_kv() else DiffusionBackend


def _has_paged_kv() -> bool:
    """Paged layers run on vLLM's own flash backend, which the CPU lacks and a named kernel rules out."""
    return settings.backend() == settings.AUTO and choice.platform_name() != "unspecified"


def _require_paged_kv() -> None:
    if not _has_paged_kv():
        raise NotImplementedError(
            "diffusion_kv_mode=paged_scheduler runs on vLLM's own flash backend, not on vllm-attn-plugin's "
            f"kernels. Use dense_legacy, or leave {settings.BACKEND_VARIABLE} unset on an accelerator."
        )


def _options(metadata: AttentionMetadata, key_len: int, causal: bool) -> dict[str, Any]:
    """The arguments of `diffusion_attention` that `metadata` sets."""
    extra, padding, ranges = metadata.extra, metadata.packed_padding, metadata.query_ranges
    cu_seqlens = [extra[name] for name in ("cu_seqlens_q", "cu_seqlens_k") if extra.get(name) is not None]
    if len(cu_seqlens) == 1:
        raise ValueError("Packed attention needs both cu_seqlens_q and cu_seqlens_k in the metadata's extra.")
    valid_keys = extra.get("valid_kv_length")
    if padding is not None and causal:
        cu_seqlens = [padding.cu_seqlens_q, padding.cu_seqlens_k]
    elif padding is not None:  # one document, whose length the host already knows
        cu_seqlens, valid_keys = [], padding.kv_length
    options = {
        "mask": _mask(metadata, key_len),
        "spans": metadata.full_attn_spans,
        "query_ranges": ranges and [(row.local_start, row.local_end, row.global_start) for row in ranges],
        "cu_seqlens": cu_seqlens or None,
        "valid_keys": valid_keys,
    }
    return {name: option for name, option in options.items() if option is not None}


def _mask(metadata: AttentionMetadata, key_len: int) -> torch.Tensor | None:
    mask = metadata.attn_mask if metadata.joint_attn_mask is None else _joined_mask(metadata, key_len)
    if mask is not None and mask.dim() == 2 and mask.is_floating_point():
        return torch.where(((mask == 0) | (mask == 1)).all(), mask.log(), mask)
    return mask


def _joined_mask(metadata: AttentionMetadata, key_len: int) -> torch.Tensor:
    """AllGather-KV joins the keys but not their masks. Ulysses joins both, and a repeat is harmless."""
    joint, own = metadata.joint_attn_mask, metadata.attn_mask
    for mask in (joint, own):
        if mask is not None and (mask.dim() != 2 or mask.is_floating_point() or mask.shape[1] > key_len):
            raise ValueError(
                "With a joint_attn_mask, both masks must be boolean or integer [batch, keys], with at most "
                f"{key_len} keys, got {mask.dtype} {list(mask.shape)}."
            )
    joint_len, front = joint.shape[1], metadata.joint_strategy != "rear"
    own_len = key_len - joint_len
    keep = pad(joint != 0, (0, own_len) if front else (own_len, 0), value=True)
    if own is None:
        return keep
    if own.shape[1] == own_len:
        own = pad(own != 0, (joint_len, 0) if front else (0, joint_len), value=True)
    if own.shape[1] != key_len:
        raise ValueError(f"attn_mask must cover {own_len} or all {key_len} keys, got {list(own.shape)}.")
    return keep & (own != 0)
