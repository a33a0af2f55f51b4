"""How much of a latent layer one program computes, by device family."""

from typing import NamedTuple

import torch

from vllm_attn_plugin.kernels.latent.formats import CacheFormat


class ListTile(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    programs_per_unit: int = 1  # a list is split until there are this many programs for each compute unit
    split_keys: int = 64  # the fewest keys in a split
    # Keys are the rows of each product. Hopper's fastest instructions need 64 rows, but only 8 columns.
    keys_lead: bool = False
    unchained: bool = False  # see `list_programs.attend_list`
    part_width: int = 512  # the most channels in one product. Narrow parts share the work on their addresses
    # For few registers: score this many channels at a time, and give each program one part of the values.
    step_width: int = 0
    grf_mode: str | None = None  # the registers of a thread; Intel only


class ListTiles(NamedTuple):
    few: ListTile  # for a step that cannot fill the device
    many: ListTile


_INTERPRETER = ListTile(16, 64, 1, 1)
# Small enough for 64 KiB of shared memory, in float32 too.
_UNMEASURED = ListTile(16, 16, 4, 1, programs_per_unit=2, step_width=64, part_width=256)
_INTEL = ListTile(16, 16, 2, 1, programs_per_unit=16, step_width=32, part_width=64, grf_mode="256")


def list_tiles(family: str, heads: int, dtype: torch.dtype, form: CacheFormat, is_fp8: bool) -> ListTiles:
    if family == "hopper" and dtype != torch.float32:
        return _hopper_tiles(heads, form, is_fp8)
    tile = {"interpreter": _INTERPRETER, "intel": _INTEL}.get(family, _UNMEASURED)
    return ListTiles(tile, tile)


def _hopper_tiles(heads: int, form: CacheFormat, is_fp8: bool) -> ListTiles:
    return ListTiles(ListTile(16, 64, 4, 2), ListTile(16, 64, 4, 2))
