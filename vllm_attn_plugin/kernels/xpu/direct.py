"""Steps that run straight from the engine's device tensors.

Nothing is copied to the device or read from it, and whatever depends on those tensors is computed
in the run rather than in the plan. So a captured graph follows them as they change in place.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.shape import LayerShape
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
    """A plain, paged batch."""

    # One for all sequences, or else one for the causal sequences and one for the others.
    launches: tuple[Launch, ...]
    flags: torch.Tensor | None  # which sequences are causal, if the launches need to know
    query_starts: torch.Tensor
    key_lens: torch.Tensor
    block_table: torch.Tensor
    most_keys: int
    may_replay: bool

    @classmethod
    def of(cls, batch: DeviceBatch, layer: LayerShape, block_table: torch.Tensor) -> "DirectCalls":
        assert layer.block_size is not None
        count = np.count_nonzero(batch.query_lens)  # padding follows the real sequences
        query_lens = batch.query_lens[:count]
        # Only a uniform batch is ever captured, and its replays may be longer, or end in padding.
        may_replay = bool((query_lens == query_lens[0]).all())
        most_keys = block_table.shape[1] * layer.block_size
        if not may_replay:  # a drafter's keys can outrun the bounds
            most_keys = min(most_keys, max(int(batch.key_bounds.max()), batch.most_keys))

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
        elif operators.takes("dynamic_causal"):
            options = steer(layer, causal if reach is None else both_ways, query_lens, prefill_only=True)
            launches, flags = [Launch(options)], batch.causal[:count]
        else:
            launches, flags = [launch(causal), launch(both_ways)], batch.causal[:count]
        tensors = (batch.query_starts[: count + 1], batch.key_lens[:count], block_table[:count])
        return cls(tuple(launches), flags, *tensors, most_keys, may_replay)

    def run(self, operands: Operands) -> None:
        out, first = operands.out, self.launches[0]
        if self.flags is None:
            result = self._attend(first, self.key_lens, operands)
        elif len(self.launches) == 1:
            result = self._attend(first, self.key_lens, operands, dynamic_causal=self.flags.to(torch.int32))
        else:
            result = self._both_ways(self.flags != 0, operands)
        if result is not out:
            out.copy_(result)
        if self.may_replay:
            padding = (self.key_lens == 0)[:, None, None, None]
            out.unflatten(0, (len(padding), -1)).masked_fill_(padding, 0)

    def _attend(
        self, launch: Launch, key_lens: torch.Tensor, operands: Operands, **more: Any
    ) -> torch.Tensor:
        starts, table, query = self.query_starts, self.block_table, operands.query
        if launch.single_rows:
            sequence, most_blocks = self._sequence_of_rows(query), -(-self.most_keys // operands.key.shape[1])
            starts = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
            key_lens, table = (each.index_select(0, sequence) for each in (key_lens, table[:, :most_blocks]))
        return operators.attend(
            operands,
            cu_seqlens_q=starts,
            seqused_k=key_lens,
            block_table=table.contiguous(),
            max_seqlen_k=self.most_keys,
            **launch.options,
            **more,
        )

    def _both_ways(self, is_causal: torch.Tensor, operands: Operands) -> torch.Tensor:
        """Each launch gives the other's sequences one key, which costs little, and their rows are dropped."""
        (causal, both_ways), out = self.launches, operands.out
        behind = self._attend(causal, torch.where(is_causal, self.key_lens, 1), operands)
        apart = operands._replace(out=out.new_empty(out.shape))
        around = self._attend(both_ways, torch.where(is_causal, 1, self.key_lens), apart)
        causal_rows = is_causal.index_select(0, self._sequence_of_rows(operands.query))
        return torch.where(causal_rows[:, None, None], behind, around, out=out)

    def _sequence_of_rows(self, query: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(len(query), dtype=torch.int32, device=query.device)
        return torch.searchsorted(self.query_starts[1:-1], rows, right=True)
