"""vLLM's view of a kernel: one backend class for each, derived from the kernel's declarations."""

from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.backend.builder import PluginMetadataBuilder
from vllm_attn_plugin.engine.backend.impl import PluginImpl
from vllm_attn_plugin.engine.backend_names import backend_name
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, LayerShape
from vllm_attn_plugin.visibility.features import Feature

FP8_CACHE_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")


class PluginBackend(AttentionBackend):
    """The base of our backends.

    It claims every capability, since fallbacks cover the kernel's gaps. In strict mode it claims only what
    the kernel supports.
    """

    impl_class: ClassVar[type[PluginImpl]]
    builder_class: ClassVar[type[PluginMetadataBuilder]] = PluginMetadataBuilder

    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHE_DTYPES]
    forward_includes_kv_cache_update = False

    @classmethod
    def get_name(cls) -> str:
        return backend_name(cls.impl_class.kernel.name)

    @classmethod
    def get_impl_cls(cls) -> type[PluginImpl]:
        return cls.impl_class

    @classmethod
    def get_builder_cls(cls) -> type[PluginMetadataBuilder]:
        return cls.builder_class

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(cls.impl_class.kernel.block_size_step)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return cls.impl_class.kernel.preferred_block_size

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return cls._serves(Feature.CAUSAL if attn_type == AttentionType.DECODER else Feature.BIDIRECTIONAL)

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return dtype in FLOAT_DTYPES and not cls._unsupported(dtype=dtype)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return not cls._unsupported(head_size=head_size)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return not cls._unsupported(head_size=head_size, value_size=head_size_v)

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return super().supports_block_size(block_size) and not cls._unsupported(block_size=block_size)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: Any, block_size: int | None, *others: Any
    ) -> str | None:
        """Why strict mode rejects this combination, in the kernel's own words, or None."""
        reason = cls._unsupported(dtype, head_size, block_size)
        return reason and f"{reason}, and {settings.STRICT_VARIABLE} forbids a fallback"

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        if kv_cache_dtype in FP8_CACHE_DTYPES:
            return cls._serves(Feature.FP8)
        if kv_cache_dtype in ("float16", "bfloat16"):
            return cls.supports_dtype(getattr(torch, kv_cache_dtype))
        return super().supports_kv_cache_dtype(kv_cache_dtype)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return cls._serves(Feature.BIDIRECTIONAL)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return cls._serves(Feature.WINDOW)

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return cls._serves(Feature.SPANS)

    @classmethod
    def supports_rswa(cls) -> bool:
        return cls._serves(Feature.PREFIX)

    @classmethod
    def supports_sink(cls) -> bool:
        return cls._serves(Feature.SINKS)

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def _serves(cls, feature: Feature) -> bool:
        return feature not in cls.impl_class.kernel.lacks or not settings.strict()

    @classmethod
    def _unsupported(
        cls,
        dtype: torch.dtype = torch.float16,
        head_size: int = 64,
        block_size: int | None = None,
        value_size: int | None = None,
    ) -> str | None:
        device, sizes = torch.device(current_platform.device_type), (head_size, value_size or head_size)
        shape = LayerShape(device, dtype, dtype, 1, 1, *sizes, block_size)
        return cls.impl_class.kernel.unsupported(shape, shape.features) if settings.strict() else None


# vLLM tells backends apart by their classes, and gives an impl no argument that names its backend.
class AscendImpl(PluginImpl):
    kernel = get_kernel("ascend")


class AscendBackend(PluginBackend):
    impl_class = AscendImpl


class XpuImpl(PluginImpl):
    kernel = get_kernel("xpu")


class XpuBackend(PluginBackend):
    impl_class = XpuImpl


class TritonImpl(PluginImpl):
    kernel = get_kernel("triton")


class TritonBackend(PluginBackend):
    impl_class = TritonImpl


class TorchImpl(PluginImpl):
    kernel = get_kernel("torch")


class TorchBackend(PluginBackend):
    impl_class = TorchImpl
