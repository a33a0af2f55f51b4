"""One case on the real device, through a scratch cache. Each test says what is wrong, or returns None."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch

from vllm_attn_plugin.checks.case import FINITE_POISON, Case, Inputs, mismatch, shuffled_pages
from vllm_attn_plugin.checks.probe import describe_keys, seen_keys
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.cache import quantise
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.device_batch import Batch, DeviceBatch
from vllm_attn_plugin.visibility.reference import dense_mask

# caches(blocks) gives zeroed keys and values, each `[blocks, block_size, kv_heads, head_size]`.
Caches = Callable[[int], tuple[torch.Tensor, torch.Tensor]]

# Beyond this many keys, only which of them each row sees is checked. Their numbers would take too long.
MAX_NUMERIC_KEYS = 512


class Trial:
    def __init__(self, case: Case, layer: LayerShape, writer: Kernel, caches: Caches | None) -> None:
        self._case, self._layer, self._writer, self._caches = case, layer, writer, caches
        self._scoring, batch = case.scoring(layer.device), HostBatch.of(case.batch)
        self._batch: Batch = batch
        self._table: torch.Tensor | None = None
        if layer.block_size is not None:
            table, self._slots, self._blocks = shuffled_pages(batch.key_lens.tolist(), layer.block_size)
            self._table = table.to(layer.device)
            if caches is not None:
                self._batch = DeviceBatch.of(batch, layer.device)
        self._is_small = batch.key_lens.sum() <= MAX_NUMERIC_KEYS

    def wrong_write(self) -> str | None:
        if self._table is None or not self._is_small:
            return None
        inputs = self._inputs
        for name, rows, cache in zip(
            ("key", "value"), inputs.packed, self._stored(*inputs.packed), strict=True
        ):
            scale = self._scoring.k_scale if name == "key" else self._scoring.v_scale
            actual = cache.cpu().float().flatten(0, 1)
            expected = torch.zeros_like(actual)
            expected[self._slots] = quantise(rows, cache.dtype, scale).float()
            if len(slots := (actual != expected).flatten(1).any(1).nonzero()):
                return f"its cache write left the wrong {name} in slot {int(slots[0])}"
        return None

    def wrong_keys(self, runner: Kernel) -> str | None:
        case, scoring = self._case, self._scoring
        if scoring.alibi_slopes is not None:  # they would round far keys' weights to zero
            scoring = replace(scoring, alibi_slopes=torch.zeros_like(scoring.alibi_slopes))
        query = torch.zeros(self._batch.num_rows, case.heads, case.head_size)

        def attend(values: torch.Tensor) -> torch.Tensor:
            return self._attend(
                runner, query, values.new_zeros(*values.shape[:2], case.head_size), values, scoring
            )

        for rule, seen in zip(
            case.batch, seen_keys(attend, case.batch, case.kv_heads, self._layer.value_size), strict=True
        ):
            expected = dense_mask(rule)
            for row in (seen != expected).any(1).nonzero().flatten().tolist():
                return (
                    f"under the rule '{case.topic}', row {row} of {rule} saw keys {describe_keys(seen[row])} "
                    f"instead of {describe_keys(expected[row])}"
                )
        return None

    def wrong_numbers(self, runner: Kernel) -> str | None:
        if not self._is_small:
            return None
        inputs = self._inputs
        actual = self._attend(runner, inputs.query, *inputs.packed, self._scoring)
        if (fault := mismatch(actual, inputs.reference())) is None:
            return None
        options = "".join(sorted(f" with {feature.value}" for feature in self._layer.features))
        return f"under the rule '{self._case.topic}'{options}, rows saw the right keys, but {fault}"

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs.of(self._case, self._layer.dtype, torch.device("cpu"), FINITE_POISON)

    def _attend(
        self, runner: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        query = self._on_device(query)
        out = query.new_full((*query.shape[:2], value.shape[-1]), torch.nan)
        runner.lower(self._batch, self._layer, self._table).run(
            Operands(query, *self._stored(key, value), out, scoring)
        )
        return out

    def _stored(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self._layer
        if layer.block_size is None:
            return self._on_device(key), self._on_device(value)
        if self._caches is not None:
            caches = self._caches(self._blocks)
        else:
            zeros = partial(
                torch.zeros, self._blocks, layer.block_size, dtype=layer.kv_dtype, device=layer.device
            )
            caches = (zeros(*key.shape[1:]), zeros(*value.shape[1:]))
        # The last row is padding, as in an engine's step. It must be written nowhere.
        key, value = (
            self._on_device(torch.cat([rows, rows.new_ones(1, *rows.shape[1:])])) for rows in (key, value)
        )
        slots = torch.cat([self._slots, torch.tensor([-1])]).to(layer.device)
        self._writer.write_cache(key, value, *caches, slots, self._scoring)
        return caches

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._layer.dtype).to(self._layer.device)  # not every device converts float64
