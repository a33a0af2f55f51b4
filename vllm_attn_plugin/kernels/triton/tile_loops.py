"""The device's loops over tiles of keys, which fold each into a running softmax in base 2.

`state` is `(acc, top, total)`: each row's weighted values, its reference score and its sum of
weights. `source` says where keys lie, and `scoring` how they are scored.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The reference score of a row that has seen nothing. Being finite, it never gives inf - inf.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def masked_tiles(state, q, source, scoring, bounds, extent, order, C: tl.constexpr, STAGES: tl.constexpr):
    """Tiles that some rows see only in part. A key that no row sees is never loaded."""
    acc, top, total = state
    prefix_end, lo, hi = bounds
    any_prefix, any_lo, any_hi = extent
    begin, end = order[0], order[1]
    key_end = tl.maximum(any_prefix, any_hi)
    width = (hi - lo).to(tl.uint32)
    ahead = _pages(source, _first_key(begin, order, C), key_end, C)
    for step in tl.range(begin, end, num_stages=STAGES):
        first_key, pages = _first_key(step, order, C), ahead
        ahead = _pages(source, _first_key(step + 1, order, C), key_end, C)
        columns = tl.arange(0, C.keys)
        wanted = (first_key + columns >= any_lo) & (first_key + columns < any_hi)
        # Unsigned, one comparison tests both ends of the interval.
        visible = (columns[None, :] + (first_key - lo)[:, None]).to(tl.uint32) < width[:, None]
        if C.has_prefix:
            wanted |= first_key + columns < any_prefix
            visible |= first_key + columns[None, :] < prefix_end[:, None]
        k = _load(source[0], source[1], C.k_stride, C.k_dim, C.dim, C.padded_dim, pages, first_key, wanted, C)
        scores, to_base_2 = _scores(q, k, first_key, scoring, C)
        scores = tl.where(visible, scores, -float("inf"))
        acc, top, total = _raise_top(acc, top, total, tl.max(scores, 1) * to_base_2)
        weights = tl.exp2(scores * to_base_2 - top[:, None])
        total += tl.sum(weights, 1)
        v = _load(
            source[2],
            source[3],
            C.v_stride,
            C.v_dim,
            C.value_dim,
            C.padded_value_dim,
            pages,
            first_key,
            wanted,
            C,
        )
        acc = _add_product(acc, weights.to(q.dtype), v.to(q.dtype))
    return acc, top, total


@triton.jit
def whole_tiles(state, q, source, scoring, begin, end, C: tl.constexpr):
    """Keys `[begin, end)`, which every row sees.

    With `C.steady`, the reference score stays where the masked tiles left it. Softmax is the same for
    any reference, so this only risks overflow, which the caller checks. It saves finding each tile's
    maximum and rescaling the result.
    """
    acc, top, total = state
    if C.steady:
        top = tl.where((top == NO_SCORE) & (begin < end), 0.0, top)
        sums = tl.full(
            [C.rows, 8], 0, tl.float32
        )  # columns that one thread holds, so adding needs no exchange
    # Fetching page numbers one step early lets the compiler pipeline the loads that depend on them.
    ahead = _pages(source, begin, end, C)
    for first_key in range(begin, end, C.keys):
        pages = ahead
        ahead = _pages(source, first_key + C.keys, end, C)
        k = _load(source[0], source[1], C.k_stride, C.k_dim, C.dim, C.padded_dim, pages, first_key, None, C)
        scores, to_base_2 = _scores(q, k, first_key, scoring, C)
        if not C.steady:
            acc, top, total = _raise_top(acc, top, total, tl.max(scores, 1) * to_base_2)
        weights = tl.exp2(scores * to_base_2 - top[:, None])
        v = _load(
            source[2],
            source[3],
            C.v_stride,
            C.v_dim,
            C.value_dim,
            C.padded_value_dim,
            pages,
            first_key,
            None,
            C,
        )
        acc = _add_product(acc, weights.to(q.dtype), v.to(q.dtype))
        if C.steady:
            sums += tl.sum(weights.reshape(C.rows, C.keys // 8, 8), 1)
        else:
            total += tl.sum(weights, 1)
    if C.steady:
        total += tl.sum(sums, 1)
    return acc, top, total


@triton.jit
def _first_key(step, order, C: tl.constexpr):
    """Steps pass over the whole tiles, and over the gap between the prefix and the interval."""
    _, _, first_whole, whole_count, prefix_tiles, gap = order
    tile = tl.where(step < first_whole, step, step + whole_count)
    return tl.where(tile < prefix_tiles, tile, tile + gap) * C.keys


@triton.jit
def _pages(source, first_key, key_end, C: tl.constexpr):
    """The page of a tile of keys, or of each key where a tile can cross pages."""
    table = source[4]
    if C.page == 0:
        pages = tl.full([], 0, tl.int32)
    elif C.page % C.keys == 0:
        pages = tl.load(table + first_key // C.page, mask=first_key < key_end, other=0)
    else:
        columns = first_key + tl.arange(0, C.keys)
        pages = tl.load(table + columns // C.page, mask=columns < key_end, other=0)
    return pages


@triton.jit
def _load(
    cache, page_stride, STRIDE: tl.constexpr, DIM_STRIDE: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, pages, first_key, wanted, C: tl.constexpr,
):  # fmt: skip
    slots, dims = tl.arange(0, C.keys), tl.arange(0, PADDED)[None, :]
    if C.wide_offsets:
        slots, dims = slots.to(tl.int64), dims.to(tl.int64)
    if C.page == 0:
        cache += tl.cast(first_key, tl.int64) * STRIDE
    elif C.page % C.keys == 0:
        cache += pages.to(tl.int64) * page_stride + tl.cast(first_key % C.page, tl.int64) * STRIDE
    else:
        cache += (pages.to(tl.int64) * page_stride)[:, None]
        slots = (slots if C.keys % C.page == 0 else first_key + slots) % C.page
    pointers = cache + (slots[:, None] * STRIDE + dims * DIM_STRIDE)
    if wanted is not None:
        tile = tl.load(pointers, mask=wanted[:, None] & (dims < DIM), other=0.0)
    elif DIM < PADDED:
        tile = tl.load(pointers, mask=dims < DIM, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _scores(q, k, first_key, scoring, C: tl.constexpr):
    """The scores, and the positive factor still to apply. That waits to fuse with the exponent."""
    scale, softcap, slopes, positions = scoring
    if q.dtype == tl.float32:  # one long chain of additions would round more than torch's product does
        parts: tl.constexpr = C.padded_dim // 16
        q = q.reshape(C.rows, parts, 16).permute(1, 0, 2)
        k = k.to(q.dtype).reshape(C.keys, parts, 16).permute(1, 2, 0)
        scores = tl.sum(tl.dot(q, k, input_precision="ieee"), 0)
    else:
        scores = tl.dot(q, k.to(q.dtype).T)
    if C.softcap or C.alibi or not C.positive_scale:
        scores *= scale
        scale = 1.0
    if C.softcap:
        scores = _tanh(scores * (1 / softcap)) * softcap
    if C.alibi:
        distance = positions[:, None] - (first_key + tl.arange(0, C.keys))[None, :]
        scores -= slopes[:, None] * tl.abs(distance).to(tl.float32)
    return scores, tl.cast(scale, tl.float32) * LOG2_E


@triton.jit
def _add_product(acc, weights, v):
    if v.dtype == tl.float32:
        # Each tile is summed apart, to round less. The compiler would fold a plain addition into the product.
        acc -= tl.dot(-weights, v, input_precision="ieee")
    else:
        acc = tl.dot(weights, v, acc)
    return acc


@triton.jit
def _raise_top(acc, top, total, tile_top):
    new_top = tl.maximum(top, tile_top)
    decay = tl.exp2(top - new_top)
    return acc * decay[:, None], new_top, total * decay


@triton.jit
def _tanh(x):
    # Near zero the quotient cancels, and a soft cap multiplies that error: use the series there.
    decay = tl.exp2(tl.abs(x) * -2 * LOG2_E)
    far = (1 - decay) / (1 + decay)
    near = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
    return tl.where(tl.abs(x) < 0.2, near, tl.where(x < 0, -far, far))
