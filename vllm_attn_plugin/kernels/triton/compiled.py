"""A layer's compiled programs. All are built when the first is needed, so no later batch stalls."""

from typing import Any, NamedTuple

import torch
import triton

from vllm_attn_plugin.kernels.shape import FP8_DTYPES, Scoring
from vllm_attn_plugin.kernels.triton import early_launch
from vllm_attn_plugin.kernels.triton.constants import Constants
from vllm_attn_plugin.kernels.triton.programs import attend_tile
from vllm_attn_plugin.kernels.triton.tile import Tile


class Program(NamedTuple):
    """A compiled program, launched as `launcher[grid](*arguments, constants)`.

    That skips Triton's search for the program, which is half a launch's time.
    """

    launcher: Any
    constants: Constants

    @classmethod
    def of(cls, tile: Tile, constants: Constants, arguments: tuple) -> "Program":
        if not isinstance(attend_tile, triton.JITFunction):  # the interpreter compiles nothing
            return cls(attend_tile, constants)
        options = tile.launch_options() | (early_launch.OPTIONS if constants.launches_early else {})
        compiled = attend_tile.run(*arguments, constants, grid=None, warmup=True, **options)
        compiled[1, 1, 1]  # loads it onto the device, and launches nothing
        return cls(compiled, constants)


def device_scales(scoring: Scoring, cache: torch.Tensor) -> tuple:
    """The arguments for fp8 scales: whether they lie on the device, then their two tensors.

    Empty tensors stand in for scales on the host, so that one compiled program serves both cases.
    """
    if cache.dtype not in FP8_DTYPES:
        return 0, None, None
    if scoring.device_scales is not None:
        return 1, *scoring.device_scales
    unused = torch.empty(0, dtype=torch.float32, device=cache.device)
    return 0, unused, unused
