"""Lowers a rule, less the keys that a mask drops, to a plan on one of our kernels."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from vllm_attn_plugin.diffusion.masks import KeptKeys
from vllm_attn_plugin.diffusion.rule import Rule
from vllm_attn_plugin.kernels.base import Kernel, Run
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.piecewise import ScratchPages
from vllm_attn_plugin.kernels.plan import Plan
from vllm_attn_plugin.kernels.selection import route
from vllm_attn_plugin.kernels.self_check import self_check
from vllm_attn_plugin.kernels.transfer import to_device
from vllm_attn_plugin.visibility.batch import Batch, Bools, Ints, ranges, starts_of
from vllm_attn_plugin.visibility.features import Feature, Features

# What a model may ask of any diffusion layer, whatever the layer's own flag says.
BIDIRECTIONAL, CAUSAL = frozenset({Feature.BIDIRECTIONAL}), frozenset({Feature.CAUSAL})
RULES = (BIDIRECTIONAL, CAUSAL, CAUSAL | {Feature.SPANS})


def check_kernel(kernel: Kernel, layer: Layer, causal: bool, strict: bool) -> None:
    """Before serving, run the self-check on what `lower` may plan for a packed `layer`.

    A rule that the kernel refuses is reported now only if it is the layer's own: the others may never come.
    """
    for form, rule in product((layer, _paged(layer, kernel)), RULES):
        if not kernel.refusal(form, rule):
            _self_check(kernel, form, rule, strict)
    own = CAUSAL if causal else BIDIRECTIONAL
    _self_check(route(kernel, layer, own, strict), layer, own, strict)


def lower(rule: Rule, kept: KeptKeys, layer: Layer, kernel: Kernel, strict: bool) -> Run:
    """A run over the samples' rows and keys laid end to end. `layer` is packed."""
    if kept.flags is None and rule.is_whole:
        return _plan(rule.batch(rule.query_len), layer, None, kernel, strict)

    total = rule.samples * rule.key_len
    keep = np.ones(total, np.bool_) if kept.flags is None else np.frombuffer(kept.flags, np.bool_)
    kept_before = starts_of(keep.astype(np.int64))
    lo, hi = ((bound + np.arange(rule.samples)[:, None] * rule.key_len).ravel() for bound in rule.bounds())
    # A group is a run of rows whose keys start at the same place: a sample, or a packed document.
    starts_group = np.diff(lo, prepend=-1) != 0
    seen = kept_before[hi] - kept_before[lo]
    if not seen.any():
        return lambda query, key, value, out, scoring: _zero(out)
    group_rows = np.flatnonzero(starts_group)
    group_keys = np.maximum.reduceat(seen, group_rows)
    select = _selector(np.flatnonzero(keep)[ranges(kept_before[lo[group_rows]], group_keys)], layer.device)

    batch = _sequences(seen, starts_group)
    if len(batch) == len(group_rows):
        run = _plan(batch, layer, None, kernel, strict)
    else:  # Sequences share their group's keys, which only pages can express.
        groups = Batch.uniform(np.zeros_like(group_keys), group_keys, causal=False)
        pages = ScratchPages(groups, kernel.preferred_block_size, layer.device)
        group = np.cumsum(starts_group)[batch.query_starts[:-1]] - 1
        table = pages.block_table.index_select(0, to_device(group, layer.device))
        run = pages.feeding(_plan(batch, _paged(layer, kernel), table, kernel, strict))
    return lambda query, key, value, out, scoring: run(query, select(key), select(value), out, scoring)


def _plan(batch: Batch, layer: Layer, table: torch.Tensor | None, kernel: Kernel, strict: bool) -> Run:
    # Autocast and Ulysses give a layer a shape that nobody could foresee when it was built.
    _self_check(kernel, layer, batch.features, strict)
    return Plan(batch, layer, table, kernel, strict).run


def _self_check(kernel: Kernel, layer: Layer, features: Features, strict: bool) -> None:
    """One feature at a time, so that each is checked once, whatever it comes with."""
    for feature in Feature:
        if feature in features:
            self_check(kernel, layer, frozenset({feature}), strict=strict)


def _paged(layer: Layer, kernel: Kernel) -> Layer:
    return replace(layer, block_size=kernel.preferred_block_size)


def _sequences(seen: Ints, starts_group: Bools) -> Batch:
    """Rows that see their group's first `seen` keys, cut into causal and bidirectional sequences."""
    step = np.diff(seen, prepend=0)
    linked = ~starts_group & ((step == 0) | (step == 1))
    rises = linked & (step == 1)
    # A row continues the kind of run that leads to it, or else begins the one that leads from it.
    causal = np.where(linked, rises, np.roll(rises, -1))
    first = np.flatnonzero(~linked | (causal != np.roll(causal, 1)))
    query_lens = np.diff(first, append=len(seen))
    return replace(Batch.uniform(query_lens, seen[first + query_lens - 1], causal=True), causal=causal[first])


def _selector(rows: Ints, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    if (np.diff(rows) == 1).all():
        part = slice(int(rows[0]), int(rows[-1]) + 1)
        return lambda keys: keys[part]
    index = to_device(rows, device, torch.int64)
    return lambda keys: keys.index_select(0, index)


def _zero(out: torch.Tensor) -> None:
    out.zero_()
