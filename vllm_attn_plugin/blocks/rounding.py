"""Makes a float32 reference round as the engine does. The error that this adds sets the error allowed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from vllm_attn_plugin.blocks.quantisation import InputRounding
from vllm_attn_plugin.kernels.cache import quantise


@dataclass(frozen=True)
class Rounding:
    dtype: torch.dtype | None = None  # None rounds nothing
    cache_dtype: torch.dtype | None = None
    cache_scales: tuple[float, float] = (1.0, 1.0)

    def of(self, value: Any) -> Any:
        """`value`, with each tensor of activations in it rounded."""
        return value if self.dtype is None else tree_map_only(torch.Tensor, self._rounded, value)

    def of_attention(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple:
        query, *cached = self.of((query, key, value))
        if self.cache_dtype:
            pairs = zip(cached, self.cache_scales, strict=True)
            cached = [quantise(each, self.cache_dtype, scale).float() * scale for each, scale in pairs]
        if self.cache_dtype and self.dtype:  # some backends multiply in the cache's dtype
            query = InputRounding(self.cache_dtype)(query)
        return query, *cached

    @contextmanager
    def within(self, module: torch.nn.Module, inputs: dict[torch.nn.Module, InputRounding]) -> Iterator[None]:
        """Round the result of `module` and of each module in it, and the input of each quantised one."""
        with ExitStack() as stack:
            for each in module.modules() if self.dtype else ():
                stack.enter_context(each.register_forward_hook(lambda _, args, result: self.of(result)))
                if each in inputs:
                    stack.enter_context(each.register_forward_pre_hook(partial(_quantised, inputs[each])))
            yield

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != torch.float32 or tensor.is_meta:
            return tensor
        if self.dtype == torch.float32:  # another order of summation moves a result by a few last places
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()))
            return tensor * (1 + 2**-21 * noise)
        assert self.dtype
        limit = torch.finfo(self.dtype).max
        return tensor.clamp(-limit, limit).to(self.dtype).float()


def _quantised(rounding: InputRounding, module: torch.nn.Module, args: tuple) -> tuple:
    return rounding(args[0]), *args[1:]
