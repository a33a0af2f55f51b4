"""Runs the vendors' lowering, pieces, on the FlashAttention kernel that torch ships for NVIDIA GPUs.

It is not a backend, and no setting names it. It tests the lowering against a compiled kernel that we did not
write, and lets the benchmark measure what cutting a batch into pieces costs.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.piecewise import PieceCalls, with_positive_scale
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import HostBatch, starts_of
from vllm_attn_plugin.visibility.device_batch import Batch
from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.pieces import CAUSAL, NOT_PIECES, Pieces, to_pieces

_LEFT_OUT = (Feature.SOFTCAP, Feature.SINKS, Feature.ALIBI, Feature.FP8, Feature.VALUE_SIZE)


class FlashPiecesKernel(Kernel):
    name = "flash_pieces"
    dtypes = (torch.float16, torch.bfloat16)
    lacks: ClassVar[dict[Feature, str]] = {
        **NOT_PIECES,
        **dict.fromkeys(_LEFT_OUT, "torch builds FlashAttention without it"),
    }

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an NVIDIA GPU of compute capability 8.0 or later"
        return None

    def unsupported(self, layer: LayerShape, features: Features) -> str | None:
        if layer.paged:
            return "it takes packed keys alone"
        if layer.head_size % 8 or layer.head_size > 256:
            return f"it takes head sizes in steps of 8 up to 256, not {layer.head_size}"
        return super().unsupported(layer, features)

    def lower(self, batch: Batch, layer: LayerShape, block_table: torch.Tensor | None) -> Lowering:
        batch = batch.to_host()
        calls = [(pieces, FlashCall.of(batch, pieces, layer.device)) for pieces in to_pieces(batch)]
        return PieceCalls.of(batch, calls, layer.device)


class FlashCall(NamedTuple):
    arguments: dict[str, Any]

    @classmethod
    def of(cls, batch: HostBatch, pieces: Pieces, device: torch.device) -> "FlashCall":
        causal = pieces.band == CAUSAL
        left, right = (None, None) if causal else pieces.band
        # Beside `seqused_k` these give only each piece's first key, so pieces overlap with no copy.
        key_starts = np.append(batch.key_starts[pieces.sequence], batch.key_starts[-1])
        arguments = {
            "cum_seq_q": to_device(starts_of(pieces.query_lens), device),
            "cum_seq_k": to_device(key_starts, device),
            "seqused_k": to_device(pieces.key_lens, device),
            "max_q": int(pieces.query_lens.max()),
            "max_k": int(pieces.key_lens.max()),
        }
        return cls(arguments | {"is_causal": causal, "window_size_left": left, "window_size_right": right})

    def attend(self, operands: Operands) -> torch.Tensor:
        query, scale = with_positive_scale(operands.query, operands.scoring.scale)
        return torch.ops.aten._flash_attention_forward(
            query,
            operands.key,
            operands.value,
            dropout_p=0.0,
            return_debug_mask=False,
            scale=scale,
            **self.arguments,
        )[0]


KERNEL = FlashPiecesKernel()
