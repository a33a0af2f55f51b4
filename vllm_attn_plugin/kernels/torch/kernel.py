"""The `torch` kernel: what it supports, and its entry points."""

import torch

from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.torch.attend import TiledBatch
from vllm_attn_plugin.kernels.torch.tiles import to_tiles
from vllm_attn_plugin.visibility.device_batch import Batch


class TorchKernel(Kernel):
    name = "torch"
    fallback = None
    default_on = ("cpu",)
    preferred_block_size = 16
    block_size_step = 1
    ignores_unseen_keys = True

    def unavailable(self, device: torch.device) -> None:
        return None

    def lower(self, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
        return TiledBatch(*to_tiles(batch.to_host(), layer, block_table))


KERNEL = TorchKernel()
