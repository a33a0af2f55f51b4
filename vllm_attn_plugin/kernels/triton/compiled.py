"""A layer's compiled programs. All are built when the first is needed, so no later batch stalls."""

from typing import Any, NamedTuple

import torch
import triton

from vllm_attn_plugin.kernels.lowering import Operands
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
    def of(cls, tile: Tile, constants: Constants, operands: Operands, arguments: tuple) -> "Program":
        options = tile.launch_options() | (early_launch.OPTIONS if constants.launches_early else {})
        arguments = (*arguments, *tensor_maps(operands, constants), constants)
        return cls(launcher_of(attend_tile, arguments, options), constants)


def launcher_of(function: Any, arguments: tuple, options: dict[str, Any]) -> Any:
    """`function`, compiled and loaded for arguments like these. Its grid must have three axes."""
    if not isinstance(function, triton.JITFunction):  # the interpreter compiles nothing
        return function
    compiled = function.run(*arguments, grid=None, warmup=True, **options)
    compiled[1, 1, 1]  # loads it onto the device, and launches nothing
    return compiled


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


def tensor_maps(operands: Operands, constants: Constants) -> tuple:
    """The arguments through which Hopper's copy engine reads the keys and the values."""
    if not constants.tensor_maps:
        return None, None
    from triton.tools.tensor_descriptor import TensorDescriptor

    caches = [cache if constants.page else cache[None] for cache in (operands.key, operands.value)]
    return tuple(
        TensorDescriptor(
            cache,
            [max(size, 1) for size in cache.shape],
            cache.stride(),
            [1, constants.keys, 1, head.widths[0]],
        )
        for cache, head in zip(caches, (constants.k, constants.v), strict=True)
    )
