"""Tiled torch SDPA. It runs on any device and does everything, so every fallback ends here."""

from functools import partial

import torch

from vllm_attn_plugin.kernels.base import Kernel, Run
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.torch.attend import attend
from vllm_attn_plugin.kernels.torch.tiles import to_tiles
from vllm_attn_plugin.visibility.batch import Batch


class TorchKernel(Kernel):
    name = "torch"
    fallback = None
    default_on = ("cpu",)
    preferred_block_size = 16
    block_size_step = 1
    ignores_unseen_keys = True

    def unavailable(self, device: torch.device) -> None:
        return None

    def lower(self, batch: Batch, layer: Layer, block_table: torch.Tensor | None) -> Run:
        return partial(attend, to_tiles(batch.on_host(), layer, block_table))


KERNEL = TorchKernel()
