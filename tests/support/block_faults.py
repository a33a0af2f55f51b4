"""Faults to plant in one attention block of a running Qwen3, and a worker extension that plants one.

Each function takes the block and an `ExitStack`, whose closing removes the fault.
"""

import os
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from vllm.distributed import get_tp_group

VARIABLE = "PLANTED_BLOCK_FAULT"  # `fault@path`, for the extension


def changing(module, change, undo):
    """Call `change(forward, *args)` in place of the module's `forward`."""
    undo.enter_context(mock.patch.object(module, "forward", partial(change, module.forward)))


def _positions(change):
    def plant(block, undo):
        def forward(own, positions, hidden_states):
            return own(change(positions), hidden_states)

        changing(block, forward, undo)

    return plant


def _operands(change):
    """`change` takes and gives queries, keys and values, each `[rows, heads, head_size]`."""

    def plant(block, undo):
        def forward(own, *operands):
            shaped = (each.unflatten(-1, (-1, block.head_dim)) for each in operands)
            return own(*(each.flatten(1).contiguous() for each in change(*shaped)))

        changing(block.attn, forward, undo)

    return plant


def _output(change):
    def plant(block, undo):
        def forward(own, positions, hidden_states):
            return change(own(positions, hidden_states), positions[:, None]).to(hidden_states.dtype)

        changing(block, forward, undo)

    return plant


def _part(name, change):
    return lambda block, undo: changing(getattr(block, name), change, undo)


def _cache_write(change):
    def plant(block, undo):
        impl = block.attn.impl
        own = impl.do_kv_cache_update

        def write(layer, key, value, cache, slots):
            own(layer, *change(key, value, slots, cache))

        undo.enter_context(mock.patch.object(impl, "do_kv_cache_update", write))

    return plant


def _in_pairs(own, positions, query, key):
    def reordered(rows):
        return rows.unflatten(-1, (-1, 32, 2)).transpose(-1, -2).flatten(1)

    return own(positions, reordered(query), reordered(key))


def _own_rotation(change):
    """Layers share their rotary embedding, so this one gets a wrapper of its own."""

    def plant(block, undo):
        shared, wrapper = block.rotary_emb, torch.nn.Module()
        wrapper.forward = partial(change, shared)
        block.rotary_emb = wrapper
        undo.callback(setattr, block, "rotary_emb", shared)

    return plant


def _overflowing(key, value, slots, cache):
    """Offsets into the upper half of the cache wrap around."""
    return key, value, cache, slots % (cache.shape[0] * cache.shape[2] // 2)


def _louder_on_rank_one(own, rows):
    return own(rows * (1 + 0.3 * get_tp_group().rank_in_group))


FAULTS = {
    "positions wrap at 256": _positions(lambda at: at % 256),
    "positions are halved": _positions(lambda at: at // 2),
    "the last positions are clamped": _positions(lambda at: at.clamp(max=2990)),
    "positions are rounded to bfloat16": _positions(lambda at: at.bfloat16().long().clamp(max=2999)),
    "decoded rows are one position short": _positions(lambda at: at - int(len(at) == 1)),
    "each chunk counts from zero": _positions(lambda at: at - at[0] * (len(at) > 1)),
    "no rotation": _own_rotation(lambda own, positions, query, key: (query, key)),
    "rotation in pairs": _own_rotation(_in_pairs),
    "keys are not rotated": _own_rotation(lambda own, at, query, key: (own(at, query, key.clone())[0], key)),
    "no norm of queries": _part("q_norm", lambda own, rows: rows),
    "the norm of keys has no weight": _part("k_norm", lambda own, rows: own(rows) / own.__self__.weight),
    "the scale is 10% too large": _operands(lambda q, k, v: (q * 1.1, k, v)),
    "values are 10% too small": _operands(lambda q, k, v: (q, k, v * 0.9)),
    "heads are in the wrong groups": _operands(lambda q, k, v: (q, k.flip(1), v.flip(1))),
    "one head's queries are zero": _operands(lambda q, k, v: (q.index_fill(1, torch.tensor(1), 0), k, v)),
    "keys are cached in fp8": _operands(lambda q, k, v: (q, k.to(torch.float8_e5m2).to(k.dtype), v)),
    "decoded keys are not cached": _cache_write(
        lambda k, v, slots, cache: (k * (len(k) > 1), v * (len(k) > 1), cache, slots)
    ),
    "keys and values change places": _cache_write(lambda k, v, slots, cache: (v, k, cache, slots)),
    "a page's last slot is lost": _cache_write(
        lambda k, v, slots, cache: (k, v, cache, slots.where(slots % 16 < 15, -1))
    ),
    "offsets overflow in high blocks": _cache_write(_overflowing),
    "one row is NaN": _output(lambda rows, at: rows.where(at != 200, torch.nan)),
    "one row is zero": _output(lambda rows, at: rows * (at != 77)),
    "far rows are 15% too large": _output(lambda rows, at: rows * (1 + 0.15 * (at > 2900))),
    "a stray bias": _output(lambda rows, at: rows + 0.1 * rows.std()),
}
ON_ONE_RANK = {"one rank's share is too large": _part("o_proj", _louder_on_rank_one)}


class Planter:
    def init_worker_extension(self):
        load = self.load_model

        def load_and_plant(**options):
            load(**options)
            fault, _, path = os.environ[VARIABLE].partition("@")
            if block := dict(self.get_model().named_modules()).get(path):  # it may be on another rank
                self.planted = ExitStack()
                (FAULTS | ON_ONE_RANK)[fault](block, self.planted)

        self.load_model = load_and_plant
