"""The device program: one tile of rows of one KV head, over one split of its keys.

`C` is a `constants.Constants`: all that a program is compiled for.
"""

import triton
import triton.language as tl

from vllm_attn_plugin.kernels.triton.arithmetic import LOG2_E, NO_SCORE, in_float16, scaled
from vllm_attn_plugin.kernels.triton.early_launch import await_earlier_launches
from vllm_attn_plugin.kernels.triton.placement import bounds, locate, share_of_keys
from vllm_attn_plugin.kernels.triton.rows import live_rows, load_query, store_result, tokens_and_heads
from vllm_attn_plugin.kernels.triton.splits import contribute
from vllm_attn_plugin.kernels.triton.tile_loops import (
    lagging_tiles,
    mapped_tiles,
    masked_tiles,
    overflowed,
    whole_tiles,
)

# Arguments that change from batch to batch or from layer to layer, and so must not cause a recompilation.
_PLACEMENT = ["out_rows", "query_starts", "work", "uniform_query_len", "arrivals"]
_RULE = ["keys", "table", "table_row", "causal", "causals", "window", "windows", "prefix", "prefixes"]
_SCORING = ["sinks", "alibi_slopes", "scales_on_device", "device_k_scale", "device_v_scale"]


@triton.jit(do_not_specialize=[*_PLACEMENT, *_RULE, "spans", "span_rows", *_SCORING])
def attend_tile(
    out, out_token, out_head, out_dim, query, q_token, q_head, q_dim,
    key, k_page, k_stride, k_head, value, v_page, v_stride, v_head,
    out_rows, query_starts, work, uniform_query_len, partials, arrivals,
    keys, table, table_row, causal, causals, window, windows, prefix, prefixes, spans, span_rows,
    scale, softcap, sinks, alibi_slopes, k_scale, v_scale, scales_on_device, device_k_scale, device_v_scale,
    key_map, value_map, C: tl.constexpr,
):  # fmt: skip
    """Attention for one tile of rows, over its share of the keys.

    The grid is work items times a band of KV heads, then splits, then bands.

    `keys` holds key lengths, or for packed keys (`C.page` 0) their starts. `causal`, `window` and `prefix`
    hold for all sequences, or are negative if each has its own. `causals` are bytes, `-causal` apart.
    """
    if C.launches_early:
        await_earlier_launches()
    if C.strides_of_8:  # Triton sees only multiples of 16, and would otherwise move one element at a time
        out_token, out_head, q_token, q_head = (
            _of_8(out_token),
            _of_8(out_head),
            _of_8(q_token),
            _of_8(q_head),
        )
        k_page, k_stride, k_head = _of_8(k_page), _of_8(k_stride), _of_8(k_head)
        v_page, v_stride, v_head = _of_8(v_page), _of_8(v_stride), _of_8(v_head)
    flags = (causal, causals, window, windows, prefix, prefixes)
    batch = (out_rows, query_starts, work, uniform_query_len, keys, flags, spans, span_rows)
    is_fp8: tl.constexpr = key.dtype.element_ty.primitive_bitwidth == 8
    if is_fp8:
        k_scale = tl.load(device_k_scale, scales_on_device != 0, k_scale)
        v_scale = tl.load(device_v_scale, scales_on_device != 0, v_scale)
    place, sequence, key_start, rule = locate(batch, False, C)
    extent, order, tiles, share = share_of_keys(place, rule, C)
    if (live_rows(place, C) <= 0) | (order[0] >= tiles):
        return

    key += place[1].to(tl.int64) * k_head + tl.cast(key_start, tl.int64) * k_stride
    value += place[1].to(tl.int64) * v_head + tl.cast(key_start, tl.int64) * v_stride
    source = ((key, k_page, k_stride), (value, v_page, v_stride), table + sequence.to(tl.int64) * table_row)
    q = load_query((query, q_token, q_head, q_dim), place, C)
    query_factors = 1.0
    if C.half_query:
        q, query_factors = in_float16(q, C)
    tokens, heads = tokens_and_heads(tl.arange(0, C.rows), place, C)
    slopes = tl.load(alibi_slopes + heads).to(tl.float32) if C.alibi else 0.0
    scoring = (scale * k_scale, softcap, slopes, rule[0] + tokens, query_factors)

    state = masked_tiles(
        _empty_state(sinks, heads, C), q, source, scoring, bounds(tokens, rule), extent, order, C, None
    )
    if not C.masks_all:
        _, _, first_whole, whole, _, gap = order
        begin, end = (first_whole + gap) * C.keys, (first_whole + gap + whole) * C.keys
        if C.tensor_maps:
            if whole > 0:
                maps = (key_map, value_map, source[2], key_start, place[1])
                state = mapped_tiles(state, q, maps, scoring, begin, end, C)
        elif not C.lags:
            state = whole_tiles(state, q, source, scoring, begin, end, C)
        elif whole > 0:
            state = lagging_tiles(state, q, source, scoring, begin, end, C)
        # Computed again, since keeping these through the loops would push the loops' values out of registers.
        place, sequence, key_start, rule = locate(batch, True, C)
        extent, order, tiles, share = share_of_keys(place, rule, C)
        if C.steady:  # noqa: SIM102 (decided when compiling)
            if whole > 0:  # noqa: SIM102 (spares most short tiles the reduction)
                if overflowed(state, C):
                    tokens, heads = tokens_and_heads(tl.arange(0, C.rows), place, C)
                    order = (order[0], order[1], order[2], 0 * whole, order[4], order[5])
                    state = _empty_state(sinks, heads, C)
                    state = masked_tiles(state, q, source, scoring, bounds(tokens, rule), extent, order, C, 1)

    acc, top, total = state
    total = tl.where(total > 0, total, 1.0)
    result, target = scaled(acc, 1 / total, C), (out, out_token, out_head, out_dim)
    if is_fp8:  # a separate product, as a steady total may use most of float32's range
        result = scaled(result, tl.full([C.rows], v_scale, tl.float32), C)
    if tiles <= share:
        for part in tl.static_range(tl.constexpr(C.v.parts)):
            dims = C.v.starts[part] + tl.arange(0, C.v.widths[part])
            store_result(target, result[part], tl.arange(0, C.rows), dims, place, C)
    else:
        contribute(target, result, top + tl.log2(total), partials, arrivals, tl.cdiv(tiles, share), place, C)


@triton.jit
def _of_8(stride):
    return stride // 8 * 8


@triton.jit
def _empty_state(sinks, heads, C: tl.constexpr):
    """The softmax's state before any key. A sink is a key with no value, which the first split sees first."""
    top, total = tl.full([C.rows], NO_SCORE, tl.float32), tl.full([C.rows], 0, tl.float32)
    if sinks is not None:
        sink = tl.where(tl.program_id(1) == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, -float("inf"))
        top = tl.maximum(top, sink)
        total = tl.exp2(sink - top)
    acc = ()
    for part in tl.static_range(tl.constexpr(C.v.parts)):
        acc += (tl.full([C.rows, C.v.widths[part]], 0, tl.float32),)
    return acc, top, total
