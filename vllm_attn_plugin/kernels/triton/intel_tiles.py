"""Tiles for Battlemage and Max, chosen by what Intel's compiler spills. No card has timed them.

`make intel` prints the spills.
"""

from typing import Any

import torch

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.triton.tile import Tile, Tiles

# One DPAS instruction takes 8 rows, and the compiler gives each warp whole rows.
_ROWS_PER_WARP = 8
# With 256 registers each, an Xe core holds this many warps.
_WARPS_PER_CORE = 32
# A 2D block load is undefined on narrower rows, and the compiler cannot always see their width.
_LEAST_ROW_BYTES = 64


def _tile(rows: int, keys: int, warps: int | None = None) -> Tile:
    warps = warps or rows // _ROWS_PER_WARP
    return Tile(
        rows,
        keys,
        warps,
        stages=2,
        programs_per_unit=_WARPS_PER_CORE // warps,
        part_width=64,  # every warp holds a whole tile of keys, but then only a part at a time
        merged_per_thread=4,
        grf_mode="256",
    )


def _flat(keys: int) -> Tile:
    return _tile(16, keys)._replace(split_keys=(64, 256))


def _masked(tiles: Tiles) -> Tiles:
    """`tiles` with only the masked loop, which passes keys through local memory and so frees registers."""
    return Tiles(*(tile._replace(masks_all=True) for tile in tiles))


# By the largest head size.
_HALF_PRECISION = {
    64: Tiles(_tile(128, 32), _flat(32)),
    128: Tiles(_tile(128, 32), _flat(16)._replace(part_width=128)),
    256: _masked(Tiles(_tile(64, 16), _flat(16))),  # results fill half the registers...
    512: _masked(Tiles(_tile(32, 16), _flat(16))),  # ...or all, so these spill
}
# DPAS takes no float32. Without it, a few rows can be spread over many warps.
_FLOAT32 = _tile(16, 16, warps=16)._replace(stages=1, masks_all=True)


def suits(properties: Any) -> bool:
    """Whether these tiles suit the card. Arc A-series has DPAS of another width, and no 2D block loads."""
    return properties.has_subgroup_matrix_multiply_accumulate and properties.has_subgroup_2d_block_io


def tiles_for(layer: LayerShape) -> Tiles:
    if layer.dtype == torch.float32:
        return Tiles(_FLOAT32, _FLOAT32)
    # Descriptors become 2D block loads.
    wide_enough = min(layer.head_size, layer.value_size) * layer.kv_dtype.itemsize >= _LEAST_ROW_BYTES
    return Tiles(*(tile._replace(descriptors=wide_enough) for tile in _half_precision_tiles(layer)))


def _half_precision_tiles(layer: LayerShape) -> Tiles:
    size = next(most for most in _HALF_PRECISION if max(layer.head_size, layer.value_size) <= most)
    tiles = _HALF_PRECISION[size]
    if layer.kv_dtype.itemsize == 1:  # keys are held twice while they are widened
        return _masked(Tiles(_tile(128, 16), _flat(16)) if size == 64 else tiles)
    if layer.alibi and size == 128:  # each score has a distance beside it
        return tiles._replace(tall=_tile(64, 16))
    return tiles
