"""vLLM's view of a kernel: one backend class for each, derived from the kernel's declarations."""

from functools import cache
from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.impl import PluginImpl
from vllm_attn_plugin.engine.metadata import PluginMetadataBuilder
from vllm_attn_plugin.engine.names import ENGINE_KERNELS, backend_name, backend_path
from vllm_attn_plugin.engine.platforms.host import current_host
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.layer import FLOAT_DTYPES, Layer
from vllm_attn_plugin.kernels.selection import get_kernel
from vllm_attn_plugin.visibility.features import Feature

FP8_CACHE_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")


class PluginBackend(AttentionBackend):
    """What a kernel lacks still runs, on its fallback. So only strict mode narrows the capabilities."""

    kernel: ClassVar[Kernel]
    impl_class: ClassVar[type[PluginImpl]]
    builder_class: ClassVar[type[PluginMetadataBuilder]]

    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHE_DTYPES]
    forward_includes_kv_cache_update = False

    @classmethod
    def get_name(cls) -> str:
        return backend_name(cls.kernel.name)

    @classmethod
    def get_impl_cls(cls) -> type[PluginImpl]:
        return cls.impl_class

    @classmethod
    def get_builder_cls(cls) -> type[PluginMetadataBuilder]:
        return cls.builder_class

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(cls.kernel.block_size_step)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return cls.kernel.preferred_block_size

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return cls._serves(Feature.CAUSAL if attn_type == AttentionType.DECODER else Feature.BIDIRECTIONAL)

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return dtype in FLOAT_DTYPES and not cls._refusal(dtype=dtype)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return not cls._refusal(head_size=head_size)

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return super().supports_block_size(block_size) and not cls._refusal(block_size=block_size)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: Any, block_size: int | None, *others: Any
    ) -> str | None:
        """This puts the kernel's own reason into vLLM's error."""
        refusal = cls._refusal(dtype, head_size, block_size)
        return refusal and f"{refusal}, and {settings.STRICT_VARIABLE} forbids a fallback"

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
        return feature not in cls.kernel.lacks or not settings.strict()

    @classmethod
    def _refusal(
        cls, dtype: torch.dtype = torch.float16, head_size: int = 64, block_size: int | None = None
    ) -> str | None:
        layer = Layer(torch.device(current_platform.device_type), dtype, dtype, 1, 1, head_size, block_size)
        return cls.kernel.refusal(layer, frozenset()) if settings.strict() else None


@cache
def backend_class(kernel_name: str) -> type[PluginBackend]:
    """vLLM tells backends apart by their classes, and gives impls and builders no other argument."""
    bound = {"kernel": get_kernel(kernel_name), "__module__": __name__}
    title = kernel_name.title()
    parts = {
        "impl_class": type(f"{title}Impl", (PluginImpl,), bound),
        "builder_class": type(f"{title}MetadataBuilder", (PluginMetadataBuilder,), bound),
    }
    return current_host().adapt(type(f"{title}Backend", (PluginBackend,), bound | parts))


def __getattr__(name: str) -> type[PluginBackend]:
    for kernel in ENGINE_KERNELS:
        if backend_path(kernel) == f"{__name__}.{name}":
            return backend_class(kernel)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
