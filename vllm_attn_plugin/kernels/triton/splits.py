"""How programs that shared a tile's keys put their results together, within the same launch.

Each leaves its result in `partials`, and counts itself in `arrivals`. The last to arrive merges them,
so no program ever waits for another.
"""

import triton
import triton.language as tl

from vllm_attn_plugin.kernels.triton.arithmetic import NO_SCORE
from vllm_attn_plugin.kernels.triton.rows import live_rows, store_result


@triton.jit
def contribute(out, result, log_total, partials, arrivals, used, place, C: tl.constexpr):
    """Store this split's result. The last split to arrive merges them all into `out`.

    `partials` holds every program's rows, then their log-sum-exps. `arrivals` returns to zero.
    """
    unit, splits = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(1)
    log_totals = partials + tl.num_programs(0) * tl.num_programs(2) * splits * (C.rows * C.v.padded)
    first = unit * splits * C.rows
    rows, live = tl.arange(0, C.rows), live_rows(place, C)
    slots = first + tl.program_id(1) * C.rows + rows
    for part in tl.static_range(tl.constexpr(C.v.parts)):
        dims = C.v.starts[part] + tl.arange(0, C.v.widths[part])
        tl.store(partials + slots[:, None] * C.v.padded + dims, result[part], mask=(rows < live)[:, None])
    tl.store(log_totals + slots, log_total, mask=rows < live)
    tl.debug_barrier()  # one thread counts for the program, once all have stored
    if tl.atomic_add(arrivals + unit, 1, sem="acq_rel") == used - 1:
        tl.store(arrivals + unit, 0)
        for first_row in tl.range(0, live, C.merged_rows, num_stages=1):
            some = first_row + tl.arange(0, C.merged_rows)
            merged = _merged(partials, log_totals, first + some, some < live, used, C)
            store_result(out, merged, some, tl.arange(0, C.v.padded), place, C)


@triton.jit
def _merged(partials, log_totals, slots, is_live, used, C: tl.constexpr):
    """Weighs partial results by their shares of the softmax."""
    dims = tl.arange(0, C.v.padded)[None, :]
    results = partials + (slots[:, None] * C.v.padded + dims)
    acc = tl.full([C.merged_rows, C.v.padded], 0, tl.float32)
    top, total = tl.full([C.merged_rows], NO_SCORE, tl.float32), tl.full([C.merged_rows], 0, tl.float32)
    for first in tl.range(0, used, C.merged_splits, num_stages=1):
        # Several splits load in one trip to memory. Other programs wrote them, so bypass the local cache.
        values, logs, new_top = (), (), top
        for step in tl.static_range(tl.constexpr(C.merged_splits)):
            present, offset = is_live & (first + step < used), (first + step) * C.rows
            exists = present[:, None] & (dims < C.v.size)
            values += (tl.load(results + offset * C.v.padded, exists, 0.0, cache_modifier=".cg"),)
            logs += (tl.load(log_totals + slots + offset, present, -float("inf"), cache_modifier=".cg"),)
        for step in tl.static_range(tl.constexpr(C.merged_splits)):
            new_top = tl.maximum(new_top, logs[step])
        decay = tl.exp2(top - new_top)
        acc, total, top = acc * decay[:, None], total * decay, new_top
        for step in tl.static_range(tl.constexpr(C.merged_splits)):
            weight = tl.exp2(logs[step] - top)
            acc, total = acc + values[step] * weight[:, None], total + weight
    return acc * (1 / tl.where(total > 0, total, 1.0))[:, None]
