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
    """`partials` holds every program's rows, then their log-sum-exps. `arrivals` returns to zero."""
    unit, splits = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(1)
    log_totals = partials + tl.num_programs(0) * tl.num_programs(2) * splits * (C.rows * C.v.padded)
    first = unit * splits * C.rows
    rows, live = tl.arange(0, C.rows), live_rows(place, C)
    slots = first + tl.program_id(1) * C.rows + rows
    for part in tl.static_range(tl.constexpr(C.v.parts)):
        dims = part * C.v.width + tl.arange(0, C.v.width)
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
    """Weighs partial results by their shares of the softmax. Tensors are `[splits, rows, head size]`."""
    dims = tl.arange(0, C.v.padded)[None, None, :]
    acc = tl.full([C.merged_rows, C.v.padded], 0, tl.float32)
    top = tl.full([C.merged_rows, 1], NO_SCORE, tl.float32)
    total = tl.full([C.merged_rows, 1], 0, tl.float32)
    for first_split in tl.range(0, used, C.merged_splits, num_stages=1):
        split = first_split + tl.arange(0, C.merged_splits)[:, None, None]
        places, present = slots[None, :, None] + split * C.rows, is_live[None, :, None] & (split < used)
        # Other compute units wrote these, so this one's own cache must not answer.
        results = tl.load(
            partials + places * C.v.padded + dims, present & (dims < C.v.size), 0.0, cache_modifier=".cg"
        )
        log_total = tl.load(log_totals + places, present, -float("inf"), cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(log_total, 0))
        decay, weights = tl.exp2(top - new_top), tl.exp2(log_total - new_top[None, :, :])
        acc, total, top = (
            acc * decay + tl.sum(results * weights, 0),
            total * decay + tl.sum(weights, 0),
            new_top,
        )
    return acc / tl.where(total > 0, total, 1.0)
