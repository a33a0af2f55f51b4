"""One step's metadata, and its lowerings. It needs no vLLM, so the benchmark can time it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.route import Route, warn_once
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import Direction, MaskRule
from vllm_attn_plugin.visibility.batch import Ints
from vllm_attn_plugin.visibility.device_batch import DeviceBatch


@dataclass
class Step:
    batch: DeviceBatch  # without what differs between layers: the window and the spans
    block_table: torch.Tensor
    # vLLM's cross attention writes this field, and Gemma 4 clears the next for its full layers.
    slot_mapping: torch.Tensor
    mm_prefix_range: Ints | None  # rows of (sequence, start, end)
    _lowerings: dict[tuple, Lowering] = field(default_factory=dict)

    @classmethod
    def of(cls, common: Any, bounds_are_exact: bool = True, prefix: torch.Tensor | None = None) -> "Step":
        """From vLLM's `CommonAttentionMetadata`, without waiting for the device."""
        count = common.num_reqs
        if common.seq_lens_cpu_upper_bound is None:
            key_bounds, bounds_are_exact = np.full(count, common.max_seq_len), False
        else:
            key_bounds = common.seq_lens_cpu_upper_bound.numpy()[:count].astype(np.int64)
        starts = common.query_start_loc_cpu.numpy()[: count + 1].astype(np.int64)
        batch = DeviceBatch(
            query_lens=starts[1:] - starts[:-1],
            query_starts=common.query_start_loc[: count + 1],
            key_lens=common.seq_lens[:count],
            key_bounds=key_bounds,
            bounds_are_exact=bounds_are_exact,
            most_keys=common.max_seq_len,
            causal=common.causal[:count] if isinstance(common.causal, torch.Tensor) else bool(common.causal),
            prefix=prefix,
        )
        spans = _spans(common.mm_req_doc_ranges, key_bounds)
        return cls(batch, common.block_table_tensor, common.slot_mapping, spans)

    def lowering(self, mask: MaskRule, shape: LayerShape, route: Route) -> Lowering:
        """Made when the first layer of this kind asks."""
        kind = (mask, shape, route.asked, self.mm_prefix_range is None)
        if (known := self._lowerings.get(kind)) is None:
            table = self.block_table if shape.paged else None
            known = self._lowerings[kind] = route.lower(self._batch_for(mask, shape.paged), shape, table)
        return known

    def _batch_for(self, mask: MaskRule, paged: bool) -> DeviceBatch:
        batch, changes = self.batch, dict[str, Any](window=mask.window)
        if mask.direction is Direction.BIDIRECTIONAL:  # vLLM can leave the step's flag set for such a layer
            changes |= {"causal": False, "prefix": None}
        elif self.mm_prefix_range is not None:
            changes |= {"spans": self.mm_prefix_range, "clamp_spans": mask.clamp_spans}
        if not paged:  # its keys are its rows
            changes |= {"key_bounds": batch.query_lens, "bounds_are_exact": True, "most_keys": 0}
        return replace(batch, **changes)


def _spans(inclusive_ranges: dict[int, list[tuple[int, int]]] | None, key_lens: Ints) -> Ints | None:
    """vLLM lists all of a request's spans, those of chunks still to come too."""
    listed = [
        (row, start, end + 1) for row, ranges in (inclusive_ranges or {}).items() for start, end in ranges
    ]
    if not listed:
        return None
    spans = np.array(sorted(listed), np.int64)
    spans = spans[spans[:, 1] < np.minimum(key_lens[spans[:, 0]], spans[:, 2])]
    cached = key_lens[spans[:, 0]]
    if (spans[:, 2] > cached).any():
        # vLLM's scheduler, as we configure and patch it, makes no such cut. Another one may.
        problem = (
            "A prefill chunk ended inside a bidirectional span, whose first tokens therefore miss its last. "
            "Use vLLM's own scheduler, or pass --no-enable-chunked-prefill."
        )
        if settings.strict():
            raise RuntimeError(problem)
        warn_once(problem)
        spans[:, 2] = np.minimum(spans[:, 2], cached)
    return spans
