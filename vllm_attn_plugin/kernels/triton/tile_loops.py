"""The device's loops over tiles of keys, which fold each into a running softmax.

`state` is `(acc, top, total)`: each row's weighted values, its reference score and its sum of
weights. `source` says where keys lie, and `scoring` how they are scored.
"""

import triton
import triton.language as tl

from vllm_attn_plugin.kernels.triton.arithmetic import add_values, raise_top, scores_of
from vllm_attn_plugin.kernels.triton.loads import load_mapped, load_tile, pages_of

# A steady reference score starts this many bits above the best score so far, since the final best can only be
# higher. That puts float32's lower exponents to use, and leaves 38 bits for small weights.
HEADROOM_BITS = tl.constexpr(88)
# Steady sums beyond this have overflowed, or leave too little room to be divided.
STEADY_LIMIT = tl.constexpr(2.0**120)


@triton.jit
def masked_tiles(state, q, source, scoring, bounds, extent, order, C: tl.constexpr, STAGES: tl.constexpr):
    """Tiles that some rows see only in part. A key that no row sees never reaches the result."""
    acc, top, total = state
    key, value, table = source
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    prefix_end, lo, hi = bounds
    any_prefix, any_lo, any_hi = extent
    begin, end = order[0], order[1] - order[3]
    key_end = tl.maximum(any_prefix, any_hi)
    width = (hi - lo).to(tl.uint32)
    ahead = pages_of(table, _first_key(begin, order, C), key_end, C)
    for step in tl.range(begin, end, num_stages=STAGES):
        first_key, pages = _first_key(step, order, C), ahead
        ahead = pages_of(table, _first_key(step + 1, order, C), key_end, C)
        columns = tl.arange(0, C.keys)
        wanted = (first_key + columns >= any_lo) & (first_key + columns < any_hi)
        # Unsigned, one comparison tests both ends of the interval.
        visible = (columns[None, :] + (first_key - lo)[:, None]).to(tl.uint32) < width[:, None]
        if C.has_prefix:
            wanted |= first_key + columns < any_prefix
            visible |= first_key + columns[None, :] < prefix_end[:, None]
        k = load_tile(key, pages, first_key, key_end, wanted, K, C)
        scores, to_base_2 = scores_of(q, k, first_key, scoring, C)
        scores = tl.where(visible, scores, -float("inf"))
        acc, top, total = raise_top(acc, top, total, tl.max(scores, 1) * to_base_2, C)
        weights = tl.exp2(scores * to_base_2 - top[:, None])
        total += tl.sum(weights, 1)
        v = load_tile(value, pages, first_key, key_end, wanted, V, C)
        acc = add_values(acc, weights.to(q[0].dtype), v, C)
    return acc, top, total


