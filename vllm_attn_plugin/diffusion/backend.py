"""The backend classes, which tell vllm-omni what we support.

vllm-omni reads some capabilities as attributes and calls others as methods, so each must keep its form.
Beside a stock backend we claim spans and nothing more, so that models pack and mask as they do without us.
"""

from vllm_omni.diffusion.attention.backends.flash_attn import FlashAttentionBackend
from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend

from vllm_attn_plugin import settings
from vllm_attn_plugin.diffusion import selection
from vllm_attn_plugin.diffusion.impl import DiffusionImpl, UnquantisedImpl, has_paged_kv


class MendedFlashBackend(FlashAttentionBackend):
    accept_output_buffer = False

    @staticmethod
    def get_supported_head_sizes() -> list[int]:
        return []  # any: what a kernel lacks runs on its fallback

    @staticmethod
    def get_impl_cls() -> type[DiffusionImpl]:
        return DiffusionImpl


class UnpagedFlashBackend(MendedFlashBackend):
    supports_paged_kv = False


class KernelBackend(UnpagedFlashBackend):
    """The backend in which our kernel serves every call."""

    supports_prefix_kv_slicing = True

    @classmethod
    def supports_packed_mask_free(cls) -> bool:
        return True

    @classmethod
    def supports_multi_doc_packed_varlen(cls) -> bool:
        return True

    @classmethod
    def supports_cross_kv_mask(cls, attention_spec: object | None = None) -> bool:
        return True

    @classmethod
    def supports_cross_head_geometry(cls, q_heads: int, kv_heads: int) -> bool:
        return kv_heads > 0 and q_heads % kv_heads == 0

    @classmethod
    def supports_cross_pair_mask(cls, attention_spec: object | None = None) -> bool:
        """True outside strict mode: such a mask may need the dense fallback, which strict mode forbids."""
        return not settings.strict()


class MendedSDPABackend(SDPABackend):
    """vllm-omni's SDPA backend with our mends, for an NPU without MindIE-SD."""

    accept_output_buffer = False
    supports_piecewise_spans = True

    @staticmethod
    def get_impl_cls() -> type[DiffusionImpl]:
        return UnquantisedImpl


def __getattr__(name: str) -> type[FlashAttentionBackend]:
    if f"{__name__}.{name}" != selection.SLOT_PATH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    chosen = selection.select()
    if chosen.kernel is None:
        return FlashAttentionBackend
    if not chosen.keeps_stock:
        return KernelBackend
    return MendedFlashBackend if has_paged_kv() else UnpagedFlashBackend
