"""One of the model's real layers, run on inputs of our own through whichever backend serves it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType

from vllm_attn_plugin.checks.rule_check import Attend
from vllm_attn_plugin.checks.shuffled_pages import ShuffledPages
from vllm_attn_plugin.engine.probe.probe_steps import NotProbedError, ProbeSteps
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.shape import FP8_DTYPES, LayerShape, Scoring
from vllm_attn_plugin.models.spec import Direction, LayerSpec, ScoreOptions
from vllm_attn_plugin.visibility.rule import Visibility


@dataclass(frozen=True, eq=False)
class ProbedLayer:
    """Runs a layer on borrowed blocks of its own cache, and zeroes them again. The cache must be idle."""

    steps: ProbeSteps
    name: str
    spec: LayerSpec  # as it was built

    def check_reachable(self) -> None:
        layer, stored = self._layer, self.builder.kv_cache_spec.dtype
        is_fp8 = self.spec.kv_dtype in FP8_DTYPES and stored in (torch.uint8, *FP8_DTYPES)
        self.steps.check_reachable()
        if type(layer).forward is not Attention.forward or getattr(layer, "use_alibi_sqrt", False):
            raise NotProbedError(f"this {type(layer).__name__} has a rule of its own")
        if (
            self.spec.cached
            and not is_fp8
            and not (stored == self.spec.kv_dtype and stored.is_floating_point)
        ):
            raise NotProbedError(f"its {layer.kv_cache_dtype} cache does not keep values exactly")
        if self.spec.cached and not hasattr(self._cache_owner.impl, "do_kv_cache_update"):
            raise NotProbedError("its backend has no cache write of its own")

    @cached_property
    def shape(self) -> LayerShape:
        block_size = self.builder.kv_cache_spec.block_size
        return replace(self.spec, block_size=block_size).shape(get_kernel("torch"), self.steps.device)

    @cached_property
    def blocks(self) -> int | None:
        """How many blocks the kernel can address now."""
        if self.shape.block_size is None:
            return None
        runner = self.steps.runner
        growing = getattr(runner, "extensible_kv_cache", None)
        count = growing.num_committed_blocks if growing else runner.kv_cache_config.num_blocks
        return count * (self._group.kv_cache_spec.block_size // self.shape.block_size)

    def scoring(self, scores: ScoreOptions) -> Scoring:
        """`scores` as a `Scoring`, with the sinks, slopes and fp8 scales that only the layer has."""
        layer, per_head = self._layer, []
        for name, is_used in (("sinks", scores.sinks), ("alibi_slopes", scores.alibi)):
            if is_used and getattr(layer.impl, name, None) is None:
                raise NotProbedError(f"its backend does not show its {name}")
            per_head.append(torch.as_tensor(getattr(layer.impl, name)).detach() if is_used else None)
        owner, scale = self._cache_owner, self.spec.scores.scale if scores.scale is None else scores.scale
        scales = (owner._k_scale_float, owner._v_scale_float) if self.spec.kv_dtype in FP8_DTYPES else ()
        assert scale is not None
        return Scoring(scale, scores.softcap, per_head[0], per_head[1], *scales)

    def stores_padding(self) -> bool:
        """Whether a write to slot -1, which marks a graph's padding, lands in the first or last slot."""
        size, spec, blocks, device = self.shape.block_size, self.spec, self.blocks or 0, self.steps.device
        if not size or blocks < 3 or spec.mask.direction is Direction.BIDIRECTIONAL:
            return False
        # One row decodes after the last block and block 0, which hold zeros. Its own key goes to block 1.
        table = torch.tensor([[blocks - 1, 0, 1]], dtype=torch.int32)
        slots = (table.T.long() * size + torch.arange(size)).flatten()[: 2 * size + 1]
        rule = Visibility(1, len(slots), window=spec.mask.window)
        if rule.key_len > self.steps.config.model_config.max_model_len:
            return False
        zeros = partial(torch.zeros, dtype=spec.dtype, device=device)
        key, value = (
            zeros(len(slots), spec.num_kv_heads, each) for each in (spec.head_size, spec.value_size)
        )
        with self._running([rule], ShuffledPages(table, slots, blocks)):
            slots = slots.to(device, self.steps.policy.slot_dtype)
            self._write(slots, key, value)
            self._write(torch.full_like(slots[:1], -1), key[:1], value[:1] + 64)
            query = zeros(1, spec.num_heads * spec.head_size)
            return bool(self._layer(query, key[:1].flatten(1), value[:1].flatten(1)).cpu().any())

    def running(self, rules: Sequence[Visibility], blocks: int | None) -> AbstractContextManager[Attend]:
        """Yield a function that runs the layer on a step of `rules`. Pages spread over `blocks`, if given."""
        return self._running(rules, ShuffledPages.of(rules, self.shape.block_size or 2**10, blocks))

    @contextmanager
    def _running(self, rules: Sequence[Visibility], pages: ShuffledPages) -> Iterator[Attend]:
        steps, size = self.steps, self.shape.block_size
        if size and pages.blocks > (self.blocks or 0):
            raise NotProbedError(f"its cache of {self.blocks} blocks is too small")
        is_new = torch.cat([torch.arange(rule.key_len) >= rule.key_len - rule.query_len for rule in rules])
        slots = pages.slots.to(steps.device, steps.policy.slot_dtype)
        new = is_new.nonzero().flatten().to(steps.device)
        metadata = steps.metadata(
            self.builder, self._layer, self.spec, rules, pages.table.to(steps.device), slots[new]
        )
        rows = sum(rule.query_len for rule in rules)
        with steps.context({self.name: metadata}, rows, slot_mapping={self.name: slots[new]}):
            try:
                yield partial(self._attend, slots, new, (~is_new).nonzero().flatten().to(steps.device))
            finally:
                if size:
                    spec, zeros = self.spec, partial(torch.zeros, dtype=self.spec.dtype, device=steps.device)
                    sizes = (spec.head_size, spec.value_size)
                    self._write(slots, *(zeros(len(slots), spec.num_kv_heads, each) for each in sizes))

    def _attend(
        self,
        slots: torch.Tensor,
        new: torch.Tensor,
        earlier: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> torch.Tensor:
        """Store the keys of earlier steps, then run the layer, which stores this step's."""
        layer = self._layer
        if self.spec.cached and layer.attn_type != AttentionType.ENCODER_DECODER:
            if self._cache_owner is not layer:
                self._write(slots, key, value)
            elif len(earlier):
                self._write(slots[earlier], key[earlier], value[earlier])
            key, value = key[new], value[new]
        return layer(query.flatten(1), key.flatten(1), value.flatten(1)).unflatten(1, (query.shape[1], -1))

    def _write(self, slots: torch.Tensor, *rows: torch.Tensor) -> None:
        owner = self._cache_owner
        owner.impl.do_kv_cache_update(owner, *rows, owner.kv_cache, slots)

    @property
    def _layer(self) -> Any:
        return self.steps.config.compilation_config.static_forward_context[self.name]

    @property
    def _cache_owner(self) -> Any:
        layers = self.steps.config.compilation_config.static_forward_context
        return layers[self._layer.kv_sharing_target_layer_name or self.name]

    @property
    def builder(self) -> Any:
        return self._group.get_metadata_builder(0)

    @cached_property
    def _group(self) -> Any:
        runner = self.steps.runner
        drafting = getattr(getattr(runner, "speculator", None), "attn_groups", ())
        encoding = getattr(getattr(runner, "model_state", None), "encoder_attn_groups", ())
        for groups in (*drafting, *getattr(runner, "attn_groups", ()), encoding):
            for group in groups:
                if self.name in group.layer_names and group.metadata_builders:
                    return group
        raise NotProbedError("the runner has no metadata builder for it")
