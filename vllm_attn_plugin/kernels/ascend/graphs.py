"""Decoding inside a captured graph.

A graph fixes the calls and their rows, so a step must be one call over all rows, padding included, in
which all sequences have equally many rows. torch-npu's operators take key lengths on the host, so a runner
must issue those calls again before each replay. flash-attn-npu needs only its tiling to be rewritten.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from vllm_attn_plugin.kernels.ascend import contract, large_heads
from vllm_attn_plugin.kernels.ascend.alibi import BiasCall
from vllm_attn_plugin.kernels.ascend.large_heads import LargeHeadCall
from vllm_attn_plugin.kernels.ascend.operators import InferenceCall
from vllm_attn_plugin.kernels.ascend.pages import Pages
from vllm_attn_plugin.kernels.ascend.rows import MAX_DECODE_ROWS
from vllm_attn_plugin.kernels.ascend.softcap import CappedCall, Tilings
from vllm_attn_plugin.kernels.ascend.task import Launch, Task
from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.piecewise import PieceCalls
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.batch import Ints
from vllm_attn_plugin.visibility.device_batch import DeviceBatch
from vllm_attn_plugin.visibility.pieces import Band, Pieces


@dataclass(frozen=True)
class GraphLengths:
    """How a captured call takes each replay's key lengths."""

    sequences: int
    rows: int  # of each sequence
    for_each_row: bool
    as_arguments: Callable[[Ints], dict[str, Any]]

    def arguments(self, key_lens: Ints) -> dict[str, Any]:
        """The call's length arguments for one replay.

        Padding sequences get as many keys as rows, since a row with no key has no defined result.
        """
        padded = np.full(self.sequences, self.rows)
        padded[: len(key_lens)] = key_lens
        if self.for_each_row:
            padded = (padded[:, None] + np.arange(1 - self.rows, 1)).ravel()
        return self.as_arguments(padded)


class Graph(Protocol):
    """The runner's side of a capture."""

    @property
    def tilings(self) -> Tilings:
        """The graph's flash-attn-npu tilings, which `rewrite_tilings` must update before each replay."""

    def launch(self, kind: Hashable, lengths: GraphLengths, task: Task) -> None:
        """Capture `task`, so that it can be issued again. Tasks of one `kind` may share a workspace."""


class Capturable(Protocol):
    def capture(self, operands: Operands, launch: Launch) -> None: ...


@dataclass(frozen=True, eq=False)
class Captured(Lowering):
    call: Capturable
    launch: Launch

    def run(self, operands: Operands) -> None:
        self.call.capture(operands, self.launch)


def why_not_captured(layer: LayerShape, window: int | None, rows: int) -> str | None:
    """Why a graph cannot capture a supported causal layer with `rows` rows to a sequence, or None."""
    if rows > MAX_DECODE_ROWS:
        return f"a sequence can have {MAX_DECODE_ROWS} rows in a graph, not {rows}"
    if contract.reads_pages(layer) or (window is None and large_heads.suits(layer)):
        return None
    return f"the keys of {layer} are copied in each step"


def lower_for_graph(
    batch: DeviceBatch, layer: LayerShape, block_table: torch.Tensor, graph: Graph
) -> Lowering:
    """Lower a decode step for a graph.

    Call this inside the capture. The runner must keep `batch`'s tensors and the table in place.
    """
    count, rows, table = len(batch), int(batch.query_lens[0]), block_table[: len(batch)]
    band = Band(None if batch.window is None else batch.window - 1, 0)
    if layer.softcap:
        capped = CappedCall(
            layer, band, rows, Pages(table, layer), batch.query_starts, batch.key_lens, graph.tilings
        )
        return PieceCalls([(slice(None), capped)], has_blind_rows=False)

    call: Capturable
    if contract.takes_strides(layer):
        lengths, sequences = GraphLengths(count, rows, False, InferenceCall.lengths_of), np.arange(count)
        pieces = Pieces(band, sequences, sequences * rows, batch.query_lens, batch.query_lens)
        call = InferenceCall.of(pieces, layer, table)
    else:
        as_arguments = InferenceCall.lengths_of if layer.alibi else LargeHeadCall.lengths_of
        lengths = GraphLengths(count, rows, True, as_arguments)
        pages = Pages(table[:, None].expand(-1, rows, -1).flatten(0, 1).contiguous(), layer)
        if layer.alibi:
            from_end = torch.arange(-rows, 0, dtype=torch.float32, device=layer.device)
            positions = (batch.key_lens[:, None] + from_end).view(-1, 1)
            call = BiasCall(pages, lengths.arguments(batch.query_lens), positions)
        else:
            call = LargeHeadCall(pages, lengths.arguments(batch.query_lens))
    return Captured(call, partial(graph.launch, (layer, band), lengths))


def rewrite_tilings(tilings: Tilings, batch: DeviceBatch) -> None:
    """Update, in place, the tilings that a replay of this step would use.

    The step's padding is left out of `batch`, and so out of the work.
    """
    for schedule, tiling in tilings.items():
        if len(batch) and (batch.query_lens == schedule.most_rows).all():
            tiling.copy_(schedule.tiling(batch.query_starts, batch.key_lens))
