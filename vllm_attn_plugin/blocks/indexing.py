"""Runs a reference block's indexer: with the engine's rounding, or for a sample of a long sequence's rows."""

from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_attn_plugin.blocks.quantisation import InputRounding
from vllm_attn_plugin.blocks.rounding import Rounding
from vllm_attn_plugin.kernels.latent.choice import choose
from vllm_attn_plugin.models.indexed_run import indexers
from vllm_attn_plugin.models.positions.response import replacing_forward

# The latest indexer's choice, in the exact run and in the rounded. A block without an indexer shares it.
Choices = dict[bool, torch.Tensor]


class _ScoredError(BaseException):
    """Carries an indexer's queries and keys out of it."""


class _Product(TorchFunctionMode):
    """Acts on an indexer's product of queries and keys."""

    def __init__(self, width: int, rounding: Rounding, leaves: bool) -> None:
        super().__init__()
        self.width, self.leaves, self.is_done = width, leaves, False
        # Accelerators score in fp8, which changes some choices. That must count as rounding.
        self.rounded = (
            InputRounding(torch.float8_e4m3fn) if rounding.dtype not in (None, torch.float32) else None
        )

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is torch.matmul and not self.is_done and args[0].shape[-1] == self.width:
            self.is_done = True
            if self.rounded:
                args = self.rounded(args[0]), self.rounded(args[1].mT).mT
            if self.leaves:
                raise _ScoredError(args[0][0], args[1].mT.flatten(0, -2))
        return function(*args, **kwargs or {})


class Indexing:
    """One run of one block. Its methods are contexts in which to call the block."""

    def __init__(self, block: torch.nn.Module, rounding: Rounding, choices: Choices) -> None:
        self.indexer: Any = next((each for each in indexers(block) if hasattr(each, "head_dim")), None)
        self.rounding, self.choices, self.keys = rounding, choices, list[torch.Tensor]()

    @property
    def chosen(self) -> torch.Tensor | None:
        return self.choices.get(self.rounding.dtype is None)

    def whole(self) -> Any:
        return self._replacing(self._whole)

    def gathering_keys(self) -> Any:
        return self._replacing(partial(self._sampled, None))

    def choosing_for(self, rows: torch.Tensor) -> Any:
        return self._replacing(partial(self._sampled, rows))

    def _replacing(self, forward: Any) -> Any:
        return replacing_forward(
            {self.indexer: partial(forward, self.indexer.forward)} if self.indexer else {}
        )

    def _whole(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        with _Product(self.indexer.head_dim, self.rounding, leaves=False):
            self.choices[self.rounding.dtype is None] = chosen = forward(*args, **kwargs)
        return chosen

    def _sampled(self, rows: torch.Tensor | None, forward: Any, *args: Any, **kwargs: Any) -> Any:
        states = (*args, kwargs.get("hidden_states"))[0]
        try:
            with _Product(self.indexer.head_dim, self.rounding, leaves=True):
                return forward(*args, **kwargs)
        except _ScoredError as scored:
            queries, keys = scored.args
        if rows is None:
            self.keys.append(keys)
        else:
            weights = self.indexer.weights_proj(states)[0]
            chosen = choose(queries, weights, torch.cat(self.keys), rows + 1, self.indexer.index_topk)
            self.choices[self.rounding.dtype is None] = chosen[None]
        return torch.zeros(1, len(queries), 1, dtype=torch.int32)  # the block's own mask is not used
