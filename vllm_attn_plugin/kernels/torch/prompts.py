"""Long causal prompts on the CPU, whose flash operator is fastest on many rows with no mask.

A row's keys are up to three parts, each a plain call: the cached ones, the causal triangle, and the
rest of its span. Their log-sum-exps say how to weigh them.
"""

import numpy as np
import torch

from vllm_attn_plugin.kernels.cache import CacheReader
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.piecewise import with_positive_scale
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.visibility.batch import Bools, HostBatch
from vllm_attn_plugin.visibility.features import Feature

MIN_ROWS = 512


def are_long_prompts(batch: HostBatch, layer: LayerShape) -> Bools:
    if layer.device.type != "cpu" or layer.features - {Feature.FP8}:
        return np.zeros(len(batch), np.bool_)
    fits = (batch.query_lens >= MIN_ROWS) & (batch.query_lens <= batch.key_lens)
    return fits & batch.causal & (batch.window >= batch.key_lens)


class Prompt:
    def __init__(
        self, batch: HostBatch, sequence: int, layer: LayerShape, block_table: torch.Tensor | None
    ) -> None:
        self._rows = slice(*batch.query_starts[sequence : sequence + 2].tolist())
        self._cached = cached = int(batch.key_lens[sequence] - batch.query_lens[sequence])
        spans = batch.spans[batch.spans[:, 0] == sequence, 1:].clip(min=cached) - cached
        self._spans = [(start, end) for start, end in spans.tolist() if end - start > 1]
        positions = torch.arange(batch.key_lens[sequence], device=layer.device)
        if block_table is None or (size := layer.block_size) is None:
            self._read = CacheReader(int(batch.key_starts[sequence]) + positions, 0)
        else:
            self._read = CacheReader(block_table[sequence, positions // size].long(), positions % size)

    def __repr__(self) -> str:
        return f"Prompt(rows={self._rows}, cached={self._cached}, spans={self._spans})"

    def attend(self, operands: Operands) -> None:
        """Write the prompt's result, from paged keys. Works on `[group, kv_heads, tokens, head_size]`."""
        query, key, value, out, scoring = operands
        q, result = (
            each[self._rows].unflatten(1, (key.shape[2], -1)).transpose(0, 2) for each in (query, out)
        )
        q, scale = with_positive_scale(q.contiguous(), scoring.scale * scoring.k_scale)
        keys = [self._read(cache).to(q.dtype) for cache in (key, value)]

        def part(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> list[torch.Tensor]:
            k, v = (each.expand(len(q), -1, -1, -1) for each in (k, v))
            flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
            values, log_total = flash(q, k, v, is_causal=causal, scale=scale)
            return [values, log_total[..., None]]

        (old_k, k), (old_v, v) = (each.tensor_split([self._cached], 1) for each in keys)
        total = part(q, k, v, True)
        if self._cached:
            total[0] = total[0].float()
            _merge(total, part(q, old_k, old_v, False))
        for start, end in self._spans:
            # In reverse order, the keys after each row are a causal triangle too.
            rows, later = slice(start, end - 1), slice(start + 1, end)
            backwards = part(q[:, :, rows].flip(2), k[:, later].flip(1), v[:, later].flip(1), True)
            _merge([each[:, :, rows] for each in total], [each.flip(2) for each in backwards])
        result.copy_(total[0] if scoring.v_scale == 1 else total[0] * scoring.v_scale)


def _merge(total: list[torch.Tensor], other: list[torch.Tensor]) -> None:
    (values, log_total), (other_values, other_log_total) = total, other
    values.copy_(values.float().lerp(other_values.float(), torch.sigmoid(other_log_total - log_total)))
    log_total.copy_(torch.logaddexp(log_total, other_log_total))
