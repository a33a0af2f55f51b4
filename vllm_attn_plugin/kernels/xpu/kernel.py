"""The `xpu` kernel: what it supports, and its entry points."""

from typing import ClassVar

import torch

from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.shape import LayerShape, dtype_name
from vllm_attn_plugin.kernels.xpu import inventory, operators, tensors
from vllm_attn_plugin.kernels.xpu.lowering import lower, missing_kernel
from vllm_attn_plugin.visibility.device_batch import Batch
from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.pieces import NOT_PIECES


class XpuKernel(Kernel):
    name = "xpu"
    fallback = "triton"
    default_on = ("xpu",)
    dtypes = (torch.float16, torch.bfloat16)
    lacks: ClassVar[dict[Feature, str]] = {
        **NOT_PIECES,
        Feature.SOFTCAP: "Intel's operator accepts the argument and ignores it",
        Feature.ALIBI: "Intel's operator accepts the slopes and ignores them",
    }
    replays_in_graphs = True
    checks_tensors = True

    def unavailable(self, device: torch.device) -> str | None:
        return operators.unavailable(device)

    def unsupported(self, layer: LayerShape, features: Features) -> str | None:
        if reason := super().unsupported(layer, features):
            return reason
        if layer.kv_dtype not in (layer.dtype, *operators.FP8_FORMATS):
            return f"it reads no {dtype_name(layer.kv_dtype)} cache"
        step, most = 16 // layer.kv_dtype.itemsize, inventory.MAX_HEAD_SIZE
        if layer.head_size % step or layer.head_size > most:
            return f"it takes head sizes in steps of {step} up to {most}, not {layer.head_size}"
        if layer.value_size % step or layer.value_size > layer.head_size:
            return f"it takes values in steps of {step} up to the keys' head size, not {layer.value_size}"
        # Xe2 takes any multiple of 16, but Xe3's prefill does not.
        if layer.block_size and layer.block_size not in (16, 32) and layer.block_size % 64:
            return f"it takes block sizes of 16, 32 or a multiple of 64, not {layer.block_size}"
        return missing_kernel(layer, features)

    def unsupported_tensors(
        self, key: torch.Tensor, value: torch.Tensor, sinks: torch.Tensor | None, dtype: torch.dtype
    ) -> str | None:
        reason = tensors.unsupported_cache(key, value) if key.dim() == 4 else None
        return reason or (None if sinks is None else tensors.unsupported_sinks(sinks, dtype))

    def lower(self, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
        return lower(batch, layer, block_table)

    def write_cache(self, write: CacheWrite) -> None:
        native = operators.can_write(write.key, write.key_cache, write.value_cache)
        (operators.write_cache if native else super().write_cache)(write)


KERNEL = XpuKernel()
