"""The `triton` kernel of latent attention. It never waits for the device, so a call replays in a graph."""

from functools import cache
from math import ceil
from typing import Any, NamedTuple

import torch
import triton

from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, Paged
from vllm_attn_plugin.kernels.latent.formats import CacheFormat
from vllm_attn_plugin.kernels.latent.list_programs import attend_list, merge_splits
from vllm_attn_plugin.kernels.latent.list_tiles import ListTile, ListTiles, list_tiles
from vllm_attn_plugin.kernels.triton import early_launch, tuning
from vllm_attn_plugin.kernels.triton.constants import Fields, padded

# How many channels a merging program takes, by the most splits that it takes.
_MERGES = {4: 512, 16: 256, 64: 64, 256: 32}
# The channels of a body, those that share a scale, where the tail begins, and the stride of vectors.
_PACKED = {CacheFormat.PACKED: (512, 128, 528, 656), CacheFormat.PACKED_V4: (448, 64, 448, 576)}

_compiled: set[tuple] = set()


class ListShape(NamedTuple):
    """All of a call that selects its programs."""

    heads: int
    width: int
    value_size: int
    form: CacheFormat
    vector_stride: int
    is_flat: bool  # no gap lies between one page's vectors and the next's
    paged: bool
    pages: tuple[int, ...]  # the block size of each source


class ListConstants(Fields):
    """The fields of a `ListShape` and a `ListTile`, and what follows from them."""


def attend(call: LatentCall, tile: ListTile | None = None) -> torch.Tensor:
    """`tile` replaces the device's own, to tune or to test."""
    first, cache = call.query_parts[0], call.sources[0].cache
    (rows, heads, _), card = first.shape, tuning.card_of(first.device)
    out = first.new_empty(rows, heads, call.value_size)
    if not rows:
        return out
    shape = ListShape(
        heads,
        sum(part.shape[2] for part in call.query_parts),
        call.value_size,
        CacheFormat.of(cache),
        cache.stride(1),
        cache.stride(0) == cache.shape[1] * cache.stride(1) and cache.shape[2] != CacheFormat.PACKED_V4.value,
        isinstance(call.sources[0], Paged),
        tuple(source.cache.shape[1] for source in call.sources),
    )
    tiles = list_tiles(card.family, heads, first.dtype, cache.element_size() == 1)
    tiles = ListTiles(*[tile] * 4) if tile else tiles
    most = sum(map(_most_keys, call.sources))
    tile = tiles.pick(rows, heads, most, card.compute_units)
    constants: Any = _constants(shape, tile, card.family)
    programs = rows * constants.head_tiles * constants.slices
    splits = min(
        card.compute_units * tile.programs_per_unit // programs, most // tile.split_keys, tile.most_splits
    )
    splits = max(splits, 1)
    # In the output's dtype, which at most doubles its rounding error and halves the traffic.
    partials = out.new_empty(out.numel() * splits) if splits > 1 else out
    log_totals = out.new_empty(rows * heads * splits if splits > 1 else 4, dtype=torch.float32)
    arguments = (out, partials, log_totals, *_arguments(call, constants.body))

    signature = (shape, tiles, first.device, first.dtype, cache.dtype, *(each is None for each in arguments))
    if signature not in _compiled and isinstance(attend_list, triton.JITFunction):
        _compile_all(arguments, shape, tiles, card.family)
        _compiled.add(signature)
    attend_list[programs, splits](*arguments, constants, **_options(tile, card.family))
    if splits > 1:
        most_splits = next(each for each in _MERGES if splits <= each)
        grid = (rows * heads, ceil(call.value_size / _MERGES[most_splits]))
        merge_splits[grid](*arguments[:3], splits, **_merge_options(shape, most_splits, card.family))
    return out


def _compile_all(arguments: tuple, shape: ListShape, tiles: ListTiles, family: str) -> None:
    """Compile and load each program that a later step could need, so that none stalls."""
    programs = [
        attend_list.warmup(*arguments, _constants(shape, tile, family), grid=(1,), **_options(tile, family))
        for tile in set(tiles)
    ]
    programs += [
        merge_splits.warmup(*arguments[:3], 2, grid=(1,), **_merge_options(shape, most, family))
        for most in _MERGES
        if most <= max(tile.most_splits for tile in tiles)
    ]
    for program in programs:
        program[1, 1, 1]  # launches nothing


def _arguments(call: LatentCall, body: int) -> tuple:
    parts = call.query_parts
    if parts[0].shape[2] != body:
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        parts = (whole[..., :body], whole[..., body:])
    parts = (parts[0], parts[-1] if parts[-1].shape[2] else parts[0])
    parts = tuple(part if part.stride(2) == 1 else part.contiguous() for part in parts)
    sources = [
        (each.cache, each.cache.stride(0), each[1], each[1].stride(0), each.lengths, _most_keys(each))
        for each in call.sources
    ]
    return (
        *(value for part in parts for value in (part, *part.stride()[:2])),
        *sources[0],
        *(sources[1] if len(sources) > 1 else [None] * 6),
        getattr(call.sources[0], "sequences", None),
        *(call.sinks, float(call.scale), float(call.cache_scale)),
    )


def _most_keys(source: Paged | Listed) -> int:
    return source[1].shape[1] * (source.cache.shape[1] if isinstance(source, Paged) else 1)


@cache
def _constants(shape: ListShape, tile: ListTile, family: str) -> ListConstants:
    plain = (shape.value_size, 0, shape.value_size, shape.vector_stride)
    body, scaled_width, tail_offset, vector_stride = _PACKED.get(shape.form, plain)
    part_width = min(tile.part_width, scaled_width or padded(body))
    return ListConstants.of(
        all_heads=shape.heads,
        heads=tile.heads,
        head_tiles=ceil(shape.heads / tile.heads),
        keys=tile.keys,
        value_size=shape.value_size,
        body=body,
        is_flat=shape.is_flat and not shape.paged and len(shape.pages) == 1,
        tail=shape.width - body,
        tail_width=padded(max(shape.width - body, 1)),
        tail_offset=tail_offset,
        tail_is_value=shape.form is CacheFormat.PACKED_V4,
        scaled_width=scaled_width,
        vector_stride=vector_stride,
        paged=shape.paged,
        page=shape.pages[0],
        other_page=sum(shape.pages[1:]),
        step_width=min(tile.step_width, scaled_width or padded(body)),
        part_width=part_width,
        parts=1 if tile.step_width else ceil(body / part_width),
        slices=ceil(body / part_width) if tile.step_width else 1,
        stages=tile.stages,
        steady=tile.steady,
        keys_lead=tile.keys_lead,
        unchained=tile.unchained,
        launches_early=family == "hopper",
    )


def _options(tile: ListTile, family: str) -> dict[str, Any]:
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages}
    options |= {"grf_mode": tile.grf_mode} if tile.grf_mode else {}
    return options | (early_launch.OPTIONS if family == "hopper" else {})


def _merge_options(shape: ListShape, most_splits: int, family: str) -> dict[str, Any]:
    sizes = {"SIZE": shape.value_size, "SPLITS": most_splits, "WIDTH": _MERGES[most_splits]}
    return (
        sizes | {"LAUNCHES_EARLY": family == "hopper"} | (early_launch.OPTIONS if family == "hopper" else {})
    )
