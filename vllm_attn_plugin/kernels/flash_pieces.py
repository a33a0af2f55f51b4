"""The vendors' pieces on the FlashAttention kernel that torch ships for NVIDIA GPUs.

It is no backend, and no setting names it. It holds the lowering to a compiled kernel that we did not
write, and lets the benchmark measure what cutting a batch into pieces costs.
"""

from typing import ClassVar

import numpy as np
import torch

from vllm_attn_plugin.kernels.base import Kernel, Run
from vllm_attn_plugin.kernels.layer import Layer, Scoring
from vllm_attn_plugin.kernels.piecewise import Call, run_pieces, with_positive_scale
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import Batch, starts_of
from vllm_attn_plugin.visibility.features import Feature, Features
from vllm_attn_plugin.visibility.pieces import CAUSAL, NOT_PIECES, Pieces, to_pieces

_SCORE_OPTIONS = (Feature.SOFTCAP, Feature.SINKS, Feature.ALIBI, Feature.FP8)


class FlashPiecesKernel(Kernel):
    name = "flash_pieces"
    dtypes = (torch.float16, torch.bfloat16)
    lacks: ClassVar[dict[Feature, str]] = {
        **NOT_PIECES,
        **dict.fromkeys(_SCORE_OPTIONS, "torch builds FlashAttention without it"),
    }

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an NVIDIA GPU of compute capability 8.0 or later"
        return None

    def refusal(self, layer: Layer, features: Features) -> str | None:
        if layer.paged:
            return "it takes packed keys alone"
        if layer.head_size % 8 or layer.head_size > 256:
            return f"it takes head sizes in steps of 8 up to 256, not {layer.head_size}"
        return super().refusal(layer, features)

    def lower(self, batch: Batch, layer: Layer, block_table: torch.Tensor | None) -> Run:
        batch = batch.on_host()
        calls = [(pieces, _call(batch, pieces, layer.device)) for pieces in to_pieces(batch)]
        return run_pieces(batch, calls, layer.device)


def _call(batch: Batch, pieces: Pieces, device: torch.device) -> Call:
    query_starts = to_device(starts_of(pieces.query_lens), device)
    # Beside `seqused_k` these give only each piece's first key, so pieces overlap with no copy.
    key_starts = to_device(np.append(batch.key_starts[pieces.sequence], batch.key_starts[-1]), device)
    key_lens = to_device(pieces.key_lens, device)
    longest = int(pieces.query_lens.max()), int(pieces.key_lens.max())
    causal = pieces.band == CAUSAL
    left, right = (None, None) if causal else pieces.band

    def call(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        out: torch.Tensor | None,
        scoring: Scoring,
    ) -> torch.Tensor:
        query, scale = with_positive_scale(query, scoring.scale)
        return torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            query_starts,
            key_starts,
            *longest,
            dropout_p=0.0,
            is_causal=causal,
            return_debug_mask=False,
            scale=scale,
            window_size_left=left,
            window_size_right=right,
            seqused_k=key_lens,
        )[0]

    return call


KERNEL = FlashPiecesKernel()
