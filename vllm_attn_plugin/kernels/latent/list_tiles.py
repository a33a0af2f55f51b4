"""How much of a latent layer one program computes, by device family."""

from functools import cache
from math import ceil, inf
from typing import Any, NamedTuple

import torch


class ListTile(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    programs_per_unit: int = 1  # a list is split until there are this many programs for each compute unit
    split_keys: int = 64  # the fewest keys in a split
    most_splits: int = 64  # one of `list_merge.MERGES`
    # Keys are the rows of each product. Hopper's fastest instructions need 64 rows, but only 8 columns.
    keys_lead: bool = False
    unchained: bool = False  # see `list_programs._add_tile`
    fetches_first: bool = False  # see `list_programs._fold`
    part_width: int = 512  # the most channels in one product. Narrow parts share the work on their addresses
    # For few registers: score this many channels at a time, and give each program one part of the values.
    step_width: int = 0
    steady: bool = False  # see `list_programs._fold`. float16 weights would overflow
    grf_mode: str | None = None  # the registers of a thread; Intel only

    def splits(self, programs: int, keys: int, units: int) -> int:
        """The fewest that give each split as few tiles as the device allows."""
        most = min(units * self.programs_per_unit // programs, keys // self.split_keys, self.most_splits)
        tiles = max(ceil(keys / self.keys), 1)
        return ceil(tiles / ceil(tiles / max(most, 1)))


class ListTiles(NamedTuple):
    few: ListTile  # for a step whose keys cannot fill the device
    some: ListTile
    long: ListTile  # for lists that keep each compute unit busy for many tiles
    many: ListTile  # for so many rows that no list is split

    def pick(self, rows: int, heads: int, keys: int, units: int) -> ListTile:
        if rows * ceil(heads / self.many.heads) >= 2 * units:
            return self.many
        tiles_per_unit = rows * ceil(heads / 64) * ceil(keys / 64) / units
        return self.few if tiles_per_unit < 1 else self.some if tiles_per_unit < 12 else self.long


_INTERPRETER = ListTile(16, 64, 1, 1)
# Small enough for 64 KiB of shared memory, in float32 too.
_UNMEASURED = ListTile(16, 16, 4, 1, programs_per_unit=2, step_width=64, part_width=256)
# Chosen by what Intel's compiler spills, which `make intel` prints. No card has timed it.
INTEL = ListTile(16, 16, 2, 1, programs_per_unit=16, step_width=32, part_width=64, grf_mode="256")


def _hopper(heads: int, keys: int, warps: int, stages: int, **options: Any) -> ListTile:
    usual = ListTile(heads, keys, warps, stages, most_splits=128, part_width=128, steady=True)
    return usual._replace(**options)


# The fastest that `tools/tune_latent.py` found. With one stage and leading keys, Triton 3.6 builds
# a wrong program, so run `tests/kernels/latent` on the card after any change.
_SMALLEST = _hopper(16, 32, 4, 3, programs_per_unit=2, split_keys=32)
_BRIEF = _hopper(16, 64, 4, 2, keys_lead=True, steady=False)
_OF_16 = _hopper(16, 64, 4, 2, keys_lead=True, fetches_first=True)
_OF_32 = _OF_16._replace(heads=32, warps=8, unchained=True)
_OF_64 = _OF_32._replace(heads=64)
# By the most heads.
_HOPPER = {
    16: ListTiles(_SMALLEST._replace(steady=False), _OF_16, _OF_16, _hopper(16, 32, 2, 2, part_width=64)),
    32: ListTiles(_SMALLEST._replace(steady=False), _OF_32, _OF_32, _OF_32),
    64: ListTiles(_BRIEF, _OF_64._replace(part_width=256), _OF_64, _OF_64),
    inf: ListTiles(_BRIEF._replace(heads=32), _OF_64._replace(part_width=256), _OF_64, _OF_64),
}
# A program widens the vectors in its registers, where the tensor cores cannot read them as a product's rows.
_HOPPER_FP8 = {16: _SMALLEST, 32: _hopper(32, 64, 8, 3), inf: _OF_64._replace(keys_lead=False)}


@cache
def list_tiles(family: str, heads: int, dtype: torch.dtype, is_fp8: bool) -> ListTiles:
    if family != "hopper" or dtype == torch.float32:
        return ListTiles(*[{"interpreter": _INTERPRETER, "intel": INTEL}.get(family, _UNMEASURED)] * 4)
    tiles = next(tiles for most, tiles in _HOPPER.items() if heads <= most)
    if is_fp8:
        tiles = ListTiles(_SMALLEST, *[next(tile for most, tile in _HOPPER_FP8.items() if heads <= most)] * 3)
    return ListTiles(*(tile._replace(steady=tile.steady and dtype == torch.bfloat16) for tile in tiles))
