"""How much of a layer one program computes, and how it is launched."""

from typing import NamedTuple

MAX_HEAD_SIZE = 512


class Tile(NamedTuple):
    rows: int  # (token, query head) pairs of one KV head
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets more programs share a compute unit; NVIDIA only
    steady: bool = False  # see `tile_loops.whole_tiles`
    lags: bool = False  # see `tile_loops.lagging_tiles`. It needs `steady`
    tensor_maps: bool = False  # see `tile_loops.mapped_tiles`. It needs `steady`, and equal parts
    band: int = 64  # the most KV heads that neighbouring programs work on
    masks_all: bool = False  # one loop for every tile of keys, which starts sooner than two
    descriptors: bool = False  # fetch keys through a tensor descriptor for each page, where strides allow
    # A tile's keys are split until there are this many programs for each compute unit.
    programs_per_unit: int = 2
    # The fewest keys in a split: the first number on an idle device, rising to the second as it fills.
    split_keys: tuple[int, int] = (512, 512)
    part_width: int = MAX_HEAD_SIZE  # the most of a head that one product takes
    unequal_parts: int = 0  # instead, cut a head into this many parts at most. Not with `descriptors`
    merged_per_thread: int = 64  # how many partial results a thread holds at once while it merges splits
    grf_mode: str | None = None  # the registers of a thread; Intel only

    def launch_options(self) -> dict[str, int | str]:
        options: dict[str, int | str] = {"num_warps": self.warps, "num_stages": self.stages}
        if self.grf_mode:
            options["grf_mode"] = self.grf_mode
        return options | {"maxnreg": self.registers} if self.registers else options


class Tiles(NamedTuple):
    tall: Tile  # for prompts
    flat: Tile  # for decoding, and for prompts too short to fill the device with tall tiles
