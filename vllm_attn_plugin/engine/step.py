"""One step's metadata, and the plans made from it. It needs no vLLM, so the benchmark can time it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.plan import Plan
from vllm_attn_plugin.kernels.selection import warn_once
from vllm_attn_plugin.visibility.batch import Batch, Ints, Live


class LayerRule(NamedTuple):
    """The part of the rule that a layer fixes. The step brings the rest."""

    decoder: bool  # other layers are bidirectional, whatever the step's flag says
    window: int | None = None
    clamp_spans: bool = False
    keeps_prompt: bool = False  # R-SWA: the prompt stays visible outside the window


@dataclass
class Step:
    query_lens: Ints
    key_lens: Ints
    causal: bool
    live: Live
    block_table: torch.Tensor
    # vLLM's cross attention writes this field, and Gemma 4 clears the next for its full layers.
    slot_mapping: torch.Tensor
    mm_prefix_range: Ints | None  # rows of (sequence, start, end)
    _plans: dict[tuple, tuple[Plan, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, common: Any, host_key_lens_exact: bool = True, prefix: torch.Tensor | None = None) -> "Step":
        """From vLLM's `CommonAttentionMetadata`, without waiting for the device."""
        count = common.num_reqs
        on_host = common.seq_lens if common.seq_lens.is_cpu else common.seq_lens_cpu_upper_bound
        if on_host is None:
            key_lens, host_key_lens_exact = np.full(count, common.max_seq_len), False
        else:
            key_lens = on_host.numpy()[:count].astype(np.int64)
        starts = common.query_start_loc_cpu.numpy()[: count + 1].astype(np.int64)
        flags = common.causal[:count] if isinstance(common.causal, torch.Tensor) else None
        on_device = (common.query_start_loc[: count + 1], common.seq_lens[:count], flags, prefix)
        live = Live(*on_device, host_key_lens_exact, most_keys=common.max_seq_len)
        return cls(
            query_lens=starts[1:] - starts[:-1],
            key_lens=key_lens,
            causal=flags is not None or bool(common.causal),
            live=live,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            mm_prefix_range=_spans(common.mm_req_doc_ranges, key_lens),
        )

    def plan(self, rule: LayerRule, layer: Layer, kernel: Kernel, strict: bool) -> tuple[Plan, int]:
        """The plan for layers of this kind, lowered when the first asks, and its number of rows."""
        kind = (rule, layer, self.mm_prefix_range is None)
        if (known := self._plans.get(kind)) is None:
            batch = self.batch(rule, layer.paged)
            plan = Plan(batch, layer, self.block_table if layer.paged else None, kernel, strict)
            known = self._plans[kind] = plan, batch.num_rows
        return known

    def batch(self, rule: LayerRule, paged: bool) -> Batch:
        if not rule.decoder:
            key_lens = self.key_lens if paged else self.query_lens
            live = replace(self.live, causal=None, prefix=None) if paged else Live(self.live.query_starts)
            return Batch.uniform(self.query_lens, key_lens, causal=False, window=rule.window, live=live)
        return Batch.uniform(
            self.query_lens,
            self.key_lens,
            causal=self.causal,
            window=rule.window,
            spans=() if self.mm_prefix_range is None else self.mm_prefix_range,
            clamp_spans=rule.clamp_spans,
            live=self.live,
        )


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
