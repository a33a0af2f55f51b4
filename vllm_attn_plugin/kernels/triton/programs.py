"""The device programs. A tile's rows are (token, query head) pairs that share one KV head.

`C` is a `launch.Constants`: all that a program is compiled for.
"""

import triton
import triton.language as tl

from vllm_attn_plugin.kernels.triton.tile_loops import LOG2_E, NO_SCORE, masked_tiles, whole_tiles

# Fewer whole tiles than this are not worth starting a second loop for.
MIN_WHOLE_TILES = tl.constexpr(2)
# A steady sum of weights further than this from 1, in bits, may have left float32's range.
STEADY_BITS = tl.constexpr(64)

# What changes from batch to batch, and so must not cause a recompilation.
_PLACEMENT = ["out_rows", "query_starts", "work", "uniform_query_len", "splits"]
_RULE = ["keys", "table", "table_row", "causal", "causals", "window", "windows", "prefix", "prefixes"]


@triton.jit(do_not_specialize=[*_PLACEMENT, *_RULE, "spans", "span_rows"])
def attend_tile(
    out, out_token, out_head, out_dim, out_rows, query_starts, work, uniform_query_len, partials, splits,
    query, q_token, q_head, q_dim, key, k_page, k_head, value, v_page, v_head,
    keys, table, table_row, causal, causals, window, windows, prefix, prefixes, spans, span_rows,
    scale, softcap, sinks, alibi_slopes, k_scale, v_scale, device_k_scale, device_v_scale, C: tl.constexpr,
):  # fmt: skip
    """`keys` holds key lengths, or for packed keys (`C.page` 0) their starts.

    `causal`, `window` and `prefix` hold for all sequences, or are negative if each has its own.
    """
    # Programs that run together read one band of KV heads, which then stays in the device's cache.
    program, units = tl.program_id(0), tl.num_programs(0) // C.kv_heads
    kv_head, unit = program // (units * C.band) * C.band + program % C.band, program // C.band % units
    item, split = unit // splits, unit % splits
    sequence, tile, start, query_len, padding = _place(
        item, out_rows, query_starts, work, uniform_query_len, C
    )
    if tile * C.rows >= query_len * C.group:
        return

    key += kv_head.to(tl.int64) * k_head
    value += kv_head.to(tl.int64) * v_head
    key_len = tl.load(keys + sequence)
    if C.page == 0:
        key += key_len.to(tl.int64) * C.k_stride
        value += key_len.to(tl.int64) * C.v_stride
        key_len = tl.load(keys + sequence + 1) - key_len
    key_len = tl.where(padding, 0, key_len)
    source = (key, k_page, value, v_page, table + sequence.to(tl.int64) * table_row)
    is_causal = (causal > 0) | (tl.load(causals + sequence, mask=causal < 0, other=0).to(tl.int32) != 0)
    window = tl.load(windows + sequence, mask=window < 0, other=window)
    prefix = tl.load(prefixes + sequence, mask=prefix < 0, other=prefix) if C.has_prefix else 0
    past = key_len - query_len
    rule = (past, start, key_len, is_causal, window, prefix, spans, span_rows)

    tokens, heads, in_query, offsets = _rows(
        tile, kv_head, start, query_len, (q_token, q_head, q_dim), C.dim, C.padded_dim, C
    )
    q = tl.load(query + offsets, mask=in_query, other=0.0)
    slopes = tl.load(alibi_slopes + heads).to(tl.float32) if C.alibi else 0.0
    if device_k_scale is not None:
        k_scale, v_scale = tl.load(device_k_scale), tl.load(device_v_scale)
    scoring = (scale * k_scale, softcap, slopes, past + tokens)

    # Bounds never decrease, so the tile's first and last tokens bound all its rows.
    _, any_lo, all_hi = _bounds(tile * C.rows // C.group, rule)
    any_prefix, all_lo, any_hi = _bounds(
        tl.minimum(((tile + 1) * C.rows - 1) // C.group, query_len - 1), rule
    )
    extent = (any_prefix, any_lo, any_hi)
    # Number the tiles of keys without the gap between prefix and interval, and take this split's share.
    prefix_tiles = tl.minimum(tl.cdiv(any_prefix, C.keys), any_lo // C.keys)
    gap = any_lo // C.keys - prefix_tiles
    tiles = tl.cdiv(tl.maximum(any_hi, any_prefix), C.keys) - gap
    share = tl.maximum(tl.cdiv(tiles, splits), C.min_split_tiles)
    begin, end = split * share, tl.minimum(split * share + share, tiles)
    first_whole = tl.maximum(tl.cdiv(all_lo, C.keys) - gap, begin)
    whole = tl.minimum(all_hi // C.keys - gap, end) - first_whole
    if C.steady:  # at least one masked tile, to set the reference score
        whole = tl.minimum(whole, end - begin - 1)
    whole = tl.where(whole < MIN_WHOLE_TILES, 0, whole)

    order = (begin, end - whole, first_whole, whole, prefix_tiles, gap)
    state = _empty_state(sinks, heads, split, C)
    state = masked_tiles(state, q, source, scoring, _bounds(tokens, rule), extent, order, C, None)
    first_key = (first_whole + gap) * C.keys
    acc, top, total = whole_tiles(state, q, source, scoring, first_key, first_key + whole * C.keys, C)
    if C.steady:  # noqa: SIM102 (decided when compiling)
        if whole > 0:  # noqa: SIM102 (spares most short tiles the reduction)
            if tl.max(tl.abs(tl.log2(total)), 0) > STEADY_BITS:
                order = (begin, end, first_whole, 0 * whole, prefix_tiles, gap)
                state = _empty_state(sinks, heads, split, C)
                acc, top, total = masked_tiles(
                    state, q, source, scoring, _bounds(tokens, rule), extent, order, C, 1
                )

    total = tl.where(total > 0, total, 1.0)
    acc *= (v_scale / total)[:, None]
    _, _, in_query, offsets = _rows(
        tile, kv_head, start, query_len, (out_token, out_head, out_dim), C.value_dim, C.padded_value_dim, C
    )
    if splits == 1:
        tl.store(out + offsets, acc.to(out.dtype.element_ty), mask=in_query)
    else:
        parts = (unit * C.kv_heads + kv_head) * C.rows + tl.arange(0, C.rows)
        tl.store(
            partials + parts[:, None] * C.padded_value_dim + tl.arange(0, C.padded_value_dim),
            acc,
            mask=in_query,
        )
        tl.store(partials + tl.num_programs(0) * C.rows * C.padded_value_dim + parts, top + tl.log2(total))


@triton.jit(do_not_specialize=_PLACEMENT)
def merge_splits(
    out, out_token, out_head, out_dim, out_rows, query_starts, work, uniform_query_len, partials, splits,
    C: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Weighs one row's partial results by their shares of the softmax."""
    kv_head, item = tl.program_id(0) % C.kv_heads, tl.program_id(0) // C.kv_heads
    _, tile, start, query_len, _ = _place(item, out_rows, query_starts, work, uniform_query_len, C)
    pair = tile * C.rows + tl.program_id(1)
    if pair >= query_len * C.group:
        return
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, C.padded_value_dim)
    parts = ((item * splits + split) * C.kv_heads + kv_head) * C.rows + tl.program_id(1)
    log_totals = partials + tl.num_programs(0) * splits * C.rows * C.padded_value_dim
    log_total = tl.load(log_totals + parts, mask=split < splits, other=-float("inf"))
    present = (split < splits)[:, None] & (dims < C.value_dim)[None, :]
    results = tl.load(partials + parts[:, None] * C.padded_value_dim + dims[None, :], mask=present, other=0.0)
    weights = tl.exp2(log_total - tl.max(log_total, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    row, head = start + pair // C.group, kv_head * C.group + pair % C.group
    out += row.to(tl.int64) * out_token + head.to(tl.int64) * out_head
    tl.store(out + dims * out_dim, merged.to(out.dtype.element_ty), mask=dims < C.value_dim)


@triton.jit
def _place(item, out_rows, query_starts, work, uniform_query_len, C: tl.constexpr):
    """A work item's sequence, its tile, the sequence's rows, and whether they are only padding."""
    tiles = tl.maximum(tl.cdiv(uniform_query_len * C.group, C.rows), 1)
    listed = uniform_query_len == 0
    sequence = tl.load(work + 2 * item, mask=listed, other=item // tiles)
    tile = tl.load(work + 2 * item + 1, mask=listed, other=tiles - 1 - item % tiles)
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    # A graph's padding sequence is empty, but the rows kept for it must still be finite.
    padding = (length == 0) & (sequence * uniform_query_len >= start)
    start = tl.where(padding, sequence * uniform_query_len, start)
    length = tl.where(padding, tl.minimum(uniform_query_len, out_rows - start), length)
    return sequence, tile, start, length, padding


@triton.jit
def _rows(tile, kv_head, start, query_len, strides, DIM: tl.constexpr, PADDED: tl.constexpr, C: tl.constexpr):
    """A tile's tokens and heads, which of its elements exist, and their offsets in a tensor."""
    token_stride, head_stride, dim_stride = strides
    pairs, dims = tile * C.rows + tl.arange(0, C.rows), tl.arange(0, PADDED)[None, :]
    tokens, heads = tl.minimum(pairs // C.group, query_len - 1), kv_head * C.group + pairs % C.group
    offsets = (start + tokens).to(tl.int64) * token_stride + heads.to(tl.int64) * head_stride
    exists = (pairs < query_len * C.group)[:, None] & (dims < DIM)
    return tokens, heads, exists, offsets[:, None] + dims * dim_stride


@triton.jit
def _bounds(token, rule):
    """`visibility.intervals.to_intervals` on the device, where lengths and flags are always current."""
    past, start, key_len, is_causal, window, prefix, spans, span_rows = rule
    position, row = past + token, start + token
    reach = tl.where(is_causal, tl.maximum(position + 1, 0), key_len)
    lo = tl.maximum(position - window + 1, 0)
    hi = tl.minimum(tl.maximum(position + window, 0), reach)
    lo = tl.minimum(lo, tl.load(spans + row, mask=row < span_rows, other=2**31 - 1))
    hi = tl.maximum(hi, tl.load(spans + span_rows + row, mask=row < span_rows, other=0))
    return tl.minimum(prefix, reach), lo, tl.minimum(hi, key_len)


@triton.jit
def _empty_state(sinks, heads, split, C: tl.constexpr):
    """A sink is a key with no value, which the first split sees before any other."""
    top, total = tl.full([C.rows], NO_SCORE, tl.float32), tl.full([C.rows], 0, tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, -float("inf"))
        top = tl.maximum(top, sink)
        total = tl.exp2(sink - top)
    return tl.full([C.rows, C.padded_value_dim], 0, tl.float32), top, total
