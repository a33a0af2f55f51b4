"""vllm-ascend's own backend keeps an encoder's window."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

from vllm_attn_plugin.kernels.ascend.operators import BAND_MODE, MASK_SIZE
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend import release, stock


def _attend(
    attend: Callable[..., torch.Tensor],
    impl: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_metadata: Any,
    output: torch.Tensor,
) -> torch.Tensor:
    """Make vllm-ascend's own call to its operator, but with a band mask for the window."""
    if impl.sliding_window is None:
        return attend(impl, query, key, value, attn_metadata, output)
    ends = attn_metadata.actual_seq_lengths_q
    rows = ends[-1]
    result = torch.ops.npu.npu_fusion_attention(
        query[:rows],
        key[:rows],
        value[:rows],
        head_num=impl.num_heads,
        input_layout="TND",
        scale=impl.scale,
        actual_seq_qlen=ends,
        actual_seq_kvlen=ends,
        atten_mask=_mask(query.device),
        sparse_mode=BAND_MODE,
        pre_tockens=impl.sliding_window - 1,  # sic
        next_tockens=impl.sliding_window - 1,
    )[0]
    return (
        torch.nn.functional.pad(result, (0, 0, 0, 0, 0, len(query) - rows)) if rows < len(query) else result
    )


@cache
def _mask(device: torch.device) -> torch.Tensor:
    from vllm_ascend.attention.attention_mask import AttentionMaskBuilder

    return AttentionMaskBuilder(device).get_attn_mask(MASK_SIZE, torch.bool)


def _edit(module: ModuleType) -> None:
    wrap(member(module, release.IMPL), release.ENCODER_METHOD, _attend, ["attn_metadata"])


PATCH = Patch(
    stock.ENCODER_WINDOW,
    purpose="An encoder's window holds on vllm-ascend's own backend",
    reason="vllm-ascend calls its operator with no mask, so each row sees the whole sequence",
    scope="Encoders with a window, such as ModernBERT, where the installed vllm-ascend has the fault",
    exit="Once vllm-ascend passes the band",
    edits={release.ATTENTION_MODULE: _edit},
    needed=lambda module: bool(release.drops_encoder_windows()),
)
