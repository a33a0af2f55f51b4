"""The `ascend` kernel: what it supports, and its entry points."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from vllm_attn_plugin.kernels.ascend import contract
from vllm_attn_plugin.kernels.ascend.availability import why_no_softcap, why_unavailable
from vllm_attn_plugin.kernels.ascend.lowering import lower
from vllm_attn_plugin.kernels.ascend.operators import scatter
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.device_batch import Batch
from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.pieces import NOT_PIECES

# Soft cap and ALiBi each run on a call of their own, which lacks the features listed here.
_NOT_TOGETHER = {
    Feature.SOFTCAP: (Feature.ALIBI, Feature.SINKS, Feature.VALUE_SIZE),
    Feature.ALIBI: (Feature.WINDOW, Feature.SINKS, Feature.VALUE_SIZE),
}


class AscendKernel(Kernel):
    name = "ascend"
    default_on = ("npu",)
    lacks: ClassVar[Mapping[Feature, str]] = {
        Feature.FP8: "torch-npu's attention operators do not read fp8 on A2 and A3 chips",
        **NOT_PIECES,
    }
    preferred_block_size = contract.BLOCK_SIZE
    block_size_step = contract.BLOCK_SIZE

    def unavailable(self, device: torch.device) -> str | None:
        return why_unavailable(device)

    def unsupported(self, layer: LayerShape, features: Features) -> str | None:
        if layer.head_size > contract.MAX_HEAD_SIZE:
            return f"it takes head sizes up to {contract.MAX_HEAD_SIZE}, not {layer.head_size}"
        if layer.num_heads > contract.MAX_HEADS:
            return f"it takes up to {contract.MAX_HEADS} heads, not {layer.num_heads}"
        if Feature.VALUE_SIZE in features and not contract.suits_inference(layer):
            return "its only unequal head sizes are keys of {} with values of {}, in half precision".format(
                *contract.UNEQUAL_SIZES
            )
        if Feature.SOFTCAP in features and (reason := why_no_softcap(layer.device)):
            return f"it lacks soft cap: {reason}"
        for feature in filter(features.__contains__, _NOT_TOGETHER):
            if not contract.suits_inference(layer):
                return f"it lacks {feature.value} for {layer}, which torch-npu's inference operator rejects"
            for other in filter(features.__contains__, _NOT_TOGETHER[feature]):
                return f"it lacks {feature.value} together with {other.value}"
        return super().unsupported(layer, features)

    def lower(self, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
        return lower(batch.to_host(), layer, block_table)

    def write_cache(self, write: CacheWrite) -> None:
        key, _, key_cache, value_cache, slots, _ = write
        if len(slots) and key_cache.dtype == key.dtype and contract.has_dense_blocks(key_cache, value_cache):
            scatter(write)
        else:
            super().write_cache(write)


KERNEL = AscendKernel()
