"""A prefix-cache hit never ends inside an image that is longer than the window."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.compat import cache_hit_up_to
from vllm_attn_plugin.engine.spans import keeps_long_spans
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, own_class, wrap


def _hit_outside_images(
    lookup: Callable[..., tuple], window: int, request: Any, *args: Any, **kwargs: Any
) -> tuple:
    hit = lookup(request, *args, **kwargs)
    # Start from the last image, since a shortened hit can end inside an earlier one.
    for place in (item.mm_position for item in reversed(request.mm_features)):
        if place.offset < hit[1] < place.offset + place.length and place.length > window:
            hit = cache_hit_up_to(lookup, request, place.offset)
    return hit


def _guard_lookups(init: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    init(scheduler, *args, **kwargs)
    model = scheduler.vllm_config.model_config
    if keeps_long_spans(model.hf_text_config) and (window := model.get_sliding_window()):
        manager = member(scheduler, "kv_cache_manager")
        manager.get_computed_blocks = partial(
            _hit_outside_images, member(manager, "get_computed_blocks"), window
        )


def _edit(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _guard_lookups)


PATCH = Patch(
    "long_span_cache_hits",
    purpose="A prefix-cache hit never ends inside an image longer than the window",
    reason="For a sliding layer, a hit brings back only the last window of keys. The rest of a long image "
    "sees earlier keys too, and would read blocks that are not there",
    scope="Models whose config keeps spans longer than the window (Gemma 3's rule on our backends), on every "
    "engine",
    exit="Once the engine's cache manager knows about spans",
    edits={"vllm.v1.core.sched.scheduler": _edit},
)
