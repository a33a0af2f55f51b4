"""Tiles for Battlemage and Max, chosen by what Intel's compiler spills. No card has timed them."""

from typing import Any

# One DPAS instruction takes 8 rows, and the compiler gives each warp whole rows.
_ROWS_PER_WARP = 8
# With 256 registers each, an Xe core holds this many warps.
_WARPS_PER_CORE = 32


def _tile(rows: int, keys: int, **more: Any) -> dict[str, Any]:
    """The fields of a `tuning.Tile`."""
    warps = rows // _ROWS_PER_WARP
    return {
        "rows": rows,
        "keys": keys,
        "warps": warps,
        "stages": 2,
        "descriptors": True,  # they become 2D block loads
        "programs_per_unit": _WARPS_PER_CORE // warps,
        # Every warp holds all of a tile of keys. In parts, it need not do so at once.
        "part_width": 64,
        "merged_per_thread": 4,
        "grf_mode": "256",
        **more,
    }


def _flat(keys: int, **more: Any) -> dict[str, Any]:
    return _tile(16, keys, split_keys=(64, 256), **more)


# Tall and flat, by the most bytes in one head's row.
TILES = {
    128: (_tile(128, 32), _flat(32)),
    256: (_tile(128, 32), _flat(16, part_width=128)),
    # Results fill half the registers. The masked loop keeps keys out of the rest, in local memory.
    512: (_tile(64, 16, masks_all=True), _flat(16, masks_all=True)),
    1024: (_tile(32, 16, masks_all=True), _flat(16, masks_all=True)),
}


def suits(properties: Any) -> bool:
    """Arc A-series has DPAS of another width, and no 2D block loads."""
    return properties.has_subgroup_matrix_multiply_accumulate and properties.has_subgroup_2d_block_io
