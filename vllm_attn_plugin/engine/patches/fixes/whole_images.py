"""No prefill chunk ends inside an image whose tokens see one another."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, own_class, wrap

_METHOD = "_try_schedule_encoder_inputs"


def _needed(module: ModuleType) -> bool:
    """Whether the scheduler cuts an image: offer 4 tokens to a request 2 tokens into a cached image of 8."""
    place = SimpleNamespace(offset=0, length=8, get_num_embeds=lambda: 8)
    image = SimpleNamespace(mm_position=place, identifier="")
    scheduler = SimpleNamespace(
        scheduler_config=SimpleNamespace(disable_chunked_mm_input=True),
        encoder_cache_manager=SimpleNamespace(check_and_update_cache=lambda *_: True),
        is_encoder_decoder=False,
        ec_connector=None,
    )
    schedule = member(own_class(module, "Scheduler"), _METHOD)
    try:
        return (
            schedule(scheduler, SimpleNamespace(has_encoder_inputs=True, mm_features=[image]), 2, 4, 8)[1] > 0
        )
    except AttributeError:  # it did not roll the chunk back, and reached state that this stand-in lacks
        return True


def _stop_before_image(
    schedule: Callable[..., tuple],
    scheduler: Any,
    request: Any,
    num_computed_tokens: int,
    num_new_tokens: int,
    *args: Any,
    **kwargs: Any,
) -> tuple:
    if scheduler.vllm_config.model_config.is_mm_prefix_lm:
        end = num_computed_tokens + num_new_tokens
        for place in (item.mm_position for item in request.mm_features):
            if place.offset < end < place.offset + place.length:
                num_new_tokens = max(place.offset - num_computed_tokens, 0)
    return schedule(scheduler, request, num_computed_tokens, num_new_tokens, *args, **kwargs)


def _edit(module: ModuleType) -> None:
    parameters = ["request", "num_computed_tokens", "num_new_tokens"]
    wrap(own_class(module, "Scheduler"), _METHOD, _stop_before_image, parameters)


PATCH = Patch(
    "whole_images",
    purpose="No prefill chunk ends inside a bidirectional image",
    reason="Even with `disable_chunked_mm_input`, the scheduler cuts an image whose embeddings are "
    "cached (it was sent before, or its request was preempted), and one that the chunk starts on "
    "or inside. The tokens before the cut then never see those after it",
    scope="Models with image spans, where the scheduler makes such a cut (before vLLM 0.34)",
    exit="Once support for vLLM 0.33 is dropped",
    edits={"vllm.v1.core.sched.scheduler": _edit},
    needed=_needed,
)
