"""The batches that test one layer: at the edges where kernels break, and at a deployment's limits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

from vllm_attn_plugin.checks.limits import Limits
from vllm_attn_plugin.models.spec import MaskRule
from vllm_attn_plugin.visibility.features import Feature
from vllm_attn_plugin.visibility.rule import Visibility

# Larger steps would add seconds to start-up. These still pass 2**14 rows and 2**15 keys.
MOST_ROWS, MOST_KEYS = 2**14 + 3, 2**15 + 3

# Query and key lengths. Decodes come first, where some backends need them.
_Lengths = list[tuple[int, int]]
_PROMPTS = [(20, 20), (70, 70), (1, 1)]
_MIXED = [(1, 131), (36, 140), (20, 20)]


class LayerCase(NamedTuple):
    topic: str
    batch: tuple[Visibility, ...]
    large_scores: bool = False  # also run the case with scores whose exponentials overflow
    blocks: int | None = None  # spread the pages over a cache of this many blocks, up to its last


@dataclass(frozen=True)
class LayerCases:
    mask: MaskRule
    block_size: int | None
    limits: Limits

    def at_edges(self) -> Iterator[LayerCase]:
        """Small batches that between them use every part of the rule that the layer can meet."""
        yield from self._each_direction(_PROMPTS, large_scores=self.block_size is None)
        if self.block_size or self.limits.packs_more_keys:
            yield from self._each_direction(_MIXED, large_scores=True)
        if page := self.block_size:
            # Vendors send a batch of single rows to another kernel.
            decodes = [(1, keys) for keys in (5, page, page + 1, 2 * page, 2 * page + 1)]
            yield from self._each_direction(decodes, large_scores=True)
        if Feature.SPANS in self.mask.features:
            yield from self._spans()
        if Feature.DEVICE_FLAGS in self.mask.features:
            lengths = self.limits.admit([(9, 20 + 37 * n) for n in range(4)], self.block_size)
            flags = (True, False, False, True)
            batch = (self._rule(*pair, causal) for pair, causal in zip(lengths, flags, strict=False))
            yield LayerCase(self._topic("mixed causal"), tuple(batch))

    def at_window(self) -> Iterator[LayerCase]:
        """Batches around the first position at which the window hides a key."""
        if (window := self.mask.window) is None or window >= min(self.limits.keys, MOST_KEYS):
            return
        if self.block_size is None:
            yield from self._each_direction([(window + 8, window + 8)])
        else:
            yield from self._each_direction([(12, window + 8)])
            yield from self._each_direction([(1, window + 1), (1, window + self.block_size)])

    def at_limits(self) -> Iterator[LayerCase]:
        """Batches with the most sequences, rows and keys of one step, and one in the cache's last block."""
        limits, page = self.limits, self.block_size
        rows, keys = min(limits.rows, limits.keys, MOST_ROWS), min(limits.keys, MOST_KEYS)
        short = islice(cycle([(2, 2), (3, 17), (1, 64), (2, 33)]), limits.sequences)
        yield from self._each_direction(sorted(short))
        yield from self._each_direction([(rows, rows)])
        if page:
            decodes = islice(cycle([(1, 1), (1, 31), (1, 64), (1, 65), (1, page + 1)]), limits.sequences)
            yield from self._each_direction(list(decodes))
            yield from self._each_direction([(1, keys), (1, keys // 2)], large_scores=True)
            yield from self._each_direction([(1, 3 * page), (70, keys)], blocks=limits.blocks)

    def _each_direction(
        self, lengths: _Lengths, large_scores: bool = False, blocks: int | None = None
    ) -> Iterator[LayerCase]:
        lengths = self.limits.admit(lengths, self.block_size)
        for feature, causal in ((Feature.CAUSAL, True), (Feature.BIDIRECTIONAL, False)):
            if lengths and feature in self.mask.features:
                batch = tuple(self._rule(*pair, causal) for pair in lengths)
                yield LayerCase(self._topic(feature.name.lower()), batch, large_scores, blocks)

    def _spans(self) -> Iterator[LayerCase]:
        """Batches with spans: two that touch, one in a later chunk, and one as long as the model's own."""
        longest = self.mask.longest_span or min(15, self.mask.window or 15)
        short = min(6, longest)
        for wanted in (
            [(20, 20, [(9 - short, 9), (9, 9 + short)]), (9, 135, [(128, 128 + short)])],
            [(longest + 5, longest + 5, [(3, 3 + longest)])],
        ):
            lengths = self.limits.admit([each[:2] for each in wanted], self.block_size)
            batch = []
            for (rows, keys), (*_, spans) in zip(lengths, wanted, strict=False):
                whole = [(start, end) for start, end in spans if keys - rows <= start and end <= keys]
                rule = self._rule(rows, keys, causal=True)
                batch.append(replace(rule, spans=whole, clamp_spans=self.mask.clamp_spans))
            yield LayerCase(self._topic("causal") + ", spans", tuple(batch))

    def _rule(self, rows: int, keys: int, causal: bool) -> Visibility:
        return Visibility(
            rows, keys, causal=causal, window=self.mask.window, prefix=4 * self.mask.keeps_prompt
        )

    def _topic(self, direction: str) -> str:
        return direction + ", window" * (self.mask.window is not None) + ", prefix" * self.mask.keeps_prompt