@triton.jit
def whole_tiles(state, q, source, scoring, begin, end, C: tl.constexpr):
    """Keys `[begin, end)`, which every row sees.

    With `C.steady`, one reference score serves them all. Softmax is the same for any reference, so this
    only risks overflow, which the caller checks. It saves finding each tile's maximum, and rescaling.
    """
    acc, top, total = state
    key, value, table = source
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    if C.steady:
        acc, top, total = raise_top(acc, top, total, tl.where(begin < end, top + HEADROOM_BITS, top), C)
    sums = tl.full([C.rows, 8], 0, tl.float32)  # columns that one thread holds, so adding needs no exchange
    # Fetching page numbers one step early lets the compiler pipeline the loads that depend on them.
    ahead = pages_of(table, begin, end, C)
    for first_key in range(begin, end, C.keys):
        pages = ahead
        ahead = pages_of(table, first_key + C.keys, end, C)
        k = load_tile(key, pages, first_key, end, None, K, C)
        scores, to_base_2 = scores_of(q, k, first_key, scoring, C)
        if not C.steady:
            acc, top, total = raise_top(acc, top, total, tl.max(scores, 1) * to_base_2, C)
        weights = tl.exp2(scores * to_base_2 - top[:, None])
        v = load_tile(value, pages, first_key, end, None, V, C)
        acc = add_values(acc, weights.to(q[0].dtype), v, C)
        if C.steady:
            sums += tl.sum(weights.reshape(C.rows, C.keys // 8, 8), 1)
        else:
            total += tl.sum(weights, 1)
    if C.steady:
        total += tl.sum(sums, 1)
    return acc, top, total


@triton.jit
def lagging_tiles(state, q, source, scoring, begin, end, C: tl.constexpr):
    """As a steady `whole_tiles`, over at least one. Each step adds the values of the tile before.

    The tensor cores do that while the step's own weights are computed. It pays where a compute unit
    holds a single program, as no other can then keep them busy.
    """
    acc, top, total = state
    acc, top, total = raise_top(acc, top, total, top + HEADROOM_BITS, C)
    key, value, table = source
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    sums, weights = tl.full([C.rows, 8], 0, tl.float32), tl.full([C.rows, C.keys], 0, tl.float32)
    ahead, latest = pages_of(table, begin, end, C), pages_of(table, begin, end, C)
    for first_key in range(begin, end, C.keys):
        behind, pages = latest, ahead
        # `latest` equals `pages`, but Triton loses a value that one loop variable hands to another.
        latest, ahead = pages_of(table, first_key, end, C), pages_of(table, first_key + C.keys, end, C)
        k = load_tile(key, pages, first_key, end, None, K, C)
        v = load_tile(value, behind, tl.maximum(first_key - C.keys, begin), end, None, V, C)
        scores, to_base_2 = scores_of(q, k, first_key, scoring, C)
        acc = add_values(acc, weights.to(q[0].dtype), v, C)
        weights = tl.exp2(scores * to_base_2 - top[:, None])
        sums += tl.sum(weights.reshape(C.rows, C.keys // 8, 8), 1)
    v = load_tile(value, latest, end - C.keys, end, None, V, C)
    return add_values(acc, weights.to(q[0].dtype), v, C), top, total + tl.sum(sums, 1)


@triton.jit
def mapped_tiles(state, q, source, scoring, begin, end, C: tl.constexpr):
    """As a steady `whole_tiles`, fetched by Hopper's copy engine. That is as fast at any head size, where
    threads are slow to fetch heads that straddle cache lines.
    """
    acc, top, total = state
    acc, top, total = raise_top(acc, top, total, top + HEADROOM_BITS, C)
    key_map, value_map, table, key_start, head = source
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    sums = tl.full([C.rows, 8], 0, tl.float32)
    ahead = pages_of(table, begin, end, C)
    for first_key in tl.range(begin, end, C.keys, num_stages=2):
        page = ahead
        ahead = pages_of(table, first_key + C.keys, end, C)
        slot = first_key % C.page if C.page else key_start + first_key
        k, v = load_mapped(key_map, page, slot, head, K, C), load_mapped(value_map, page, slot, head, V, C)
        # Triton starts to fetch the next tile after the products, unless those lie in a branch at the
        # loop's end. So this one, always taken, lets the two overlap.
        if tl.num_programs(0) > 0:
            scores, to_base_2 = scores_of(q, k, first_key, scoring, C)
            weights = tl.exp2(scores * to_base_2 - top[:, None])
            acc = add_values(acc, weights.to(q[0].dtype), v, C)
            sums += tl.sum(weights.reshape(C.rows, C.keys // 8, 8), 1)
    return acc, top, total + tl.sum(sums, 1)


@triton.jit
def overflowed(state, C: tl.constexpr):
    acc, _, size = state
    # Weights that add up to 1 or less cannot make a sum larger than its values.
    result = tl.min((size <= 1).to(tl.int32), 0) == 0
    if result:
        for part in tl.static_range(tl.constexpr(C.v.parts)):
            size += tl.sum(tl.abs(acc[part]), 1)
        result = tl.min((size < STEADY_LIMIT).to(tl.int32), 0) == 0
    return result


@triton.jit
def _first_key(step, order, C: tl.constexpr):
    """The first key of a masked step. Steps skip the whole tiles, and the gap after the prefix."""
    _, _, first_whole, whole_count, prefix_tiles, gap = order
    tile = tl.where(step < first_whole, step, step + whole_count)
    return tl.where(tile < prefix_tiles, tile, tile + gap) * C.keys
