"""Our implementation of a vllm-omni layer. It extends the flash one, whose paged forward it keeps."""

import os
from typing import Any, ClassVar

import torch
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.flash_attn import FlashAttentionImpl
from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
from vllm_omni.diffusion.config import get_current_diffusion_config_or_none
from vllm_omni.diffusion.diffusion_kv.config import DiffusionKVCacheMode

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.route_table import RouteRow, stock
from vllm_attn_plugin.diffusion import selection
from vllm_attn_plugin.diffusion.attention import diffusion_attention
from vllm_attn_plugin.diffusion.call import Call
from vllm_attn_plugin.diffusion.current_engine import current_shared_state
from vllm_attn_plugin.diffusion.custom_op import traceable_attention
from vllm_attn_plugin.diffusion.drift import Drift
from vllm_attn_plugin.diffusion.stock import LASER, MindIE, NpuSdpa, Stock, XpuFlash
from vllm_attn_plugin.kernels.route import Cause, get_kernel, report_fallback, warn_once
from vllm_attn_plugin.kernels.shape import FLOAT_DTYPES, LayerShape

UNQUANTISED = (None, "auto", "float")


class DiffusionImpl(FlashAttentionImpl):
    # Only MindIE-SD's operators are handed quantised calls.
    _supported_kv_cache_dtypes: ClassVar = {"npu": FlashAttentionImpl._supported_kv_cache_dtypes["npu"]}

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float | None,
        causal: bool = False,
        num_kv_heads: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        scale = head_size**-0.5 if softmax_scale is None else float(softmax_scale)
        super().__init__(num_heads, head_size, scale, causal, num_kv_heads, *args, **kwargs)
        config, chosen = get_current_diffusion_config_or_none(), selection.select()
        if getattr(config, "diffusion_kv_mode", None) is DiffusionKVCacheMode.PAGED_SCHEDULER:
            _require_paged_kv()
        self.kernel, self._reason = get_kernel(str(chosen.kernel)), chosen.reason
        self._drift = Drift()
        self.layer = current_shared_state(self.kernel, settings.strict()).new_layer(scale)

        dtype = getattr(config, "dtype", torch.get_default_dtype())
        heads = (num_heads, num_kv_heads or num_heads, head_size, head_size)
        shape = LayerShape(selection.device(), dtype, dtype, *heads, block_size=None)
        self._heads = f"{shape.num_heads}/{shape.num_kv_heads} heads of {head_size}"
        self._sdpa = NpuSdpa(SDPAImpl(num_heads, head_size, scale, causal))
        self.stock = self._stock(shape) if chosen.keeps_stock else None
        if self.stock is not None:
            server = stock(self.stock.name)
            self.layer.report(RouteRow("", f"other calls, {self._heads}", server, mends=self.stock.mends))
        if (
            selection.platform_name() == "npu"
            and os.environ.get(selection.MINDIE_VARIABLE)
            and not selection.has_mindie()
        ):
            warn_once(f"{selection.MINDIE_VARIABLE} has no effect, because MindIE-SD is not installed.")
        # Self-check now only if the kernel is sure to be needed; otherwise its first call does that. Under
        # `auto`, the stock backend may serve every call.
        if (
            config is not None
            and dtype in FLOAT_DTYPES
            and (not self.stock or self.stock.always_fails(dtype))
        ):
            self.layer.shared.routes.check(shape, causal)

    def _stock(self, shape: LayerShape) -> Stock:
        if selection.platform_name() == "npu" and not selection.has_mindie():
            return self._sdpa
        flash = FlashAttentionImpl(
            shape.num_heads,
            shape.head_size,
            self.softmax_scale,
            self.causal,
            qkv_layout=self.qkv_layout,
            role="cross" if self.is_cross_attn else "self",
        )
        return (MindIE if selection.platform_name() == "npu" else XpuFlash)(flash, shape)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_metadata: AttentionMetadata | None = None,
    ) -> torch.Tensor:
        call = Call.of(query, key, value, self.causal, attn_metadata)
        precision = None if attn_metadata is None else attn_metadata.extra.get("kv_cache_dtype")
        if precision not in UNQUANTISED:  # only MindIE-SD's operators can be asked for this
            if call.restrictions:
                raise NotImplementedError(
                    f"{precision} attention cannot honour this model's {' and '.join(call.restrictions)}. "
                    "Set diffusion_kv_cache_dtype to auto."
                )
            return self.forward_npu(query, key, value, attn_metadata)
        if reason := self._reason if self.stock is None else self.stock.fault(call):
            self._drift.refuse(call, attn_metadata)
            return self._on_kernel(call, reason)
        assert self.stock is not None
        if not torch.compiler.is_compiling():
            self.layer.shared.enter(self.layer)
        if not self.stock.drops_mask(call):
            return self.stock.attend(call, attn_metadata)
        if not torch.compiler.is_compiling():
            self._report_laser_fallback()
        return self._sdpa.attend(call, attn_metadata)

    def forward_paged(self, paged_kv_context: Any) -> torch.Tensor:
        _require_paged_kv()
        return super().forward_paged(paged_kv_context)

    def _on_kernel(self, call: Call, reason: str) -> torch.Tensor:
        tensors, device = [call.query, call.key, call.value], call.query.device.type
        if torch.is_autocast_enabled(device):  # as SDPA does
            tensors = [tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors]
        attend = traceable_attention if torch.compiler.is_compiling() else diffusion_attention
        with torch.autocast(device, enabled=False):  # kernels choose their own precision
            return attend(self.layer, *tensors, reason=reason, **call.arguments())

    def _report_laser_fallback(self) -> None:
        # Strict mode allows this fallback: SDPA is fused too, and no setting would avoid the fallback while
        # keeping the laser operator for the unmasked calls.
        report_fallback(f"MindIE-SD's {LASER} would ignore this attn_mask", NpuSdpa.name, strict=False)
        kind, server = f"masked, {self._heads}", stock(NpuSdpa.name)
        self.layer.report(RouteRow("", kind, server, asked=LASER, cause=Cause.UNSUPPORTED))


class UnquantisedImpl(DiffusionImpl):
    _supported_kv_cache_dtypes = SDPAImpl._supported_kv_cache_dtypes


def has_paged_kv() -> bool:
    """Whether paged layers can run.

    They run on vLLM's own flash backend, which the CPU lacks and a named kernel rules out.
    """
    return settings.backend() == settings.AUTO and selection.platform_name() != "unspecified"


def _require_paged_kv() -> None:
    if not has_paged_kv():
        raise NotImplementedError(
            "diffusion_kv_mode=paged_scheduler runs on vLLM's own flash backend, not on vllm-attn-plugin's "
            f"kernels. Use dense_legacy, or leave {settings.BACKEND_VARIABLE} unset on an accelerator."
        )
