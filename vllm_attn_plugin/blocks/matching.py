"""Finds a model's attention blocks, and the reference's counterpart of each of the engine's."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

import torch

from vllm_attn_plugin.models.identity import layer_index

_MIXES_TOKENS = re.compile("Attention|Attn|DeltaNet|Mixer|ShortConv|MLA")
_HOLDS_MORE = re.compile("(Layer|Block|Model|Encoder|Decoder|Head|Pooler|Pooling|Norm)$")
_FEED_FORWARD = ("mlp", "feed_forward", "ffn", "intermediate")


def attention_blocks(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """The outermost modules that mix tokens and hold their own projections, in either library.

    A block that the model holds twice is given once, under its first path.
    """
    paths: dict[torch.nn.Module, str] = {}
    for path, block in _blocks_under(model, ""):
        if paths.setdefault(block, path) == path:
            yield path, block


def _blocks_under(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    name, children = type(module).__name__, dict(module.named_children())
    is_block = (
        _MIXES_TOKENS.search(name)
        and not _HOLDS_MORE.search(name)
        and children.keys().isdisjoint(_FEED_FORWARD)
    )
    if is_block and any(each.dim() > 1 for each in module.parameters()):
        # BERT's outer module also adds the residual, which would hide part of an error.
        yield (f"{path}.self", children["self"]) if "self" in children else (path, module)
        return
    for own, child in children.items():
        yield from _blocks_under(child, f"{path}.{own}".lstrip("."))


def counterpart(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate with the same index in its stack whose path is most like `name`."""
    alike = [each for each in candidates if layer_index(each) == layer_index(name)]
    return max(alike, key=lambda each: SequenceMatcher(None, name, each).ratio(), default=None)
