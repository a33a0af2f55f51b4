"""vllm-ascend's allocator divides a cache between keys and values of unequal size without losing a byte."""

from collections.abc import Callable
from fractions import Fraction
from math import nextafter
from types import ModuleType

from vllm_attn_plugin.kernels.ascend.contract import UNEQUAL_SIZES
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import wrap

_FACTORS = "calc_split_factor"


def _factors(factors: Callable[[list[int]], list[float]], num_list: list[int]) -> list[float]:
    """vllm-ascend's split factors, with none rounded up: a part's size is `whole // factor`."""
    return [
        nextafter(factor, 0) if size and factor > Fraction(sum(num_list), size) else factor
        for size, factor in zip(num_list, factors(num_list), strict=True)
    ]


def _loses_a_byte(module: ModuleType) -> bool:
    whole, factors = sum(UNEQUAL_SIZES), getattr(module, _FACTORS, None)
    return factors is not None and sum(whole // each for each in factors(list(UNEQUAL_SIZES))) < whole


PATCH = Patch(
    "ascend_cache_split",
    purpose="A sliding layer with keys of 192 and values of 128, as in MiMo-V2-Flash, gets its cache",
    reason="vllm-ascend divides the cache by a ratio that is rounded up, and then finds it a byte short",
    scope="Layers whose keys and values differ in size, under vllm-ascend",
    exit="Once vllm-ascend divides in whole numbers",
    edits={"vllm_ascend.utils": lambda module: wrap(module, _FACTORS, _factors, ["num_list"])},
    needed=_loses_a_byte,
)
