"""The device program of latent attention. `list_loads.py` explains its words.

It holds a vector's body as a tuple of parts.
"""

import triton
import triton.language as tl

from vllm_attn_plugin.kernels.latent.list_loads import (
    load_bodies,
    load_query,
    load_tails,
    place_of,
    slots_of,
    source_of,
)
from vllm_attn_plugin.kernels.triton.arithmetic import LOG2_E, NO_SCORE
from vllm_attn_plugin.kernels.triton.early_launch import await_earlier_launches

# A sum of unshifted weights is trusted between this and its inverse. That leaves 30 bits of float32's range
# for large values, and as many for small weights.
STEADY_LIMIT = tl.constexpr(2.0**96)
_BY_STEP = ["slots", "lists", "list_row", "lengths", "most"]


@triton.jit(do_not_specialize=[*_BY_STEP, *(f"other_{name}" for name in _BY_STEP), "sequences", "sinks"])
def attend_list(
    out, partials, log_totals, body, body_row, body_head, tail, tail_row, tail_head,
    cache, page_stride, slots, lists, list_row, lengths, most,
    other_cache, other_page_stride, other_slots, other_lists, other_list_row, other_lengths, other_most,
    sequences, sinks, scale, cache_scale, C: tl.constexpr,
):  # fmt: skip
    """Some heads of one row, over one split of its list. The grid is rows, heads and slices; then splits."""
    if C.launches_early:
        await_earlier_launches()
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first_value = program % C.slices * C.part_width
    heads = program // C.slices % C.head_tiles * C.heads + tl.arange(0, C.heads)
    row = (program // (C.slices * C.head_tiles)).to(tl.int64)
    owner = tl.load(sequences + row).to(tl.int64) if C.paged else row
    source = source_of(cache, page_stride, slots, lists + owner * list_row, lengths, row, most, C)
    other = source
    if C.other_page:
        entries = other_lists + row * other_list_row
        other = source_of(
            other_cache, other_page_stride, other_slots, entries, other_lengths, row, other_most, C
        )
    live = tl.minimum(heads, C.all_heads - 1).to(tl.int64)
    query = (body + row * body_row + live * body_head, tail + row * tail_row + live * tail_head)
    q = ()
    if not C.step_width:
        for part in tl.static_range(tl.constexpr(C.parts)):
            q += (load_query(query[0], part * C.part_width, C.part_width, C.body, C),)
        if C.tail:
            q += (load_query(query[1], 0, C.tail_width, C.tail, C),)
    sink = tl.full([C.heads], -float("inf"), tl.float32)
    if sinks is not None:  # a key with no value, which the first split sees
        sink = tl.where(split == 0, tl.load(sinks + live).to(tl.float32) * LOG2_E, sink)
    KEYS: tl.constexpr = 0 if C.keys_lead else 1  # their axis in the scores

    inputs = (source, other, query, first_value, sink, scale * cache_scale * LOG2_E)
    acc, tail_acc, top, total = _fold(inputs, q, C.steady, C)
    if C.steady:  # noqa: SIM102 (decided when compiling)
        if tl.min(((total < STEADY_LIMIT) & (total > 1 / STEADY_LIMIT)).to(tl.int32)) == 0:
            acc, tail_acc, top, total = _fold(inputs, q, False, C)

    factors = tl.expand_dims(cache_scale / tl.where(total > 0, total, 1.0), KEYS)
    places = (row * C.all_heads + heads) * splits + split
    target = (out if splits == 1 else partials) + places * C.value_size
    for part in tl.static_range(tl.constexpr(C.parts)):
        channels = first_value + part * C.part_width + tl.arange(0, C.part_width)
        _store(target, acc[part] * factors, channels, C.body, heads, C)
    if first_value == 0:
        if C.tail_is_value:
            _store(target + C.body, tail_acc * factors, tl.arange(0, C.tail_width), C.tail, heads, C)
        if splits > 1:
            tl.store(log_totals + places, top + tl.log2(tl.maximum(total, 1e-37)), heads < C.all_heads)


@triton.jit
def _fold(inputs, q, STEADY: tl.constexpr, C: tl.constexpr):
    """The weighted bodies and tails of this split's tiles, the reference score, and the sum of weights.

    `STEADY` takes 0 as the reference. Softmax is the same for any, so that only risks leaving float32's
    range, which the caller checks. It saves rescaling, and each exchange between warps.
    """
    source, other, query, first_value, sink, scale = inputs
    KEYS: tl.constexpr = 0 if C.keys_lead else 1
    DTYPE: tl.constexpr = query[0].dtype.element_ty
    own_tiles, split, splits = tl.cdiv(source[3], C.keys), tl.program_id(1), tl.num_programs(1)
    tiles = own_tiles + tl.cdiv(other[3], C.keys) if C.other_page else own_tiles
    top = tl.full([C.heads], 0, tl.float32) if STEADY else tl.maximum(sink, NO_SCORE)
    acc = ()
    for _ in tl.static_range(tl.constexpr(C.parts)):
        acc += (_zeros(C.part_width, C),)
    state = (acc, _zeros(C.tail_width, C), top, tl.exp2(sink - top), _zeros(C.keys, C))
    # Fetching slots one step early lets the compiler pipeline the loads that depend on them. Splits take
    # turns at the tiles, so that the first fetch need not wait for the length.
    ahead = slots_of(source, other, split, own_tiles, C)
    for tile in tl.range(split, tiles, splits, num_stages=C.stages):
        slots = ahead
        ahead = slots_of(source, other, tile + splits, own_tiles, C)
        place = place_of(source, other, slots, tile, own_tiles, C)
        tails = load_tails(place, DTYPE, C) if C.tail else 0
        if C.step_width:
            scores = _zeros(C.keys, C)
            for first in range(0, C.body, C.step_width):
                q_step = load_query(query[0], first, C.step_width, C.body, C)
                scores = _scores(q_step, load_bodies(place, first, C.step_width, DTYPE, C), scores, C)
            if C.tail:
                scores = _scores(load_query(query[1], 0, C.tail_width, C.tail, C), tails, scores, C)
            values = (load_bodies(place, first_value, C.part_width, DTYPE, C),)
            state = _add_tile(state, scores * scale, values, tails, place[2], STEADY, C)
        else:
            values = ()
            for part in tl.static_range(tl.constexpr(C.parts)):
                values += (load_bodies(place, part * C.part_width, C.part_width, DTYPE, C),)
            # Triton starts to fetch the next tile after the products, unless those lie in a branch at the
            # loop's end. So this one, always taken, lets the two overlap.
            if splits > 0 if C.fetches_first else True:
                scores = _all_scores(q, values, tails, scale, C)
                state = _add_tile(state, scores, values, tails, place[2], STEADY, C)
    acc, tail_acc, top, total, sums = state
    if STEADY:
        total += tl.sum(sums, KEYS)
    return acc, tail_acc, top, total


@triton.jit
def _add_tile(state, scores, values, tails, seen, STEADY: tl.constexpr, C: tl.constexpr):
    acc, tail_acc, top, total, sums = state
    KEYS: tl.constexpr = 0 if C.keys_lead else 1
    # Triton gives a product that feeds another one warp for each 16 rows, and lets further warps repeat
    # the work. It does not look through a branch, so this one, always taken, shares the work out.
    if tl.num_programs(0) > 0 if C.unchained else True:
        scores = tl.where(tl.expand_dims(seen, 1 - KEYS), scores, -float("inf"))
    if STEADY:
        weights, decay = tl.exp2(scores), 1.0
        sums += weights
    else:
        new_top = tl.maximum(top, tl.max(scores, KEYS))
        weights, decay = tl.exp2(scores - tl.expand_dims(new_top, KEYS)), tl.exp2(top - new_top)
        top, total, decay = new_top, total * decay + tl.sum(weights, KEYS), tl.expand_dims(decay, KEYS)
    weights, added = weights.to(values[0].dtype), ()
    for part in tl.static_range(tl.constexpr(C.parts)):
        added += (_weighted(weights, values[part], acc[part] if STEADY else acc[part] * decay, C),)
    if C.tail_is_value:
        tail_acc = _weighted(weights, tails, tail_acc if STEADY else tail_acc * decay, C)
    return added, tail_acc, top, total, sums


@triton.jit
def _zeros(WIDTH: tl.constexpr, C: tl.constexpr):
    if C.keys_lead:
        zeros = tl.full([WIDTH, C.heads], 0, tl.float32)
    else:
        zeros = tl.full([C.heads, WIDTH], 0, tl.float32)
    return zeros


@triton.jit
def _all_scores(query, keys, tails, scale, C: tl.constexpr):
    """The scores of a query and keys that are both in parts."""
    if C.tail:
        keys += (tails,)
    scores = _scores(query[0], keys[0], None, C)
    if C.unchained:
        scores *= scale
    for part in tl.static_range(1, len(keys)):
        if C.unchained:
            scores += _scores(query[part], keys[part], None, C) * scale
        else:
            scores = _scores(query[part], keys[part], scores, C)
    if not C.unchained:
        scores *= scale
    return scores


@triton.jit
def _scores(query, keys, acc, C: tl.constexpr):
    if C.keys_lead:
        scores = tl.dot(keys, query.T, acc, input_precision="ieee")
    else:
        scores = tl.dot(query, keys.T, acc, input_precision="ieee")
    return scores


@triton.jit
def _weighted(weights, values, acc, C: tl.constexpr):
    if C.keys_lead:
        acc = tl.dot(values.T, weights, acc, input_precision="ieee")
    else:
        acc = tl.dot(weights, values, acc, input_precision="ieee")
    return acc


@triton.jit
def _store(target, result, channels, SIZE: tl.constexpr, heads, C: tl.constexpr):
    result = result.to(target.dtype.element_ty)
    if C.keys_lead:
        result = result.T
    tl.store(target[:, None] + channels, result, (heads < C.all_heads)[:, None] & (channels < SIZE))
