"""Puts the results of a list's splits together, in a launch of its own."""

from math import ceil
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from vllm_attn_plugin.kernels.triton import early_launch
from vllm_attn_plugin.kernels.triton.compiled import launcher_of
from vllm_attn_plugin.kernels.triton.early_launch import await_earlier_launches

# A program's channels and warps, by the most splits that it takes. Warps must not share a channel's splits:
# adding across warps takes several times as long as all the rest.
MERGES = {2: (512, 2), 4: (512, 2), 8: (256, 1), 16: (128, 1), 32: (64, 1), 64: (32, 1), 128: (32, 1)}


class Merge(NamedTuple):
    """A compiled program, launched as `launcher[heads, slices, 1](*buffers, splits, *constants)`."""

    launcher: Any
    slices: int
    constants: tuple

    @classmethod
    def of(cls, most_splits: int, buffers: tuple[torch.Tensor, ...], launches_early: bool) -> "Merge":
        (width, warps), size = MERGES[most_splits], buffers[0].shape[2]
        constants = (size, most_splits, width, launches_early)
        options = {"num_warps": warps} | (early_launch.OPTIONS if launches_early else {})
        return cls(
            launcher_of(merge_splits, (*buffers, 2, *constants), options), ceil(size / width), constants
        )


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
