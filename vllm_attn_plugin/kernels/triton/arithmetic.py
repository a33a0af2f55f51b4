"""The device's steps of a running softmax in base 2. Whatever spans a head is a tuple of its parts."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The reference score of a row that has seen nothing. Being finite, it never gives inf - inf.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def scores_of(q, k, first_key, scoring, C: tl.constexpr):
    """The scores, and the positive factor still to apply. That waits to fuse with the exponent."""
    scale, softcap, slopes, positions, query_factors = scoring
    scores = tl.full([C.rows, C.keys], 0, tl.float32)
    for part in tl.static_range(tl.constexpr(C.k.parts)):
        q_part, k_part = q[part], _widened(k[part], q[part].dtype)
        if q_part.dtype == tl.float32:  # one long chain of additions would round more than torch's product
            q_part = q_part.reshape(C.rows, C.k.widths[part] // 16, 16).permute(1, 0, 2)
            k_part = k_part.reshape(C.keys, C.k.widths[part] // 16, 16).permute(1, 2, 0)
            scores += tl.sum(tl.dot(q_part, k_part, input_precision="ieee"), 0)
        else:
            scores = tl.dot(q_part, k_part.T, scores)
    if C.half_query:
        scores *= query_factors[:, None]
    if C.softcap:
        scores, scale = _tanh(scores * (scale / softcap), C), softcap
    if C.alibi or not C.positive_scale:
        scores, scale = scores * scale, 1.0
    if C.alibi:
        distance = positions[:, None] - (first_key + tl.arange(0, C.keys))[None, :]
        scores -= slopes[:, None] * tl.abs(distance).to(tl.float32)
    return scores, tl.cast(scale, tl.float32) * LOG2_E


@triton.jit
def add_values(acc, weights, v, C: tl.constexpr):
    sums = ()
    for part in tl.static_range(tl.constexpr(C.v.parts)):
        values = _widened(v[part], weights.dtype)
        if values.dtype == tl.float32:
            # Each tile is summed apart, to round less. The compiler would fold a plain addition into the
            # product, so this subtracts the negated product.
            sums += (acc[part] - tl.dot(-weights, values, input_precision="ieee"),)
        else:
            sums += (tl.dot(weights, values, acc[part]),)
    return sums


@triton.jit
def raise_top(acc, top, total, tile_top, C: tl.constexpr):
    new_top = tl.maximum(top, tile_top)
    decay = tl.exp2(top - new_top)
    return scaled(acc, decay, C), new_top, total * decay


@triton.jit
def scaled(acc, factors, C: tl.constexpr):
    products = ()
    for part in tl.static_range(tl.constexpr(C.v.parts)):
        products += (acc[part] * factors[:, None],)
    return products


@triton.jit
def in_float16(q, C: tl.constexpr):
    """The query, each row scaled by a power of two to fit float16, and the factors that undo that."""
    largest = tl.full([C.rows], 2.0**-100, tl.float32)
    for part in tl.static_range(tl.constexpr(C.k.parts)):
        largest = tl.maximum(largest, tl.max(tl.abs(q[part].to(tl.float32)), 1))
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) - 14  # biased, as in the bits of a float32
    parts = ()
    for part in tl.static_range(tl.constexpr(C.k.parts)):
        parts += ((q[part] * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.float16),)
    return parts, (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _widened(tile, DTYPE: tl.constexpr):
    if tile.dtype.primitive_bitwidth == 8 and tl.bfloat16 == DTYPE:
        tile = tile.to(tl.float16).to(tl.float32)  # NVIDIA's direct conversion is several times slower
    return tile.to(DTYPE)


@triton.jit
def _tanh(x, C: tl.constexpr):
    if C.native_tanh:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # Near zero the quotient cancels, and a soft cap multiplies that error: use the series there.
        decay = tl.exp2(tl.abs(x) * -2 * LOG2_E)
        far = (1 - decay) / (1 + decay)
        near = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        result = tl.where(tl.abs(x) < 0.2, near, tl.where(x < 0, -far, far))
    return result
