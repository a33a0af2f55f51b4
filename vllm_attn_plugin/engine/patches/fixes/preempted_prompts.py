"""A preempted request's generated tokens do not become part of its bidirectional prompt."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.audit.forecast import has_bidirectional_prompt
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, own_class, wrap

# The scheduler's method that has the last word on how many of a request's tokens a step computes: its name up
# to vLLM 0.35, and from 0.36.
_OLDER_METHOD, _METHOD = "_reserve_prefill_lookahead", "_clip_prefill_chunk_end"


def _as_first_computed(allow: Callable[..., int], request: Any, computed: int, offered: int) -> int:
    """Limit a step to what the first run computed: the prompt in one step, then one token in each."""
    return allow(request, computed, min(offered, max(request.num_prompt_tokens - computed, 1)))


def _guard_steps(init: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    init(scheduler, *args, **kwargs)
    model = scheduler.vllm_config.model_config
    # A multimodal model's prompt is a span, which keeps its bounds in any step.
    if not model.is_multimodal_model and has_bidirectional_prompt(scheduler.vllm_config):
        name = _OLDER_METHOD if hasattr(scheduler, _OLDER_METHOD) else _METHOD
        setattr(scheduler, name, partial(_as_first_computed, member(scheduler, name)))


def _edit(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _guard_steps)


PATCH = Patch(
    "preempted_prompts",
    purpose="After a preemption, a bidirectional prompt is recomputed alone, and its answer token by token",
    reason="vLLM runs such a model with no causal mask, and recomputes prompt and answer in one step. The "
    "prompt then sees the answer",
    scope="Text models whose prompt is bidirectional, such as HRM-Text, on every platform",
    exit="Once vLLM gives such layers the prompt's length",
    edits={"vllm.v1.core.sched.scheduler": _edit},
)
