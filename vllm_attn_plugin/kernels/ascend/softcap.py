"""Soft cap, which no operator of torch-npu has, through the flash-attn-npu package."""

import inspect
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import torch

from vllm_attn_plugin.kernels.ascend.availability import FLASH_MODULE
from vllm_attn_plugin.kernels.ascend.contract import BLOCK_SIZE
from vllm_attn_plugin.kernels.ascend.pages import Pages
from vllm_attn_plugin.kernels.ascend.rows import MAX_DECODE_ROWS
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.piecewise import with_positive_scale
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import HostBatch, starts_of
from vllm_attn_plugin.visibility.pieces import CAUSAL, Band, Pieces, to_pieces
from vllm_attn_plugin.visibility.rule import Visibility


@dataclass(frozen=True)
class Schedule:
    """All that a call's tiling depends on, but for the lengths."""

    layer: LayerShape
    band: Band
    scale: float
    softcap: float
    most_rows: int
    most_keys: int

    @property
    def options(self) -> dict[str, Any]:
        reach = (None, None) if self.band == CAUSAL else self.band
        return {
            "max_seqlen_q": self.most_rows,
            "causal": self.band.right == 0,
            "window_size": tuple(-1 if each is None else each for each in reach),
            "softmax_scale": self.scale,
            "softcap": self.softcap,
        }

    def tiling(self, query_starts: torch.Tensor, key_lens: torch.Tensor) -> torch.Tensor:
        """flash-attn-npu's scheduler metadata, worked out on the device.

        A call that is given none waits for the lengths, and works it out on the host.
        """
        layer, options = self.layer, self.options
        if not tiling_takes("softcap"):
            del options["softmax_scale"], options["softcap"]
            options["has_softcap"] = True
        return import_module(FLASH_MODULE).get_scheduler_metadata(
            batch_size=len(key_lens),
            max_seqlen_k=self.most_keys,
            num_heads_q=layer.num_heads,
            num_heads_kv=layer.num_kv_heads,
            headdim=layer.head_size,
            qkv_dtype=layer.dtype,
            page_size=layer.block_size,
            cu_seqlens_q=query_starts,
            cache_seqlens=key_lens,
            **options,
        )


Tilings = dict[Schedule, torch.Tensor]


@dataclass(frozen=True, eq=False)
class CappedCall:
    """`flash_attn_with_kvcache`. It reads its lengths on the device, and ignores all strides."""

    layer: LayerShape
    band: Band
    most_rows: int
    pages: Pages
    query_starts: torch.Tensor
    key_lens: torch.Tensor
    tilings: Tilings = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, pieces: Pieces, layer: LayerShape, block_table: torch.Tensor) -> "CappedCall":
        starts, key_lens = (
            to_device(each, layer.device) for each in (starts_of(pieces.query_lens), pieces.key_lens)
        )
        pages = Pages.of(block_table, pieces, layer)
        return cls(layer, pieces.band, int(pieces.query_lens.max()), pages, starts, key_lens)

    def attend(self, operands: Operands) -> torch.Tensor:
        query, scale = with_positive_scale(operands.query, operands.scoring.scale)
        key, value, table = self.pages.contiguous(operands.key, operands.value)
        softcap, most_keys = operands.scoring.softcap or 0.0, table.shape[1] * key.shape[1]
        schedule = Schedule(self.layer, self.band, scale, softcap, self.most_rows, most_keys)
        # Given a tiling, the operator reserves room to split every row's keys: gigabytes, for a prompt.
        if self.most_rows <= MAX_DECODE_ROWS and schedule not in self.tilings:
            self.tilings[schedule] = schedule.tiling(self.query_starts, self.key_lens)
        return import_module(FLASH_MODULE).flash_attn_with_kvcache(
            query.contiguous(),
            key,
            value,
            page_table=table,
            cu_seqlens_q=self.query_starts,
            cache_seqlens=self.key_lens,
            scheduler_metadata=self.tilings.get(schedule),
            **schedule.options,
        )


def open_package(layer: LayerShape) -> None:
    """Warm flash-attn-npu up: make its first tiling and its first masked call, and wait for both.

    The tiling loads a program, which after profiling can block the device. The call puts a mask on every
    visible card, and keeps it.
    """
    batch = HostBatch.of([Visibility(2, 2)])
    table = torch.zeros(1, 1, dtype=torch.int32, device=layer.device)
    query = torch.zeros(2, layer.num_heads, layer.head_size, dtype=layer.dtype, device=layer.device)
    cache = query.new_zeros(1, BLOCK_SIZE, layer.num_kv_heads, layer.head_size)
    call = CappedCall.of(to_pieces(batch)[0], layer, table)
    call.attend(Operands(query, cache, cache, query, Scoring(1.0, softcap=1.0))).cpu()


@cache
def tiling_takes(argument: str) -> bool:
    """Whether the installed `get_scheduler_metadata` has this argument.

    Release 0.4.2 takes `softcap`. The build that vllm-ascend 0.35 is written for takes only `has_softcap`.
    """
    return argument in inspect.signature(import_module(FLASH_MODULE).get_scheduler_metadata).parameters
