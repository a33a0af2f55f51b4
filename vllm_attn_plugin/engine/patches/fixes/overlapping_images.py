"""Two images never share a token."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from types import ModuleType
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _separate(process: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    request = process(processor, *args, **kwargs)
    for item, following in pairwise(request.mm_features or ()):
        place, after = item.mm_position, following.mm_position
        kept = after.offset - place.offset
        # Trim only marker tokens, never embeddings: a video's frames and its sound may be interleaved on
        # purpose.
        if 0 < kept < place.length and place.is_embed is not None and not place.is_embed[kept:].any():
            item.mm_position = replace(place, length=kept, is_embed=place.is_embed[:kept])
    return request


def _edit(module: ModuleType) -> None:
    wrap(member(module, "InputProcessor"), "process_inputs", _separate)


PATCH = Patch(
    "overlapping_images",
    purpose="Two images back to back are answered, even if the encoder cache holds only one",
    reason="Gemma 3's tokenizer merges the newlines between two images, so their placeholders share a token. "
    "The first image is freed only after that token, which is scheduled only with the second. The request "
    "waits for ever, and so does every later one with an image",
    scope="Multimodal models, on every engine and platform",
    exit="Once the engine's placeholders cannot overlap",
    edits={"vllm.v1.engine.input_processor": _edit},
)
