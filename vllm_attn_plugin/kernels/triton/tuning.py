"""Launch settings by device family. Nothing here depends on a workload."""

from functools import cache
from typing import NamedTuple

import torch

from vllm_attn_plugin.kernels.shape import LayerShape

MAX_HEAD_SIZE = 512


class Tile(NamedTuple):
    rows: int  # (token, query head) pairs of one KV head
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets more programs share a compute unit; NVIDIA only
    steady: bool = False  # see `tile_loops.whole_tiles`
    band: int = 64  # the most KV heads that neighbouring programs work on

    def launch_options(self) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return options | {"maxnreg": self.registers} if self.registers else options


class Tiles(NamedTuple):
    tall: Tile  # for prompts
    flat: Tile  # for decoding, and for prompts too short to fill the device with tall tiles


# By family, then by the most bytes in one head's row of the query or the output.
TILES: dict[str, dict[int, Tiles]] = {
    "hopper": {
        128: Tiles(Tile(64, 64, 4, 3, registers=128, steady=True, band=4), Tile(16, 64, 4, 3)),
        256: Tiles(Tile(128, 32, 8, 3, registers=128, steady=True, band=4), Tile(16, 64, 4, 4)),
        512: Tiles(Tile(128, 32, 8, 3, steady=True, band=4), Tile(16, 32, 4, 3)),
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
    "interpreter": {2048: Tiles(Tile(256, 128, 1, 1, steady=True, band=1), Tile(16, 128, 1, 1))},
}
# float16 cannot be steady, and finding maxima suits wider tiles.
TILES["hopper, float16"] = TILES["hopper"] | {
    256: TILES["hopper"][256]._replace(tall=Tile(128, 64, 8, 2, registers=128, band=4))
}

# Keys are split across programs until there are this many programs for each compute unit...
PROGRAMS_PER_UNIT = 2
# ...but never into more parts, or shorter ones, than this.
MAX_SPLITS = 64
MIN_SPLIT_KEYS = 512


class Card(NamedTuple):
    family: str
    compute_units: int


@cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card("interpreter", 3)
    if device.type == "xpu":
        return Card("unmeasured", torch.xpu.get_device_properties(device).gpu_subslice_count)
    properties = torch.cuda.get_device_properties(device)
    is_hopper = not torch.version.hip and properties.major == 9
    return Card("hopper" if is_hopper else "unmeasured", properties.multi_processor_count)


def tiles_for(layer: LayerShape) -> Tiles:
    family = card_of(layer.device).family
    if family == "hopper":  # whose tensor cores float32 does not use
        family = {torch.float32: "unmeasured", torch.float16: "hopper, float16"}.get(layer.dtype, family)
    row_bytes = max(layer.head_size, layer.value_size) * layer.dtype.itemsize
    return next(tiles for most, tiles in TILES[family].items() if row_bytes <= most)
