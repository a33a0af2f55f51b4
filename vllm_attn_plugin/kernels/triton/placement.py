"""The device's half of the lowering: which rows a program computes, and over which tiles of keys.

`batch` is `attend_tile`'s arguments from `out_rows` to `span_rows`.
"""

import triton
import triton.language as tl

# Fewer whole tiles than this are not worth starting a second loop for.
MIN_WHOLE_TILES = tl.constexpr(2)
SHORT_RUN_TILES = tl.constexpr(8)


@triton.jit
def locate(batch, AFRESH: tl.constexpr, C: tl.constexpr):
    """The program's `place` (see `rows.py`), its sequence, where its packed keys start, and its `rule`.

    `AFRESH` keeps the compiler from reusing an earlier answer, which would hold registers meanwhile.
    """
    out_rows, query_starts, work, uniform_query_len, keys, flags, spans, span_rows = batch
    causal, causals, window, windows, prefix, prefixes = flags
    # Programs that run together read one band of KV heads, which then stays in the device's cache.
    item, kv_head = tl.program_id(0) // C.band, tl.program_id(2) * C.band + tl.program_id(0) % C.band
    tiles_each = tl.maximum(tl.cdiv(uniform_query_len * C.group, C.rows), 1)
    listed = uniform_query_len == 0
    sequence = tl.load(work + 2 * item, listed, item // tiles_each, volatile=AFRESH)
    tile = tl.load(work + 2 * item + 1, listed, tiles_each - 1 - item % tiles_each, volatile=AFRESH)

    # Memory latency dominates a short decode, so everything about the sequence is loaded in one trip.
    start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - start
    key_start = tl.load(keys + sequence) if C.page == 0 else 0
    key_len = tl.load(keys + sequence + (C.page == 0)) - key_start
    is_causal = (causal > 0) | (tl.load(causals - sequence * causal, causal < 0, 0) != 0)
    window = tl.load(windows + sequence, window < 0, window)
    prefix = tl.load(prefixes + sequence, prefix < 0, prefix) if C.has_prefix else 0

    # A graph's padding sequence is empty, but the rows kept for it must still be finite.
    padding = (query_len == 0) & (sequence * uniform_query_len >= start)
    start = tl.where(padding, sequence * uniform_query_len, start)
    query_len = tl.where(padding, tl.minimum(uniform_query_len, out_rows - start), query_len)
    key_len = tl.where(padding, 0, key_len)
    rule = (key_len - query_len, start, key_len, is_causal, window, prefix, spans, span_rows)
    return (tile, kv_head, start, query_len), sequence, key_start, rule


@triton.jit
def share_of_keys(place, rule, C: tl.constexpr):
    """Which keys any row sees, this program's tiles of them, the count of all tiles, and a share of that.

    Tiles are numbered without the `gap` between the prefix and the interval.
    """
    tile, _, _, query_len = place
    # Bounds never decrease, so the tile's first and last tokens bound all its rows.
    last_token = tl.maximum(tl.minimum(((tile + 1) * C.rows - 1) // C.group, query_len - 1), 0)
    _, any_lo, all_hi = bounds(tile * C.rows // C.group, rule)
    any_prefix, all_lo, any_hi = bounds(last_token, rule)
    prefix_tiles = tl.minimum(tl.cdiv(any_prefix, C.keys), any_lo // C.keys)
    gap = any_lo // C.keys - prefix_tiles
    tiles = tl.cdiv(tl.maximum(any_hi, any_prefix), C.keys) - gap
    # The grid has splits for the longest sequence that there could be. A shorter one uses fewer.
    crowding = tl.cdiv(tl.num_programs(0) * tl.num_programs(2), C.idle_programs)
    shortest = tl.minimum(crowding * C.idle_split_tiles, C.busy_split_tiles)
    share = tl.maximum(tl.cdiv(tiles, tl.num_programs(1)), shortest)
    share = tl.where(tiles <= 2 * shortest, 2 * shortest, share)
    begin = tl.program_id(1) * share
    end = tl.minimum(begin + share, tiles)

    first_whole = tl.maximum(tl.cdiv(all_lo, C.keys) - gap, begin)
    whole = tl.minimum(all_hi // C.keys - gap, end) - first_whole
    if C.steady:
        # The reference score comes from the masked tiles, so if there are none, the first whole tile becomes
        # one. It does before a long run too: it holds the key that many models weigh most, and an overflow on
        # that key would redo the whole run.
        joins = ((whole >= end - begin) | (whole > SHORT_RUN_TILES)).to(tl.int32)
        first_whole, whole = first_whole + joins, whole - joins
    whole = tl.where((whole < MIN_WHOLE_TILES) | C.masks_all, 0, whole)
    order = (begin, end, first_whole, whole, prefix_tiles, gap)
    return (any_prefix, any_lo, any_hi), order, tl.maximum(tiles, 1), share


@triton.jit
def bounds(token, rule):
    """`visibility.intervals.to_intervals` on the device, where lengths and flags are always current."""
    past, start, key_len, is_causal, window, prefix, spans, span_rows = rule
    position, row = past + token, start + token
    reach = tl.where(is_causal, tl.maximum(position + 1, 0), key_len)
    lo = tl.maximum(position - window + 1, 0)
    hi = tl.minimum(tl.maximum(position + window, 0), reach)
    lo = tl.minimum(lo, tl.load(spans + row, mask=row < span_rows, other=2**31 - 1))
    hi = tl.maximum(hi, tl.load(spans + span_rows + row, mask=row < span_rows, other=0))
    return tl.minimum(prefix, reach), lo, tl.minimum(hi, key_len)
