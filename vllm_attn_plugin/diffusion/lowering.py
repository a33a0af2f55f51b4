"""Lowers a rule, less the keys that a mask drops, to a plan on one of our kernels."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.checks.limits import Limits
from vllm_attn_plugin.checks.route_table import RouteRow, describe
from vllm_attn_plugin.checks.self_check import SelfCheck
from vllm_attn_plugin.diffusion.masks import ALL_KEYS, KeptKeys
from vllm_attn_plugin.diffusion.rule import Rule
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.lowering import Lowering, NoKeys, Rearranged
from vllm_attn_plugin.kernels.piecewise import ScratchPages
from vllm_attn_plugin.kernels.route import Route
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.models.spec import Direction, LayerSpec, MaskRule
from vllm_attn_plugin.visibility.batch import Bools, HostBatch, Ints, ranges, starts_of
from vllm_attn_plugin.visibility.features import Feature

# What a model may ask of any diffusion layer, whatever the layer's own flag says.
BIDIRECTIONAL, CAUSAL, SPANS = MaskRule(Direction.BIDIRECTIONAL), MaskRule(), MaskRule(spans=True)


class Planned(NamedTuple):
    lowering: Lowering
    route: RouteRow | None  # None if no kernel runs


@dataclass(frozen=True)
class Routes:
    """Finds the routes of one engine's calls, from its selected kernel and what the self-check has found."""

    kernel: Kernel
    strict: bool
    self_check: SelfCheck = field(default_factory=SelfCheck)

    def check(self, layer: LayerShape, causal: bool) -> None:
        """Before serving, run the self-check on what `lower` may plan for a packed `layer`.

        An unsupported rule is reported now only if it is the layer's own, as no call may ask for the others.
        """
        for form, mask in product((layer, self.paged(layer)), (BIDIRECTIONAL, CAUSAL, SPANS)):
            if not self.kernel.unsupported(form, mask.features):
                self._route(LayerSpec.of(form, mask), layer.device)
        self._route(LayerSpec.of(layer, CAUSAL if causal else BIDIRECTIONAL), layer.device)

    def plan(self, batch: HostBatch, layer: LayerShape, table: torch.Tensor | None = None) -> Planned:
        # Autocast and Ulysses give a layer a shape that nobody could foresee when it was built.
        direction = Direction(tuple(each for each in Direction.BY_STEP.value if each in batch.features))
        spec = LayerSpec.of(layer, MaskRule(direction, spans=Feature.SPANS in batch.features))
        route = self._route(spec, layer.device)
        row = RouteRow.of("", describe(spec), route, settings.self_check())
        return Planned(route.lower(batch, layer, table), row)

    def paged(self, layer: LayerShape) -> LayerShape:
        return replace(layer, block_size=self.kernel.preferred_block_size)

    def _route(self, spec: LayerSpec, device: torch.device) -> Route:
        return self.self_check.route(
            self.kernel, spec, device, self.strict, limits=Limits(packs_more_keys=True)
        )


def lower(routes: Routes, rule: Rule, kept: KeptKeys, layer: LayerShape) -> Planned:
    """Plan one call, over the samples' rows and keys laid end to end. `layer` is packed."""
    if kept == ALL_KEYS and rule.is_whole:
        return routes.plan(rule.batch(rule.query_len), layer)

    total = rule.samples * rule.key_len
    keep = np.ones(total, np.bool_) if kept.flags is None else np.frombuffer(kept.flags, np.bool_)
    kept_before = starts_of(keep.astype(np.int64))
    lo, hi = ((bound + np.arange(rule.samples)[:, None] * rule.key_len).ravel() for bound in rule.bounds())
    # A group is a run of rows whose keys start at the same place: a sample, or a packed document.
    starts_group = np.diff(lo, prepend=-1) != 0
    seen = kept_before[hi] - kept_before[lo] if kept.seen is None else np.frombuffer(kept.seen, np.int64)
    if not seen.any():
        return Planned(NoKeys(), None)
    group_rows = np.flatnonzero(starts_group)
    group_keys = np.maximum.reduceat(seen, group_rows)
    select = KeySelection.of(
        np.flatnonzero(keep)[ranges(kept_before[lo[group_rows]], group_keys)], layer.device
    )

    batch = _sequences(seen, starts_group)
    if len(batch) == len(group_rows):
        inner, route = routes.plan(batch, layer)
        return Planned(Rearranged(select, inner), route)
    # Sequences share their group's keys, which only pages can express.
    groups = HostBatch.uniform(np.zeros_like(group_keys), group_keys, causal=False)
    pages = ScratchPages.of(groups, routes.kernel.preferred_block_size, layer.device)
    group = np.cumsum(starts_group)[batch.query_starts[:-1]] - 1
    table = pages.block_table.index_select(0, to_device(group, layer.device))
    inner, route = routes.plan(batch, routes.paged(layer), table)
    return Planned(Rearranged(select, Rearranged(pages, inner)), route)


def _sequences(seen: Ints, starts_group: Bools) -> HostBatch:
    """Rows that see their group's first `seen` keys, cut into causal and bidirectional sequences."""
    step = np.diff(seen, prepend=0)
    linked = ~starts_group & ((step == 0) | (step == 1))
    rises = linked & (step == 1)
    # A row continues the kind of run that leads to it, or else begins the one that leads from it.
    causal = np.where(linked, rises, np.roll(rises, -1))
    first = np.flatnonzero(~linked | (causal != np.roll(causal, 1)))
    query_lens = np.diff(first, append=len(seen))
    return replace(
        HostBatch.uniform(query_lens, seen[first + query_lens - 1], causal=True), causal=causal[first]
    )


class KeySelection(NamedTuple):
    rows: slice | torch.Tensor

    @classmethod
    def of(cls, rows: Ints, device: torch.device) -> "KeySelection":
        adjacent = (np.diff(rows) == 1).all()
        return cls(
            slice(int(rows[0]), int(rows[-1]) + 1) if adjacent else to_device(rows, device, torch.int64)
        )

    def arrange(self, source: torch.Tensor) -> torch.Tensor:
        return source[self.rows] if isinstance(self.rows, slice) else source.index_select(0, self.rows)
