"""The `triton` kernel of latent attention. It never waits for the device, so a call replays in a graph."""

from math import ceil
from typing import Any, NamedTuple

import torch

from vllm_attn_plugin.kernels.latent.call import LatentCall, Listed, Paged
from vllm_attn_plugin.kernels.latent.formats import CacheFormat
from vllm_attn_plugin.kernels.latent.list_merge import MERGES, Merge
from vllm_attn_plugin.kernels.latent.list_programs import attend_list
from vllm_attn_plugin.kernels.latent.list_tiles import ListTile, ListTiles, list_tiles
from vllm_attn_plugin.kernels.triton import early_launch, tuning
from vllm_attn_plugin.kernels.triton.compiled import launcher_of
from vllm_attn_plugin.kernels.triton.constants import Fields, padded


class _Layout(NamedTuple):
    """How a vector lies in its cache."""

    body: int  # its channels
    scaled_width: int  # how many of them share a scale, or 0
    tail_offset: int
    vector_stride: int


_PACKED = {CacheFormat.PACKED: _Layout(512, 128, 528, 656), CacheFormat.PACKED_V4: _Layout(448, 64, 448, 576)}


class ListShape(NamedTuple):
    """All of a call that selects its programs."""

    heads: int
    width: int
    value_size: int
    form: CacheFormat
    is_fp8: bool
    vector_stride: int
    is_flat: bool  # no gap lies between one page's vectors and the next's
    paged: bool
    pages: tuple[int, ...]  # the block size of each source

    @classmethod
    def of(cls, call: LatentCall) -> "ListShape":
        parts, cache = call.query_parts, call.sources[0].cache
        form, (page_stride, vector_stride, _) = CacheFormat.of(cache), cache.stride()
        return cls(
            parts[0].shape[1],
            sum(part.shape[2] for part in parts),
            call.value_size,
            form,
            cache.element_size() == 1,
            vector_stride,
            page_stride == cache.shape[1] * vector_stride and form is not CacheFormat.PACKED_V4,
            isinstance(call.sources[0], Paged),
            tuple(source.cache.shape[1] for source in call.sources),
        )

    @property
    def layout(self) -> _Layout:
        return _PACKED.get(self.form) or _Layout(self.value_size, 0, self.value_size, self.vector_stride)


class ListConstants(Fields):
    """The fields of a `ListShape` and a `ListTile`, and what follows from them."""


class ListPrograms:
    """Each program that a layer's steps could need, compiled at once so that no later step stalls."""

    def __init__(self, shape: ListShape, out: torch.Tensor, arguments: tuple, tile: ListTile | None) -> None:
        family, self.units = tuning.card_of(out.device)
        self.tiles = list_tiles(family, shape.heads, out.dtype, shape.is_fp8)
        if tile:
            self.tiles = ListTiles(*[tile] * len(self.tiles))
        buffers = (out, out, out.new_empty(1, dtype=torch.float32))
        self._by_tile = {}
        for each in set(self.tiles):
            constants: Any = _constants(shape, each, family)
            launcher = launcher_of(attend_list, (*buffers, *arguments, constants), _options(each, family))
            self._by_tile[each] = launcher, constants
        most_splits = max(each.most_splits for each in self.tiles)
        self._merges = {
            most: Merge.of(most, buffers, family == "hopper") for most in MERGES if most <= most_splits
        }

    def run(self, out: torch.Tensor, arguments: tuple, most_keys: int) -> None:
        rows, heads, _ = out.shape
        tile = self.tiles.pick(rows, heads, most_keys, self.units)
        launcher, constants = self._by_tile[tile]
        programs = rows * constants.head_tiles * constants.slices
        splits = tile.splits(programs, most_keys, self.units)
        # In the output's dtype, which at most doubles its rounding error and halves the traffic.
        partials = out.new_empty(out.numel() * splits) if splits > 1 else out
        buffers = (out, partials, out.new_empty(rows * heads * splits, dtype=torch.float32))
        launcher[programs, splits, 1](*buffers, *arguments, constants)
        if splits > 1:
            merge = self._merges[1 << (splits - 1).bit_length()]
            merge.launcher[rows * heads, merge.slices, 1](*buffers, splits, *merge.constants)


_programs: dict[tuple, ListPrograms] = {}


def attend(call: LatentCall, tile: ListTile | None = None) -> torch.Tensor:
    """`tile` replaces the device's own, to tune or to test."""
    first = call.query_parts[0]
    out = first.new_empty(*first.shape[:2], call.value_size)
    if not out.numel():
        return out
    shape = ListShape.of(call)
    arguments, traits = _arguments(call, shape.layout.body)
    if (programs := _programs.get(signature := (shape, tile, first.device, traits))) is None:
        programs = _programs[signature] = ListPrograms(shape, out, arguments, tile)
    programs.run(out, arguments, sum(map(_most_keys, call.sources)))
    return out


def _arguments(call: LatentCall, body: int) -> tuple[tuple, tuple]:
    """Those of `attend_list` after its buffers, and all of them that Triton would choose a program by."""
    parts = call.query_parts
    if parts[0].shape[2] != body:
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        parts = whole.split_with_sizes((body, whole.shape[2] - body), 2)
    arguments: list[Any] = []
    traits: list[Any] = []
    for part in (parts[0], parts[-1] if parts[-1].shape[2] else parts[0]):
        part = part if part.stride(2) == 1 else part.contiguous()
        arguments += part, *(strides := part.stride()[:2])
        traits += part.dtype, part.data_ptr() % 16, *map(_kind_of, strides)
    for source in call.sources:
        cache, lists, lengths = source[:3]
        slots = min(cache.shape[0] * cache.shape[1], 2**31 - 1)
        arguments += cache, cache.stride(0), slots, lists, lists.stride(0), lengths, _most_keys(source)
        traits += (
            cache.dtype,
            cache.data_ptr() % 16,
            _kind_of(cache.stride(0)),
            lists.dtype,
            _dtype_of(lengths),
        )
    sequences = getattr(call.sources[0], "sequences", None)
    arguments += [None] * 7 * (2 - len(call.sources))
    arguments += sequences, call.sinks, float(call.scale), float(call.cache_scale)
    return tuple(arguments), (*traits, _dtype_of(sequences), _dtype_of(call.sinks))


def _kind_of(stride: int) -> tuple[bool, bool, bool]:
    return stride == 1, stride % 16 == 0, stride < 2**31


def _dtype_of(tensor: torch.Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _most_keys(source: Paged | Listed) -> int:
    return source[1].shape[1] * (source.cache.shape[1] if isinstance(source, Paged) else 1)


def _constants(shape: ListShape, tile: ListTile, family: str) -> ListConstants:
    body, scaled_width, tail_offset, vector_stride = shape.layout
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
        fetches_first=tile.fetches_first,
        widens_once=shape.is_fp8 and family == "hopper" and tile.step_width == 0,
        scanned=512 * tile.warps,
        launches_early=family == "hopper",
    )


def _options(tile: ListTile, family: str) -> dict[str, Any]:
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages}
    options |= {"grf_mode": tile.grf_mode} if tile.grf_mode else {}
    return options | (early_launch.OPTIONS if family == "hopper" else {})
