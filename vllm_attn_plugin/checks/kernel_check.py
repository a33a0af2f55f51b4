"""The self-check of one batch on one kernel, on the real device and through a scratch cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from vllm_attn_plugin.checks.layer_cases import LayerCase
from vllm_attn_plugin.checks.rule_check import RuleCheck, WrongKeys
from vllm_attn_plugin.checks.sample import MARK, Sample
from vllm_attn_plugin.checks.shuffled_pages import ShuffledPages
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.cache import CacheReader, CacheWrite, quantise, store_rows
from vllm_attn_plugin.kernels.lowering import Lowering, Operands
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.device_batch import DeviceBatch

# caches(blocks) gives zeroed keys and values, each `[blocks, block_size, kv_heads, head_size]`.
Caches = Callable[[int], tuple[torch.Tensor, torch.Tensor]]

# About this many of a large cache's blocks are read back.
MOST_READ_BLOCKS = 16


@dataclass(frozen=True, eq=False)
class KernelCheck:
    """Tests a kernel's cache write and its result on one case. Each test says what is wrong, or returns None.

    With `caches`, a paged batch reaches the kernel as a `DeviceBatch`, as it does in an engine.
    """

    case: LayerCase
    layer: LayerShape
    scoring: Scoring
    writer: Kernel
    caches: Caches | None = None

    def wrong_write(self) -> str | None:
        if self._pages is None:
            return None
        sample, (table, slots, blocks) = Sample.noise(self._batch, self.layer, self.scoring), self._pages
        caches, size = self._stored(*sample.tensors()[1:]), self.layer.block_size or 0
        used = table.unique().long()
        read = torch.cat([used[:: -(-len(used) // MOST_READ_BLOCKS)], torch.tensor([0, blocks - 1])]).unique()
        read_slots = (read[:, None] * size + torch.arange(size)).flatten()
        reader = CacheReader(
            (read_slots // size).to(self.layer.device), (read_slots % size).to(self.layer.device)
        )
        is_read = torch.isin(slots, read_slots)
        for name, cache, words, scale, unwritten in (
            ("key", caches[0], sample.key, self.scoring.k_scale, 0),
            ("value", caches[1], sample.value, self.scoring.v_scale, MARK),
        ):
            actual = reader(cache).cpu().float().transpose(0, 1)
            expected = torch.full_like(actual, unwritten)
            written = quantise(words, cache.dtype, scale).float()[sample.key_words[is_read]]
            expected[torch.searchsorted(read_slots, slots[is_read])] = written
            if len(wrong := read_slots[(actual != expected).flatten(1).any(1)]):
                return f"its cache write left the wrong {name} in slot {int(wrong[0])}"
        return None

    def wrong_result(self, runner: Kernel) -> str | None:
        batch = self._batch
        is_served = self.caches is not None and self.layer.paged
        lowering = runner.lower(
            DeviceBatch.of(batch, self.layer.device) if is_served else batch,
            self.layer,
            self._pages.table.to(self.layer.device) if self._pages else None,
        )
        rule_check = RuleCheck(partial(self._attend, lowering), self.case.batch, self.layer, self.scoring)
        if (wrong := rule_check.wrong(self.case.large_scores)) is None:
            return None
        if isinstance(wrong, WrongKeys):
            rule, row, seen, wanted = wrong
            text = f"row {row} of {rule} saw keys {seen} instead of {wanted}"
        else:
            text = wrong.text
        return f"under the rule '{self.case.topic}', {text}"

    @cached_property
    def _batch(self) -> HostBatch:
        return HostBatch.of(self.case.batch)

    @cached_property
    def _pages(self) -> ShuffledPages | None:
        size = self.layer.block_size
        return None if size is None else ShuffledPages.of(self.case.batch, size, self.case.blocks)

    @cached_property
    def _scratch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The scratch caches. Blocks that the batch may use hold zero keys, and values that show if seen."""
        assert self._pages and self.layer.block_size
        layer, size, (table, _, blocks) = self.layer, self.layer.block_size, self._pages
        sizes = (layer.head_size, layer.value_size)
        empty = partial(
            torch.empty, blocks, size, layer.num_kv_heads, dtype=layer.kv_dtype, device=layer.device
        )
        key, value = self.caches(blocks) if self.caches else (empty(sizes[0]), empty(sizes[1]))
        touched = torch.cat([table.flatten().long(), torch.tensor([0, blocks - 1])]).unique()
        slots = (touched[:, None] * size + torch.arange(size)).flatten().to(layer.device)
        for cache, filler in ((key, 0.0), (value, MARK)):
            rows = torch.full((1, *cache.shape[2:]), filler, dtype=layer.dtype, device=layer.device)
            store_rows(slots, (rows.expand(len(slots), -1, -1), cache, 1.0))
        return key, value

    def _attend(
        self, lowering: Lowering, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        out = query.new_full((*query.shape[:2], value.shape[-1]), torch.nan)
        lowering.run(Operands(query, *self._stored(key, value), out, self.scoring))
        return out

    def _stored(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._pages is None:
            return key, value
        # The last row is padding, as in an engine's step. It must be written nowhere.
        key, value = (torch.cat([rows, rows.new_ones(1, *rows.shape[1:])]) for rows in (key, value))
        slots = torch.cat([self._pages.slots, torch.tensor([-1])]).to(self.layer.device)
        self.writer.write_cache(CacheWrite(key, value, *self._scratch, slots, self.scoring))
        return self._scratch
