"""Runs one of the model's real latent layers on marked vectors, in the highest blocks of its own cache."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.attention import MLAAttention

from vllm_attn_plugin.checks.latent_check import AHEAD, LatentCheck, MarkedRow
from vllm_attn_plugin.engine.probe.probe_steps import NotProbedError, ProbeSteps
from vllm_attn_plugin.engine.probe.probed_layer import ProbedLayer
from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.kernels.latent.call import slots_of
from vllm_attn_plugin.kernels.latent.formats import write_vectors
from vllm_attn_plugin.models.spec import LayerSpec
from vllm_attn_plugin.visibility.rule import Visibility

IN_AN_IMAGE = 1900


@dataclass(frozen=True, eq=False)
class _Pages:
    """One sequence's pages of one cache, and the metadata of its step."""

    cache: torch.Tensor
    table: torch.Tensor
    metadata: Any

    def slots(self, numbers: list[int]) -> torch.Tensor:
        positions = torch.tensor([numbers], dtype=torch.long, device=self.table.device)
        return slots_of(positions, self.table, self.cache.shape[1])[0].long()


class LatentProbe:
    """The cache must be idle. The blocks that it borrows are left zeroed."""

    def __init__(self, steps: ProbeSteps, name: str, spec: LayerSpec) -> None:
        self.steps, self.name, self.spec, self.config = steps, name, spec, steps.config
        self.layers = self.config.compilation_config.static_forward_context
        self.layer = self.layers.get(name)
        self.is_v4 = hasattr(self.layer, "swa_cache_layer") and hasattr(self.layer, "forward_mqa")
        if forecast_of(self.config).fused_latent or not (self.is_v4 or isinstance(self.layer, MLAAttention)):
            raise NotProbedError("its operator takes hidden states, so only its block can be compared")
        steps.check_reachable()
        if "fp4" in self.layer.kv_cache_dtype:
            raise NotProbedError(f"its {self.layer.kv_cache_dtype} cache does not keep values exactly")

    def run(self) -> tuple[str | None, str]:
        """What is wrong, if anything, and else what is worth showing."""
        layer, spec, model = self.layer, self.spec, self.config.model_config
        assert spec.latent and spec.scores.scale
        size, sinks = (layer.head_dim, layer.attn_sink.detach()) if self.is_v4 else (layer.kv_lora_rank, None)
        check = LatentCheck(spec.latent, spec.mask.window, spec.scores.scale, size, sinks)
        last, shown = min(model.max_model_len, *map(self._capacity, self._cache_names)) - 1 - AHEAD, ""
        rows = [(position, False) for position in {min(3, last), min(300, last), last}]
        rows += [(last, True)] * self.is_v4  # it has other code for prompts
        if forecast_of(self.config).reading.is_stated and last > IN_AN_IMAGE:
            rows.append((IN_AN_IMAGE, True))
            shown = f"row {IN_AN_IMAGE}, inside an image, saw {check.seen(check.row(IN_AN_IMAGE))}"
        for position, in_prompt in rows:
            row = check.row(position)
            attend = partial(self._attend_v4, row, in_prompt) if self.is_v4 else partial(self._attend, row)
            if wrong := check.wrong(row, attend, spec.num_heads):
                return wrong, ""
        return None, shown

    @property
    def _cache_names(self) -> list[str]:
        """The layers whose caches it reads: that of tokens, then any of groups."""
        if not self.is_v4:
            return [self.name]
        groups = getattr(self.layer, "compressed_cache_prefix", None) or self.name
        return [
            self.layer.swa_cache_layer.prefix,
            *[groups] * bool(self.spec.latent and self.spec.latent.ratio),
        ]

    def _capacity(self, name: str) -> int:
        """The longest sequence that the layer's cache could hold."""
        owner = ProbedLayer(self.steps, name, self.spec)
        if (
            self.is_v4 and name == self._cache_names[0]
        ):  # a window needs few blocks, however long a sequence is
            return self.config.model_config.max_model_len
        return ((owner.blocks or 1) - 1) // len(self._cache_names) * (owner.shape.block_size or 0)

    def _pages(self, name: str, step: Visibility, top: int, undo: ExitStack) -> _Pages:
        """Borrow blocks, highest first. Caches of different layers share memory, so `top` blocks are left."""
        owner, device = ProbedLayer(self.steps, name, self.spec), self.steps.device
        size, cache = owner.shape.block_size or 1, self.layers[name].kv_cache
        count = -(-(step.key_len + AHEAD) // size)
        behind = step.key_len - step.query_len - (self.spec.mask.window or 0) - size
        first = max(behind // size, 0) if self.is_v4 and name == self._cache_names[0] else 0
        blocks = (owner.blocks or 0) - 1 - top - torch.arange(count - first, device=device)
        if len(blocks) + top >= (owner.blocks or 0):
            raise NotProbedError(f"its cache of {owner.blocks} blocks is too small")
        # As wide as a runner's, which some builders copy into a buffer.
        width = (
            -(-self.config.model_config.max_model_len // 128) * 128 // min(size, 128) // max(size // 128, 1)
        )
        table = torch.zeros(1, max(width, count), dtype=torch.int32, device=device)
        table[0, first:count] = blocks
        used = cache[int(blocks[-1]) : int(blocks[0]) + 1]
        undo.callback(used.zero_().zero_)
        positions = torch.arange(step.key_len - step.query_len, step.key_len, device=device)
        slots = slots_of(positions[None], table, size)[0].to(self.steps.policy.slot_dtype)
        metadata = self.steps.metadata(owner.builder, self.layer, self.spec, [step], table, slots)
        return _Pages(cache, table, metadata)

    def _running(self, metadata: dict[str, Any], row: MarkedRow, rows: int, undo: ExitStack) -> None:
        """Plant the row's list, and enter the step's context."""
        holder = self.layer if self.is_v4 else self.layer.impl
        if self.spec.latent and self.spec.latent.top_k:
            lists = holder.topk_indices_buffer[:rows].fill_(-1)
            lists[0, : len(row.chosen)] = torch.tensor(row.chosen, dtype=lists.dtype)
        undo.enter_context(self.steps.context(metadata, rows))

    def _attend(self, row: MarkedRow, query: torch.Tensor) -> torch.Tensor:
        layer, like = self.layer, {"device": self.steps.device, "dtype": self.spec.dtype}
        with ExitStack() as undo:
            pages = self._pages(self.name, Visibility(1, row.position + 1), 0, undo)
            latents, rotated = (
                each.to(**like).contiguous()
                for each in row.marks(layer.head_size)[0].split(
                    [layer.kv_lora_rank, layer.qk_rope_head_dim], 1
                )
            )
            stored = (pages.cache, pages.slots(row.tokens), layer.kv_cache_dtype, layer._k_scale)
            layer.impl.do_kv_cache_update(latents, rotated[:, None], *stored)
            self._running({self.name: pages.metadata}, row, 1, undo)
            is_plain_fp8 = layer.kv_cache_dtype in ("fp8", "fp8_e4m3")
            if is_plain_fp8 and layer.impl.supports_quant_query_input:
                raise NotProbedError("its backend takes queries in fp8")
            if layer.impl.is_sparse:
                layer.impl.record_logical_topk_ready()
            cache = pages.cache.view(torch.float8_e4m3fn) if is_plain_fp8 else pages.cache
            parts = (query[None].to(**like), torch.zeros(1, len(query), layer.qk_rope_head_dim, **like))
            out = layer.impl.forward_mqa(parts, cache, pages.metadata, layer)[0]
            return out.reshape(-1, layer.kv_lora_rank)[: len(query)].cpu()

    def _attend_v4(self, row: MarkedRow, in_prompt: bool, query: torch.Tensor) -> torch.Tensor:
        layer, rows, device = self.layer, 1 + AHEAD * in_prompt, self.steps.device
        end = row.position + rows
        spans = [(row.position, end)] if row.position == IN_AN_IMAGE and in_prompt else []
        with ExitStack() as undo:
            metadata, top = {}, 0
            parts = zip(self._cache_names, (row.tokens, row.groups), row.marks(layer.head_dim), strict=False)
            for name, numbers, marks in parts:
                pages = self._pages(name, Visibility(rows, end, spans=spans), top, undo)
                slots = pages.slots(numbers)
                # Tokens far behind the window have no block.
                write_vectors(pages.cache, slots.where(slots >= pages.cache.shape[1], -1), marks.to(device))
                metadata[name], top = pages.metadata, top + int(pages.table.count_nonzero())
            self._running(metadata, row, rows, undo)
            queries = torch.zeros(
                rows, layer.padded_heads, layer.head_dim, dtype=self.spec.dtype, device=device
            )
            queries[0, : len(query)], out = query, torch.zeros_like(queries)
            layer.forward_mqa(queries, queries[:, 0], torch.arange(row.position, end, device=device), out)
            return out[0, : len(query)].cpu()
