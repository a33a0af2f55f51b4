"""Finds a built model's rotary embeddings, and how many positions each can turn."""

from typing import Any

import torch


class Blocks:
    """The modules that hold a model's attention layers. vLLM keeps each block's rotary embedding in it."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parents = {child: module for module in model.modules() for child in module.children()}

    def of(self, layer: torch.nn.Module) -> torch.nn.Module | None:
        block = self._parents.get(layer)
        while isinstance(block, torch.nn.ModuleList | torch.nn.ModuleDict):
            block = self._parents.get(block)
        return block

    def rotaries(self, layer: torch.nn.Module) -> dict[str, Any]:
        """The rotary embeddings of the layer's block, but for an indexer's, by attribute."""
        # This list keeps both names of a module that an indexer shares.
        children = block._modules.items() if (block := self.of(layer)) else ()
        return {name: child for name, child in children if reach(child) is not None and "indexer" not in name}


def reach(rotary: Any) -> int | None:
    """How many positions a module's table holds. None if it is no rotary embedding with a table."""
    if hasattr(rotary, "long_short_cos_sin_cache"):  # it holds two tables, end to end
        return (
            len(rotary.long_short_cos_sin_cache)
            - rotary.original_max_position_embeddings * rotary.use_long_rope
        )
    table = getattr(rotary, "cos_sin_cache", None)
    return None if table is None else len(table)
