"""What a program is compiled for: the layer and the tile, and nothing about the batch's size."""

import math
from functools import cache
from itertools import accumulate
from typing import NamedTuple, Self

import torch
import triton

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.triton import tuning
from vllm_attn_plugin.kernels.triton.tile import Tile


class Variant(NamedTuple):
    """What selects a program, beside the layer's shape and the tile."""

    key_strides: tuple[int, int]  # from one key to the next, and within one
    value_strides: tuple[int, int]
    aligned: bool  # every head of every key and value starts at a multiple of 16 bytes
    has_prefix: bool
    positive_scale: bool
    strides_of_8: bool = False  # all strides of tokens and heads are multiples of 8, but not all of 16


class Fields(str):
    """Named constants that are also a string, since Triton turns constants into JSON for vLLM's hooks."""

    @classmethod
    def of(cls, **fields: object) -> Self:
        constants = cls("_".join(f"{name}{value}" for name, value in fields.items()))
        vars(constants).update(fields)
        return constants


class Head(Fields):
    """One head of the keys or the values. The device holds it as `parts` tiles, side by side."""

    size: int
    padded: int  # to a power of two
    parts: int
    widths: tuple[int, ...]  # of the parts
    starts: tuple[int, ...]
    stride: int  # from one key to the next. It is 0 for packed keys, whose stride is an argument
    dim_stride: int


class Constants(Fields):
    kv_heads: int
    group: int
    k: Head
    v: Head
    page: int  # 0 for packed keys
    descriptors: bool
    wide_offsets: bool  # offsets within a page or a tile can pass int32
    has_prefix: bool
    positive_scale: bool
    strides_of_8: bool
    softcap: bool
    native_tanh: bool
    launches_early: bool  # see `early_launch.py`
    alibi: bool
    rows: int
    keys: int
    band: int
    steady: bool
    lags: bool
    tensor_maps: bool
    masks_all: bool
    half_query: bool  # compute in float16, to which fp8 widens in a fraction of the instructions
    idle_programs: int
    idle_split_tiles: int
    busy_split_tiles: int
    merged_rows: int
    merged_splits: int


@cache
def constants_for(layer: LayerShape, tile: Tile, variant: Variant) -> Constants:
    page = layer.block_size or 0
    k = _head(layer.head_size, variant.key_strides, layer, tile)
    v = _head(layer.value_size, variant.value_strides, layer, tile)
    # A descriptor covers keys of one page, whose elements are adjacent.
    keys_in_page = math.gcd(tile.keys, page)
    is_regular = variant.aligned and k.dim_stride == v.dim_stride == 1
    descriptors = tile.descriptors and is_regular and keys_in_page >= 16
    keys = keys_in_page if descriptors else tile.keys
    longest_stride = max(*variant.key_strides, *variant.value_strides)
    merged = max(tile.merged_per_thread * 32 * tile.warps // v.padded, 1)
    # A decode fills only `group` rows of its tile.
    wanted_rows = triton.next_power_of_2(layer.group) if tile.rows < 64 else tile.rows
    merged_rows = min(tile.rows, wanted_rows, max(merged // 2, 1))
    steady = tile.steady and layer.dtype != torch.float16  # float16 weights would overflow at 2**16
    tensor_maps = tile.tensor_maps and steady and is_regular and page % keys == 0
    return Constants.of(
        kv_heads=layer.num_kv_heads,
        group=layer.group,
        k=k,
        v=v,
        page=page,
        descriptors=descriptors,
        wide_offsets=longest_stride * (max(keys, page) + max(k.padded, v.padded)) >= 2**31,
        has_prefix=variant.has_prefix,
        positive_scale=variant.positive_scale,
        strides_of_8=variant.strides_of_8,
        softcap=layer.softcap,
        native_tanh=layer.softcap and layer.dtype != torch.float32 and tuning.is_hopper(layer.device),
        launches_early=tuning.is_hopper(layer.device),
        alibi=layer.alibi,
        rows=tile.rows,
        keys=keys,
        band=math.gcd(layer.num_kv_heads, tile.band),
        steady=steady,
        lags=tile.lags and steady and page % keys == 0,  # a page per key needs too many registers
        tensor_maps=tensor_maps,
        masks_all=tile.masks_all,
        half_query=layer.kv_dtype.itemsize == 1 and layer.dtype == torch.bfloat16 and not tile.steady,
        idle_programs=tuning.IDLE_PROGRAMS,
        idle_split_tiles=math.ceil(tile.split_keys[0] / keys),
        busy_split_tiles=math.ceil(tile.split_keys[1] / keys),
        merged_rows=merged_rows,
        merged_splits=min(max(merged // merged_rows // (1 if tile.masks_all else 2), 1), 8),
    )


def padded(head_size: int) -> int:
    return max(1 << (head_size - 1).bit_length(), 16)


def _head(size: int, strides: tuple[int, int], layer: LayerShape, tile: Tile) -> Head:
    widths = part_widths(size, tile)
    return Head.of(
        size=size,
        padded=padded(size),
        parts=len(widths),
        widths=widths,
        starts=tuple(accumulate(widths[:-1], initial=0)),
        stride=strides[0] * layer.paged,
        dim_stride=strides[1],
    )


def part_widths(size: int, tile: Tile) -> tuple[int, ...]:
    """Powers of two that cover a head. Padding 72 to 128 in one part would nearly double the work."""
    whole = padded(size)
    if tile.unequal_parts:
        totals = range(math.ceil(size / 16) * 16, whole + 1, 16)
        total = next(each for each in totals if each.bit_count() <= tile.unequal_parts)
        return tuple(1 << bit for bit in reversed(range(total.bit_length())) if total >> bit & 1)
    parts, width = (3, whole // 4) if 128 < size <= whole * 3 // 4 else (1, whole)
    if width > tile.part_width:
        parts, width = math.ceil(size / tile.part_width), tile.part_width
    return (width,) * parts
