"""One step's metadata, and its lowerings. It needs no vLLM, so the benchmark can time it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.route import Route
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import Direction, MaskRule
from vllm_attn_plugin.visibility.batch import Ints
from vllm_attn_plugin.visibility.device_batch import DeviceBatch


class StepLengths(NamedTuple):
    """A step's sequence lengths, as vLLM gives them. Each array may have entries beyond `sequences`."""

    sequences: int
    host_starts: Ints  # this and `key_bounds` are copies, as vLLM rewrites its own
    key_bounds: Ints
    bounds_are_exact: bool
    most_keys: int
    query_starts: torch.Tensor
    key_lens: torch.Tensor
    causal: bool | torch.Tensor
    prefix: torch.Tensor | None

    def batch(self) -> DeviceBatch:
        count = self.sequences
        starts = self.host_starts[: count + 1].astype(np.int64)
        return DeviceBatch(
            query_lens=starts[1:] - starts[:-1],
            query_starts=self.query_starts[: count + 1],
            key_lens=self.key_lens[:count],
            key_bounds=self.key_bounds[:count].astype(np.int64),
            bounds_are_exact=self.bounds_are_exact,
            most_keys=self.most_keys,
            causal=self.causal[:count] if isinstance(self.causal, torch.Tensor) else bool(self.causal),
            prefix=self.prefix,
        )

    def are_those_of(self, other: "StepLengths") -> bool:
        """Whether both use the same tensors, which within one pass of the model hold the same numbers."""
        return self.sequences == other.sequences and all(
            getattr(self, name) is getattr(other, name)
            for name in ("query_starts", "key_lens", "causal", "prefix")
        )


@dataclass
class Step:
    """One step's attention metadata, which the layers of one cache group share."""

    lengths: StepLengths
    block_table: torch.Tensor
    # vLLM sets these two by name: cross attention writes `slot_mapping`, and before 0.36 Gemma 4 clears
    # `mm_prefix_range` for its full layers.
    slot_mapping: torch.Tensor
    mm_prefix_range: Ints | None  # rows of (sequence, start, end)
    _lowerings: dict[tuple, Lowering] = field(default_factory=dict)

    @classmethod
    def of(cls, common: Any, bounds_are_exact: bool = True, prefix: torch.Tensor | None = None) -> Self:
        """The step for vLLM's `CommonAttentionMetadata`. It does not wait for the device."""
        count, most_keys = common.num_reqs, common.max_seq_len
        if common.seq_lens_cpu_upper_bound is None:
            key_bounds, bounds_are_exact = np.full(count, most_keys), False
        else:
            key_bounds = common.seq_lens_cpu_upper_bound.numpy().copy()
        lengths = StepLengths(
            count,
            common.query_start_loc_cpu.numpy().copy(),
            key_bounds,
            bounds_are_exact,
            most_keys,
            common.query_start_loc,
            common.seq_lens,
            common.causal,
            prefix,
        )
        spans = _spans(common.mm_req_doc_ranges, key_bounds) if common.mm_req_doc_ranges else None
        return cls(lengths, common.block_table_tensor, common.slot_mapping, spans)

    @cached_property
    def batch(self) -> DeviceBatch:
        """The batch, without the window and spans, which differ by layer. Lazy: graph replays need none."""
        return self.lengths.batch()

    def lowering(
        self, mask: MaskRule, shape: LayerShape, route: Route, others: Iterable["Step"] = ()
    ) -> Lowering:
        """The lowering for this kind of layer, made once. It may be borrowed from the pass's `others`."""
        kind = (mask, shape, route.asked, self.mm_prefix_range is None)
        if (known := self._lowerings.get(kind)) is None:
            if not shape.paged:
                known = route.lower(self._batch_for(mask, paged=False), shape, None)
            elif (known := self._borrowed(kind, others)) is None:
                known = route.lower(self._batch_for(mask, paged=True), shape, self.block_table)
            self._lowerings[kind] = known
        return known

    def _borrowed(self, kind: tuple, others: Iterable["Step"]) -> Lowering | None:
        """Another cache group's lowering, if that group differs from this one only in its block table."""
        spans = self.mm_prefix_range
        for other in others:
            if (theirs := other._lowerings.get(kind)) and self.lengths.are_those_of(other.lengths):
                same_spans = spans is None or np.array_equal(spans, other.mm_prefix_range)  # type: ignore[arg-type]
                return theirs.with_table(self.block_table) if same_spans else None
        return None

    def _batch_for(self, mask: MaskRule, paged: bool) -> DeviceBatch:
        batch = self.batch
        changes: dict[str, Any] = {} if mask.window is None else {"window": mask.window}
        # A step's metadata is shared, so it can hold what is meant for other layers.
        if mask.direction in (Direction.CAUSAL, Direction.BIDIRECTIONAL):
            causal = mask.direction is Direction.CAUSAL
            changes |= {} if batch.causal is causal else {"causal": causal}
        if batch.prefix is not None and not mask.keeps_prompt:
            changes["prefix"] = None
        if mask.spans and self.mm_prefix_range is not None:
            changes |= {"spans": self.mm_prefix_range, "clamp_spans": mask.clamp_spans}
        if not paged:  # without a cache, a sequence has one key for each query row
            changes |= {"key_bounds": batch.query_lens, "bounds_are_exact": True, "most_keys": 0}
        return replace(batch, **changes) if changes else batch


def _spans(inclusive_ranges: dict[int, list[tuple[int, int]]], key_lens: Ints) -> Ints | None:
    """The spans that this step reaches. vLLM also lists those of chunks still to come."""
    listed = [(row, start, end + 1) for row, ranges in inclusive_ranges.items() for start, end in ranges]
    if not listed:
        return None
    spans = np.array(sorted(listed), np.int64)
    spans = spans[spans[:, 1] < np.minimum(key_lens[spans[:, 0]], spans[:, 2])]
    # If a scheduler has cut a span, its request has failed by now, but the step still runs.
    spans[:, 2] = np.minimum(spans[:, 2], key_lens[spans[:, 0]])
    return spans
