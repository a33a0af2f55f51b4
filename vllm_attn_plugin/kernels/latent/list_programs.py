"""The device programs of latent attention. `C` is a `list_launch.ListConstants`.

A vector's channels are its body, which is always a value, and then its tail, which is one only in V4's packed
format. A program holds the body as a tuple of parts. A `source` is a cache, its stride between pages, a row's
list or block table, that list's length, and the most that its length can be.
"""

import triton
import triton.language as tl

from vllm_attn_plugin.kernels.triton.arithmetic import LOG2_E, NO_SCORE
from vllm_attn_plugin.kernels.triton.early_launch import admit_next_launch, await_earlier_launches

# A sum of unshifted weights is trusted between this and its inverse. That leaves 30 bits of float32's range
# for large values, and as many for small weights.
STEADY_LIMIT = tl.constexpr(2.0**96)
_BY_STEP = ["lists", "list_row", "lengths", "most", "sequences", "sinks"]


@triton.jit(do_not_specialize=[*_BY_STEP, *(f"other_{name}" for name in _BY_STEP[:4])])
def attend_list(
    out, partials, log_totals, body, body_row, body_head, tail, tail_row, tail_head,
    cache, page_stride, lists, list_row, lengths, most,
    other_cache, other_page_stride, other_lists, other_list_row, other_lengths, other_most,
    sequences, sinks, scale, cache_scale, C: tl.constexpr,
):  # fmt: skip
    """Some heads of one row, over one split of its list. The grid is rows, heads and slices; then splits."""
    if C.launches_early:
        await_earlier_launches()
        admit_next_launch()
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first_value = program % C.slices * C.part_width
    heads = program // C.slices % C.head_tiles * C.heads + tl.arange(0, C.heads)
    row = (program // (C.slices * C.head_tiles)).to(tl.int64)
    owner = tl.load(sequences + row).to(tl.int64) if C.paged else row
    source = (cache, page_stride, lists + owner * list_row, _length(lengths, row, most), most)
    other = source
    if C.other_page:
        other_length = _length(other_lengths, row, other_most)
        other = (other_cache, other_page_stride, other_lists + row * other_list_row, other_length, other_most)
    live = tl.minimum(heads, C.all_heads - 1).to(tl.int64)
    query = (body + row * body_row + live * body_head, tail + row * tail_row + live * tail_head)
    q = ()
    if not C.step_width:
        for part in tl.static_range(tl.constexpr(C.parts)):
            q += (_query(query[0], part * C.part_width, C.part_width, C.body, C),)
        if C.tail:
            q += (_query(query[1], 0, C.tail_width, C.tail, C),)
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
    total, sums = tl.exp2(sink - top), _zeros(C.keys, C)
    acc, tail_acc = (), _zeros(C.tail_width, C)
    for _ in tl.static_range(tl.constexpr(C.parts)):
        acc += (_zeros(C.part_width, C),)
    # Fetching slots one step early lets the compiler pipeline the loads that depend on them. Splits take
    # turns at the tiles, so that the first fetch need not wait for the length.
    ahead = _slots(source, other, split, own_tiles, C)
    for tile in tl.range(split, tiles, splits, num_stages=C.stages):
        slots = ahead
        ahead = _slots(source, other, tile + splits, own_tiles, C)
        place = _place(source, other, slots, tile, own_tiles, C)
        tails = _tails(place, DTYPE, C) if C.tail else 0
        if C.step_width:
            scores = _zeros(C.keys, C)
            for first in range(0, C.body, C.step_width):
                q_step = _query(query[0], first, C.step_width, C.body, C)
                scores = _scores(q_step, _bodies(place, first, C.step_width, DTYPE, C), scores, C)
            if C.tail:
                scores = _scores(_query(query[1], 0, C.tail_width, C.tail, C), tails, scores, C)
            scores *= scale
            values = (_bodies(place, first_value, C.part_width, DTYPE, C),)
        else:
            values = ()
            for part in tl.static_range(tl.constexpr(C.parts)):
                values += (_bodies(place, part * C.part_width, C.part_width, DTYPE, C),)
            if C.tail:
                scores = _all_scores(q, values + (tails,), scale, C)  # noqa: RUF005
            else:
                scores = _all_scores(q, values, scale, C)
        # Triton gives a product that feeds another one warp for each 16 rows, and lets further warps repeat
        # the work. It does not look through a branch, so this one, always taken, shares the work out.
        if splits > 0 if C.unchained else True:
            scores = tl.where(tl.expand_dims(place[2], 1 - KEYS), scores, -float("inf"))
        if STEADY:
            weights, decay = tl.exp2(scores), 1.0
            sums += weights
        else:
            new_top = tl.maximum(top, tl.max(scores, KEYS))
            weights, decay = tl.exp2(scores - tl.expand_dims(new_top, KEYS)), tl.exp2(top - new_top)
            top, total, decay = new_top, total * decay + tl.sum(weights, KEYS), tl.expand_dims(decay, KEYS)
        weights, added = weights.to(DTYPE), ()
        for part in tl.static_range(tl.constexpr(C.parts)):
            added += (_weighted(weights, values[part], acc[part] if STEADY else acc[part] * decay, C),)
        acc = added
        if C.tail_is_value:
            tail_acc = _weighted(weights, tails, tail_acc if STEADY else tail_acc * decay, C)
    if STEADY:
        total += tl.sum(sums, KEYS)
    return acc, tail_acc, top, total


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    out, partials, log_totals, splits,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr, LAUNCHES_EARLY: tl.constexpr,
):  # fmt: skip
    """`WIDTH` channels of one head of one row."""
    if LAUNCHES_EARLY:
        await_earlier_launches()
    head, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    places, exists = head * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    logs = tl.load(log_totals + places, exists, -float("inf"))
    parts = tl.load(partials + places[:, None] * SIZE + channels, exists[:, None] & (channels < SIZE), 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(parts.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * SIZE + channels, merged.to(out.dtype.element_ty), channels < SIZE)


@triton.jit
def _length(lengths, row, most):
    return most if lengths is None else tl.minimum(tl.load(lengths + row).to(tl.int32), most)


@triton.jit
def _slots(source, other, tile, own_tiles, C: tl.constexpr):
    """A tile's slots, or -1. Under a block table they are its blocks."""
    entries, length = source[2], source[3 if C.other_page else 4]
    if C.other_page:
        is_own = tile < own_tiles
        entries, length = entries if is_own else other[2], length if is_own else other[3]
        tile = tile if is_own else tile - own_tiles
    keys = tile * C.keys + tl.arange(0, C.keys)
    if C.paged and C.page % C.keys == 0:
        slots = tl.load(entries + tile // (C.page // C.keys), tile * C.keys < length, -1)
    else:
        slots = tl.load(entries + (keys // C.page if C.paged else keys), keys < length, -1)
    return slots


@triton.jit
def _place(source, other, slots, tile, own_tiles, C: tl.constexpr):
    """The address of each of a tile's vectors and of its scales, and whether the row sees it."""
    keys = tile * C.keys + tl.arange(0, C.keys)
    if C.paged:
        seen, blocks, within = keys < source[3], slots.to(tl.uint32), keys % C.page
    else:
        seen = (slots >= 0) if C.other_page else (slots >= 0) & (keys < source[3])
        blocks, within = slots.to(tl.uint32) // C.page, slots.to(tl.uint32) % C.page
    cache, page_stride, page = source[0], source[1], C.page
    if C.other_page:
        is_own = tile < own_tiles
        cache, page_stride = cache if is_own else other[0], page_stride if is_own else other[1]
        page = tl.where(is_own, C.page, C.other_page)
        blocks = tl.where(is_own, blocks, slots.to(tl.uint32) // C.other_page)
        within = tl.where(is_own, within, slots.to(tl.uint32) % C.other_page)
    pages, within = cache + blocks.to(tl.int64) * page_stride, within.to(tl.int32)
    vectors = pages + within * C.vector_stride
    if C.is_flat:
        vectors = cache + slots.to(tl.uint32).to(tl.int64) * C.vector_stride
    if C.scaled_width:
        vectors = tl.multiple_of(vectors, 16)
    scales = pages + (page * C.vector_stride + within * 8) if C.tail_is_value else vectors + C.body
    return vectors, scales, seen


@triton.jit
def _bodies(place, first, WIDTH: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr):
    """`[keys, WIDTH]` of the bodies, from channel `first`. What is not seen comes as zeros."""
    vectors, scales, seen = place
    channels, wanted = first + tl.arange(0, WIDTH), seen[:, None]
    if C.body % WIDTH:
        wanted &= channels < C.body
    tile = tl.load(vectors[:, None] + channels, wanted, 0 if C.scaled_width else 0.0)
    if C.scaled_width:
        tile = tile.to(tl.float8e4nv, bitcast=True)
    if tile.dtype.primitive_bitwidth == 8:
        tile = tile.to(tl.float16).to(tl.float32)  # NVIDIA's direct conversion is several times slower
    if C.scaled_width:  # it is no less than WIDTH, so each vector has one scale here
        number, words = first // C.scaled_width, scales.to(tl.pointer_type(tl.int32))
        if C.tail_is_value:  # a load of single bytes would not be pipelined
            bits = (tl.load(words + number // 4, seen, 0) >> number % 4 * 8 & 255) << 23
        else:
            bits = tl.load(words + number, seen, 0)
        tile *= bits.to(tl.float32, bitcast=True)[:, None]
    return tile.to(DTYPE)


@triton.jit
def _tails(place, DTYPE: tl.constexpr, C: tl.constexpr):
    vectors, channels, wanted = place[0] + C.tail_offset, tl.arange(0, C.tail_width), place[2][:, None]
    if C.scaled_width:
        vectors = vectors.to(tl.pointer_type(tl.bfloat16))
    if C.tail < C.tail_width:
        wanted &= channels < C.tail
    tile = tl.load(vectors[:, None] + channels, wanted, 0.0)
    return (tile if tile.dtype == DTYPE else tile.to(tl.float32)).to(DTYPE)


@triton.jit
def _query(heads, first, WIDTH: tl.constexpr, SIZE: tl.constexpr, C: tl.constexpr):
    channels = first + tl.arange(0, WIDTH)
    if SIZE % WIDTH:
        tile = tl.load(heads[:, None] + channels, channels[None, :] < SIZE, 0.0)
    else:
        tile = tl.load(heads[:, None] + channels)
    return tile


@triton.jit
def _zeros(WIDTH: tl.constexpr, C: tl.constexpr):
    if C.keys_lead:
        zeros = tl.full([WIDTH, C.heads], 0, tl.float32)
    else:
        zeros = tl.full([C.heads, WIDTH], 0, tl.float32)
    return zeros


@triton.jit
def _all_scores(query, keys, scale, C: tl.constexpr):
    """The scores of a query and keys that are both in parts."""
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
