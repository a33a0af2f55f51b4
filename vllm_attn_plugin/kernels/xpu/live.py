"""Steps that run straight from the engine's device tensors.

Nothing is copied to the device or read from it, and whatever depends on those tensors is computed
in the run rather than in the plan. So a captured graph follows them as they change in place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from vllm_attn_plugin.kernels.layer import Layer, Scoring
from vllm_attn_plugin.kernels.xpu import operators
from vllm_attn_plugin.kernels.xpu.dispatch import needs_single_rows, steer
from vllm_attn_plugin.visibility.batch import UNBOUNDED, Batch
from vllm_attn_plugin.visibility.pieces import Band


def is_plain(batch: Batch) -> bool:
    """Whether each sequence is one piece, and at most a flag on the device tells their bands apart."""
    live, count = batch.live, np.count_nonzero(batch.query_lens)
    if live.query_starts is None or live.key_lens is None or not batch.query_lens[:count].all():
        return False
    flags_known = live.causal is None
    if (batch.window != batch.window[0]).any() or (flags_known and (batch.causal != batch.causal[0]).any()):
        return False
    first_position = batch.key_lens - batch.query_lens
    sequence, _, end = batch.spans.T
    # A span's last token sees what it would see without the span.
    if (end - 1 > first_position[sequence]).any():
        return False
    if flags_known and not batch.causal[0] and batch.window[0] == UNBOUNDED:
        return bool(batch.key_lens[:count].all())
    return bool((first_position >= 0).all())


class LiveRun:
    """The `Run` of a plain, paged batch."""

    def __init__(self, batch: Batch, layer: Layer, block_table: torch.Tensor) -> None:
        live, count = batch.live, np.count_nonzero(batch.query_lens)  # padding follows the real sequences
        assert live.query_starts is not None and live.key_lens is not None and layer.block_size is not None
        self._layer, self._query_lens = layer, batch.query_lens[:count]
        self._query_starts, self._key_lens = live.query_starts[: count + 1], live.key_lens[:count]
        self._table = block_table[:count]
        # Only a uniform batch is ever captured, and its replays may be longer, or end in padding.
        self._may_replay = bool((self._query_lens == self._query_lens[0]).all())
        self._most_keys = block_table.shape[1] * layer.block_size
        if not self._may_replay:  # a drafter's keys can outrun the host's lengths
            self._most_keys = min(self._most_keys, max(int(batch.key_lens.max()), live.most_keys))
        self._most_blocks = -(-self._most_keys // layer.block_size)

        reach = None if batch.window[0] == UNBOUNDED else int(batch.window[0]) - 1
        causal, both_ways = Band(reach, 0), Band(reach, reach)
        self._attend: Callable[..., torch.Tensor]
        if live.causal is None:
            self._attend = self._call(causal if batch.causal[0] else both_ways)
        elif self._query_lens.max() == 1:  # the last token sees the same keys under either flag
            self._attend = self._call(causal)
        elif operators.takes("dynamic_causal"):
            options = steer(
                layer, causal if reach is None else both_ways, self._query_lens, prefill_only=True
            )
            self._attend = partial(self._one_launch, live.causal[:count], options)
        else:
            self._attend = partial(
                self._two_launches, live.causal[:count], self._call(causal), self._call(both_ways)
            )

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor, scoring: Scoring
    ) -> None:
        if (result := self._attend(self._key_lens, query, key, value, out, scoring)) is not out:
            out.copy_(result)
        if self._may_replay:
            padding = (self._key_lens == 0)[:, None, None, None]
            out.unflatten(0, (len(padding), -1)).masked_fill_(padding, 0)

    def _call(self, band: Band) -> Callable[..., torch.Tensor]:
        """A `piecewise.Call` that takes the key lengths first."""
        if needs_single_rows(self._layer, band):
            return partial(self._single_rows, steer(self._layer, band, np.ones(1, np.int64)))
        return partial(self._sequences, steer(self._layer, band, self._query_lens))

    def _sequences(self, options: dict, key_lens: torch.Tensor, *operands: Any) -> torch.Tensor:
        return operators.attend(
            *operands,
            cu_seqlens_q=self._query_starts,
            seqused_k=key_lens,
            block_table=self._table.contiguous(),
            max_seqlen_k=self._most_keys,
            **options,
        )

    def _single_rows(
        self, options: dict, key_lens: torch.Tensor, query: torch.Tensor, *others: Any
    ) -> torch.Tensor:
        sequence = self._sequence_of_rows(query)
        return operators.attend(
            query,
            *others,
            cu_seqlens_q=torch.arange(len(query) + 1, dtype=torch.int32, device=query.device),
            seqused_k=key_lens.index_select(0, sequence),
            block_table=self._table[:, : self._most_blocks].index_select(0, sequence),
            max_seqlen_k=self._most_keys,
            **options,
        )

    def _one_launch(self, flags: torch.Tensor, options: dict, *arguments: Any) -> torch.Tensor:
        return self._sequences(options | {"dynamic_causal": flags.to(torch.int32)}, *arguments)

    def _two_launches(
        self,
        flags: torch.Tensor,
        causal: Callable[..., torch.Tensor],
        both_ways: Callable[..., torch.Tensor],
        key_lens: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        out: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        """Each launch gives the other's sequences one key, which costs little, and their rows are dropped."""
        is_causal = flags != 0
        behind = causal(torch.where(is_causal, key_lens, 1), query, key, value, out, scoring)
        around = both_ways(torch.where(is_causal, 1, key_lens), query, key, value, None, scoring)
        causal_rows = is_causal.index_select(0, self._sequence_of_rows(query))
        return torch.where(causal_rows[:, None, None], behind, around, out=out)

    def _sequence_of_rows(self, query: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(len(query), dtype=torch.int32, device=query.device)
        return torch.searchsorted(self._query_starts[1:-1], rows, right=True)
