"""Launch settings by device family. Nothing here depends on a workload."""

from functools import cache
from typing import NamedTuple

import torch

from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.kernels.triton import intel_tiles
from vllm_attn_plugin.kernels.triton.tile import Tile, Tiles


def _tall(rows: int, keys: int, warps: int, stages: int, registers: int | None = None) -> Tile:
    return Tile(rows, keys, warps, stages, registers, steady=True, band=4)


def _flat(rows: int, keys: int, warps: int, stages: int, programs: int = 2) -> Tile:
    return Tile(rows, keys, warps, stages, masks_all=True, programs_per_unit=programs, split_keys=(keys, 128))


# By family, then by the most bytes in one head's row of the query or the output.
TILES: dict[str, dict[int, Tiles]] = {
    "hopper": {
        128: Tiles(_tall(64, 64, 4, 3, registers=128), _flat(16, 64, 4, 3)),
        256: Tiles(_tall(128, 32, 8, 3, registers=128), _flat(16, 64, 4, 4)),
        384: Tiles(_tall(128, 64, 8, 3)._replace(lags=True), _flat(16, 32, 4, 3)),
        512: Tiles(_tall(128, 64, 8, 2)._replace(lags=True, band=2), _flat(16, 32, 4, 4)),
        1024: Tiles(Tile(32, 32, 4, 2), Tile(16, 32, 4, 2)),
        2048: Tiles(Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
    },
    # Cards that we have not measured: small enough for 64 KiB of shared memory.
    "unmeasured": {
        256: Tiles(Tile(64, 32, 4, 2), Tile(16, 32, 4, 2)),
        512: Tiles(Tile(32, 32, 4, 1), Tile(16, 32, 4, 1)),
        2048: Tiles(Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
    },
    # The interpreter pays for each operation, whatever its size.
    "interpreter": {2048: Tiles(Tile(256, 128, 1, 1, steady=True, band=1), _flat(16, 128, 1, 1))},
}
# float16 cannot use a steady reference score, and finding each tile's maximum suits wider tiles.
HOPPER_FLOAT16_TALL = {256: Tile(128, 64, 8, 2, registers=128, band=4)}
# Each program widens an fp8 cache for itself, so taller tiles do less of that.
HOPPER_FP8_TALL = {
    128: _tall(128, 64, 4, 3),
    256: _tall(256, 64, 16, 3),
    384: _tall(128, 64, 8, 3),
    512: _tall(128, 64, 8, 2),
}
# Head sizes that are no power of two, where another way is measurably faster in bfloat16.
HOPPER_TWO_PARTS, HOPPER_TENSOR_MAPS = (*range(65, 81), *range(129, 161)), range(193, 256)

MAX_SPLITS = 64
# The shortest split grows by `Tile.split_keys[0]` each time this many more programs have work.
IDLE_PROGRAMS = 16
# Prompts with no more keys than this take flat tiles, if tall ones would leave most of the device idle.
SHORT_PROMPT_KEYS = 512


class Card(NamedTuple):
    family: str
    compute_units: int


@cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card("interpreter", 3)
    if device.type == "xpu":
        card = torch.xpu.get_device_properties(device)
        return Card("intel" if intel_tiles.suits(card) else "unmeasured", card.gpu_subslice_count)
    properties = torch.cuda.get_device_properties(device)
    family = "hopper" if properties.major == 9 and not torch.version.hip else "unmeasured"
    return Card(family, properties.multi_processor_count)


def is_hopper(device: torch.device) -> bool:
    return card_of(device).family == "hopper"


@cache
def tiles_for(layer: LayerShape) -> Tiles:
    family = card_of(layer.device).family
    if family == "intel":
        return intel_tiles.tiles_for(layer)
    if family == "hopper" and layer.dtype == torch.float32:  # Hopper's tensor cores take no float32
        family = "unmeasured"
    row_bytes = max(layer.head_size, layer.value_size) * layer.dtype.itemsize
    size = next(most for most in TILES[family] if row_bytes <= most)
    return _hopper_tiles(layer, size) if family == "hopper" else TILES[family][size]


def _hopper_tiles(layer: LayerShape, size: int) -> Tiles:
    (tall, flat), is_fp8 = TILES["hopper"][size], layer.kv_dtype.itemsize == 1
    if layer.dtype == torch.float16:
        tall = HOPPER_FLOAT16_TALL.get(size, tall)
    elif is_fp8:
        tall = HOPPER_FP8_TALL.get(size, tall)
    elif layer.head_size == layer.value_size:
        tall = tall._replace(
            unequal_parts=2 * (layer.head_size in HOPPER_TWO_PARTS),
            tensor_maps=layer.head_size in HOPPER_TENSOR_MAPS,
        )
    if layer.group > 32 and size <= 512:  # one token's heads fill the tensor cores' tallest product
        flat = _flat(64, 32, 4, 4, programs=1)
    elif is_fp8 and size <= 256:  # a lone warp widens keys with no barriers
        flat = _flat(16, 32, 1, 3, programs=8)
    return Tiles(tall, flat)
