"""Steps that run straight from the engine's device tensors.

Nothing is copied to the device or read from it, and whatever depends on those tensors is computed
in the run rather than in the plan. So a captured graph follows them as they change in place.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.piecewise import parts_of
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.transfer import is_capturing
from vllm_attn_plugin.kernels.xpu import operators
from vllm_attn_plugin.kernels.xpu.dispatch import needs_single_rows, steer
from vllm_attn_plugin.visibility.device_batch import DeviceBatch
from vllm_attn_plugin.visibility.pieces import Band


def is_plain(batch: DeviceBatch) -> bool:
    """Whether each sequence is one piece, and at most a flag on the device tells their bands apart."""
    count = np.count_nonzero(batch.query_lens)
    if not batch.query_lens[:count].all():
        return False
    first_position = batch.key_bounds - batch.query_lens
    sequence, _, end = batch.spans.T
    # A span's last token sees what it would see without the span.
    if (end - 1 > first_position[sequence]).any():
        return False
    if batch.causal is False and batch.window is None:
        return bool(batch.key_bounds[:count].all())
    return bool((first_position >= 0).all())


class Launch(NamedTuple):
    options: dict[str, Any]
    single_rows: bool = False  # each row is a decode sequence of its own


@dataclass(frozen=True, eq=False)
class DirectCalls(Lowering):
    """The launches for a paged batch that `is_plain`."""

    # One launch for all sequences, or else one for the causal sequences and one for the others.
    launches: tuple[Launch, ...]
    flags: torch.Tensor | None  # which sequences are causal, if the launches need to know
    query_starts: torch.Tensor
    key_lens: torch.Tensor
    block_table: torch.Tensor
    most_keys: int  # of this step. Intel's decode kernel splits the keys by it
    is_uniform: bool  # all query lengths are equal; only such a batch is ever captured

    @classmethod
    def of(
        cls, batch: DeviceBatch, layer: LayerShape, block_table: torch.Tensor, one_launch: bool
    ) -> "DirectCalls":
        """Plan `batch`'s launches. With `one_launch`, flags on the device go to Intel's `dynamic_causal`."""
        count = np.count_nonzero(batch.query_lens)  # padding follows the real sequences
        query_lens = batch.query_lens[:count]
        most_keys = max(int(batch.key_bounds.max()), batch.most_keys)  # a drafter may pass `key_bounds`

        def launch(band: Band) -> Launch:
            single_rows = needs_single_rows(layer, band)
            return Launch(
                steer(layer, band, np.ones(1, np.int64) if single_rows else query_lens), single_rows
            )

        reach = None if batch.window is None else batch.window - 1
        causal, both_ways, flags = Band(reach, 0), Band(reach, reach), None
        if isinstance(batch.causal, bool):
            launches = [launch(causal if batch.causal else both_ways)]
        elif query_lens.max() == 1:  # the last token sees the same keys under either flag
            launches = [launch(causal)]
        elif one_launch:
            options = steer(layer, causal if reach is None else both_ways, query_lens, prefill_only=True)
            launches, flags = [Launch(options)], batch.causal[:count]
        else:
            launches, flags = [launch(causal), launch(both_ways)], batch.causal[:count]
        tensors = (batch.query_starts[: count + 1], batch.key_lens[:count], block_table[:count])
        return cls(tuple(launches), flags, *tensors, most_keys, bool((query_lens == query_lens[0]).all()))

    def run(self, operands: Operands) -> None:
        # An engine may capture the very step that it warmed up on, so only the run can tell.
        if not (self.is_uniform and is_capturing(operands.query.device)):
            self._run(operands)
            return
        # The replays may be longer, or end in padding.
        replace(self, most_keys=self.block_table.shape[1] * operands.key.shape[1])._run(operands)
        padding = (self.key_lens == 0)[:, None, None, None]
        operands.out.unflatten(0, (len(padding), -1)).masked_fill_(padding, 0)

    def _run(self, operands: Operands) -> None:
        out, first = operands.out, self.launches[0]
        if self.flags is None:
            result = self._attend(first, self.key_lens, operands)
        elif len(self.launches) == 1:
            result = self._attend(first, self.key_lens, operands, dynamic_causal=self.flags.to(torch.int32))
        else:
            result = self._both_ways(self.flags != 0, operands)
        if result is not out:
            out.copy_(result)

    def _attend(
        self, launch: Launch, key_lens: torch.Tensor, operands: Operands, **more: Any
    ) -> torch.Tensor:
        options = launch.options | more | {"max_seqlen_k": self.most_keys}
        if launch.single_rows:
            return self._row_by_row(options, key_lens, operands)
        table = self.block_table.contiguous()
        return operators.attend(
            operands, cu_seqlens_q=self.query_starts, seqused_k=key_lens, block_table=table, **options
        )

    def _row_by_row(
        self, options: dict[str, Any], key_lens: torch.Tensor, operands: Operands
    ) -> torch.Tensor:
        query, out = operands.query, operands.out
        table = self.block_table[:, : -(-self.most_keys // operands.key.shape[1])]
        sequence_of_rows = self._sequence_of_rows(query)
        for rows in parts_of(len(query), len(query), table):
            sequence, target = sequence_of_rows[rows], out[rows]
            result = operators.attend(
                operands._replace(query=query[rows], out=target),
                cu_seqlens_q=torch.arange(len(sequence) + 1, dtype=torch.int32, device=query.device),
                seqused_k=key_lens.index_select(0, sequence),
                block_table=table.index_select(0, sequence),
                **options,
            )
            if result is not target:
                target.copy_(result)
        return out

    def _both_ways(self, is_causal: torch.Tensor, operands: Operands) -> torch.Tensor:
        """Run a causal and a bidirectional launch, and keep each row from the one that its flag names.

        Each launch gives the other's sequences only one key, so the rows that are dropped cost little.
        """
        (causal, both_ways), out = self.launches, operands.out
        behind = self._attend(causal, torch.where(is_causal, self.key_lens, 1), operands)
        apart = operands._replace(out=out.new_empty(out.shape))
        around = self._attend(both_ways, torch.where(is_causal, 1, self.key_lens), apart)
        causal_rows = is_causal.index_select(0, self._sequence_of_rows(operands.query))
        return torch.where(causal_rows[:, None, None], behind, around, out=out)

    def _sequence_of_rows(self, query: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(len(query), dtype=torch.int32, device=query.device)
        return torch.searchsorted(self.query_starts[1:-1], rows, right=True)
