"""The device programs. A tile's rows are (token, query head) pairs that share one KV head."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum of a row that has seen nothing. Being finite, it never gives inf - inf.
NO_SCORE = tl.constexpr(-1e30)

# What changes from batch to batch, and so must not cause a recompilation.
_PLACEMENT = ["out_rows", "query_starts", "work", "uniform_query_len", "splits"]
_RULE = [
    "keys",
    "table",
    "table_row",
    "causal",
    "causals",
    "window",
    "windows",
    "prefix",
    "prefixes",
    "spans",
    "span_rows",
]


@triton.jit
def _place(item, out_rows, query_starts, work, uniform_query_len, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """A work item's sequence, its tile, the sequence's rows, and whether they are only padding."""
    tiles = tl.maximum(tl.cdiv(uniform_query_len * GROUP, ROWS), 1)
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
def _bounds(position, row, key_len, causal, window, prefix, spans, span_rows):
    """`visibility.intervals.to_intervals` on the device, where lengths and flags are always current."""
    reach = tl.where(causal, tl.maximum(position + 1, 0), key_len)
    lo = tl.maximum(position - window + 1, 0)
    hi = tl.minimum(tl.maximum(position + window, 0), reach)
    lo = tl.minimum(lo, tl.load(spans + row, mask=row < span_rows, other=2**31 - 1))
    hi = tl.maximum(hi, tl.load(spans + span_rows + row, mask=row < span_rows, other=0))
    return tl.minimum(prefix, reach), lo, tl.minimum(hi, key_len)


@triton.jit
def _share(count, split, splits, AT_LEAST: tl.constexpr):
    """The part of `range(count)` that falls to one split."""
    size = tl.maximum(tl.cdiv(count, splits), AT_LEAST)
    return split * size, tl.minimum(split * size + size, count)


@triton.jit
def _load_tile(
    cache,
    page_stride,
    key_stride,
    dim_stride,
    pages,
    slots,
    wanted,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    dims = tl.arange(0, PADDED_DIM)[None, :]
    pointers = (
        cache
        + (pages.to(tl.int64) * page_stride + slots.to(tl.int64) * key_stride)[:, None]
        + dims * dim_stride
    )
    if wanted is not None:
        tile = tl.load(pointers, mask=wanted[:, None] & (dims < DIM), other=0.0)
    elif DIM < PADDED_DIM:
        tile = tl.load(pointers, mask=dims < DIM, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _locate(first_key, wanted, table, table_column, key_start, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """The pages of a tile of keys, and each key's slot in its page."""
    columns = tl.arange(0, KEYS)
    if PAGE == 0:
        pages, slots = tl.zeros([], tl.int32), key_start + first_key + columns
    elif PAGE % KEYS == 0:
        pages, slots = tl.load(table + first_key // PAGE * table_column), first_key % PAGE + columns
    else:
        pages = tl.load(table + (first_key + columns) // PAGE * table_column, mask=wanted)
        slots = (first_key + columns) % PAGE
    return pages, slots


@triton.jit
def _accumulate(
    acc, top, total, q, k, v, visible, distance, scale, softcap, slopes, PLAIN_SCORES: tl.constexpr
):
    """One step of the online softmax, in base 2."""
    scores = tl.dot(q, k.to(q.dtype).T, input_precision="ieee")
    if PLAIN_SCORES:  # scaling waits for the exponent, where it fuses with the subtraction
        to_base_2 = scale * LOG2_E
    else:
        to_base_2 = LOG2_E
        scores *= scale
        if softcap is not None:
            scores = softcap * _tanh(scores / softcap)
        if slopes is not None:
            scores -= slopes[:, None] * tl.abs(distance).to(tl.float32)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * to_base_2)
    weights = tl.exp2(scores * to_base_2 - new_top[:, None])
    decay = tl.exp2(top - new_top)
    total = total * decay + tl.sum(weights, 1)
    acc = tl.dot(weights.to(q.dtype), v.to(q.dtype), acc * decay[:, None], input_precision="ieee")
    return acc, new_top, total


@triton.jit
def _tanh(x):
    # Near zero the quotient cancels, and a soft cap multiplies that error: use the series there.
    decay = tl.exp2(-2 * LOG2_E * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    near = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
    return tl.where(tl.abs(x) < 0.2, near, tl.where(x < 0, -far, far))


@triton.jit(do_not_specialize=_PLACEMENT + _RULE)
def attend_tile(
    out, out_token, out_head, out_dim, out_rows, query_starts, work, uniform_query_len, partials, splits,
    query, q_token, q_head, q_dim,
    key, k_page, k_key, k_head, k_dim,
    value, v_page, v_key, v_head, v_dim,
    key_tiles, value_tiles,
    keys, table, table_row, table_column, causal, causals, window, windows, prefix, prefixes, spans, span_rows,
    scale, v_scale, softcap, sinks, alibi_slopes,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE: tl.constexpr,
    PLAIN_SCORES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, MIN_SPLIT_TILES: tl.constexpr,
):  # fmt: skip
    """`keys` holds key lengths, or for packed keys (`PAGE` 0) their starts.

    `causal`, `window` and `prefix` hold for all sequences, or are negative to say that each has its own.
    """
    program = tl.program_id(0)
    kv_head, split, item = program % KV_HEADS, program // KV_HEADS % splits, program // KV_HEADS // splits
    sequence, tile, start, query_len, padding = _place(
        item, out_rows, query_starts, work, uniform_query_len, GROUP, ROWS
    )
    if tile * ROWS >= query_len * GROUP:
        return

    key_start, key_len = 0, tl.load(keys + sequence)
    if PAGE == 0:
        key_start, key_len = key_len, tl.load(keys + sequence + 1) - key_len
    key_len = tl.where(padding, 0, key_len)
    is_causal = (causal > 0) | (tl.load(causals + sequence, mask=causal < 0, other=0) != 0)
    window = tl.load(windows + sequence, mask=window < 0, other=window)
    prefix = tl.load(prefixes + sequence, mask=prefix < 0, other=prefix)
    table += sequence.to(tl.int64) * table_row
    key += kv_head.to(tl.int64) * k_head
    value += kv_head.to(tl.int64) * v_head

    pairs = tile * ROWS + tl.arange(0, ROWS)
    tokens, heads = tl.minimum(pairs // GROUP, query_len - 1), kv_head * GROUP + pairs % GROUP
    dims = tl.arange(0, PADDED_DIM)[None, :]
    in_query = (pairs < query_len * GROUP)[:, None] & (dims < DIM)
    rows = (start + tokens).to(tl.int64)
    q = tl.load(
        query + (rows * q_token + heads.to(tl.int64) * q_head)[:, None] + dims * q_dim,
        mask=in_query,
        other=0.0,
    )

    # Bounds never decrease, so the tile's first and last tokens bound all its rows.
    past = key_len - query_len
    first, last = tile * ROWS // GROUP, tl.minimum((tile * ROWS + ROWS - 1) // GROUP, query_len - 1)
    _, any_lo, all_hi = _bounds(
        past + first, start + first, key_len, is_causal, window, prefix, spans, span_rows
    )
    any_prefix, all_lo, any_hi = _bounds(
        past + last, start + last, key_len, is_causal, window, prefix, spans, span_rows
    )
    first_tile, end_tile = any_lo // KEYS, tl.cdiv(tl.maximum(any_hi, any_prefix), KEYS)
    prefix_tiles = tl.minimum(tl.cdiv(any_prefix, KEYS), first_tile)
    first_inner = tl.cdiv(all_lo, KEYS)
    inner_tiles = tl.maximum(all_hi // KEYS - first_inner, 0)

    acc = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    top, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, -float("inf"))
        top = tl.maximum(top, sink)
        total = tl.exp2(sink - top)
    slopes = None
    if alibi_slopes is not None:
        slopes = tl.load(alibi_slopes + heads).to(tl.float32)
    positions = past + tokens

    # Inner tiles: every row sees every key, so nothing is masked.
    begin, end = _share(inner_tiles, split, splits, MIN_SPLIT_TILES)
    for index in range(first_inner + begin, first_inner + end):
        first_key = index * KEYS
        pages, slots = _locate(first_key, None, table, table_column, key_start, PAGE, KEYS)
        if key_tiles is not None:
            slot = key_start + first_key if PAGE == 0 else first_key % PAGE
            k = key_tiles.load([pages, slot, kv_head, 0]).reshape(KEYS, PADDED_DIM)
            v = value_tiles.load([pages, slot, kv_head, 0]).reshape(KEYS, PADDED_DIM)
        else:
            k = _load_tile(key, k_page, k_key, k_dim, pages, slots, None, DIM, PADDED_DIM)
            v = _load_tile(value, v_page, v_key, v_dim, pages, slots, None, DIM, PADDED_DIM)
        distance = positions[:, None] - (first_key + tl.arange(0, KEYS))[None, :]
        acc, top, total = _accumulate(
            acc, top, total, q, k, v, None, distance, scale, softcap, slopes, PLAIN_SCORES
        )

    # Edge tiles: the prefix, and both ends of the interval. A key that no row sees is never loaded.
    prefix_end, lo, hi = _bounds(
        positions, start + tokens, key_len, is_causal, window, prefix, spans, span_rows
    )
    begin, end = _share(prefix_tiles + end_tile - first_tile - inner_tiles, split, splits, MIN_SPLIT_TILES)
    for edge in range(begin, end):
        index = tl.where(edge < prefix_tiles, edge, edge - prefix_tiles + first_tile)
        first_key = tl.where(index < first_inner, index, index + inner_tiles) * KEYS
        columns = first_key + tl.arange(0, KEYS)
        wanted = (columns < any_prefix) | ((columns >= any_lo) & (columns < any_hi))
        pages, slots = _locate(first_key, wanted, table, table_column, key_start, PAGE, KEYS)
        k = _load_tile(key, k_page, k_key, k_dim, pages, slots, wanted, DIM, PADDED_DIM)
        v = _load_tile(value, v_page, v_key, v_dim, pages, slots, wanted, DIM, PADDED_DIM)
        columns = columns[None, :]
        visible = (columns < prefix_end[:, None]) | ((columns >= lo[:, None]) & (columns < hi[:, None]))
        distance = positions[:, None] - columns
        acc, top, total = _accumulate(
            acc, top, total, q, k, v, visible, distance, scale, softcap, slopes, PLAIN_SCORES
        )

    total = tl.where(total > 0, total, 1.0)
    acc *= (v_scale / total)[:, None]
    if splits == 1:
        places = out + (rows * out_token + heads.to(tl.int64) * out_head)[:, None] + dims * out_dim
        tl.store(places, acc.to(out.dtype.element_ty), mask=in_query)
    else:
        parts = program * ROWS + tl.arange(0, ROWS)
        tl.store(partials + parts[:, None] * PADDED_DIM + dims, acc, mask=in_query)
        tl.store(partials + tl.num_programs(0) * ROWS * PADDED_DIM + parts, top + tl.log2(total))


@triton.jit(do_not_specialize=_PLACEMENT)
def merge_splits(
    out, out_token, out_head, out_dim, out_rows, query_starts, work, uniform_query_len, partials, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Weighs one row's partial results by their share of the softmax."""
    kv_head, item = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    _, tile, start, query_len, _ = _place(item, out_rows, query_starts, work, uniform_query_len, GROUP, ROWS)
    pair = tile * ROWS + tl.program_id(1)
    if pair >= query_len * GROUP:
        return
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    parts = ((item * splits + split) * KV_HEADS + kv_head) * ROWS + tl.program_id(1)
    log_totals = partials + tl.num_programs(0) * splits * ROWS * PADDED_DIM
    log_total = tl.load(log_totals + parts, mask=split < splits, other=-float("inf"))
    present = (split < splits)[:, None] & (dims < DIM)[None, :]
    results = tl.load(partials + parts[:, None] * PADDED_DIM + dims[None, :], mask=present, other=0.0)
    weights = tl.exp2(log_total - tl.max(log_total, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    row, head = (start + pair // GROUP).to(tl.int64), (kv_head * GROUP + pair % GROUP).to(tl.int64)
    tl.store(
        out + row * out_token + head * out_head + dims * out_dim,
        merged.to(out.dtype.element_ty),
        mask=dims < DIM,
    )
