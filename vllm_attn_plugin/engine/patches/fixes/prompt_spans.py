"""A bidirectional prompt reaches the attention backend as one span."""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.state import forecast_of
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

_SPANS = "_vllm_attn_plugin_prompt_spans"  # an attribute of a model state: spans by request slot
_step_spans: ContextVar[dict[int, list] | None] = ContextVar("prompt_spans", default=None)


def _add(add_request: Callable[..., None], state: Any, req_index: int, new_req_data: Any) -> None:
    add_request(state, req_index, new_req_data)
    if not forecast_of(state.vllm_config).prompt_is_span:
        return
    prompt = new_req_data.prompt_token_ids or new_req_data.prompt_embeds
    spans = [(0, len(prompt) - 1)]  # vLLM's ranges include their end
    if hasattr(state, "mm_prefix_ranges"):  # this model state keeps each request's spans itself
        state.mm_prefix_ranges = state.mm_prefix_ranges or {}
        state.mm_prefix_ranges[new_req_data.req_id] = spans
    else:
        vars(state).setdefault(_SPANS, {})[req_index] = (new_req_data.req_id, spans)


def _prepare(
    prepare_attn: Callable[..., Any], state: Any, input_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    if _SPANS not in vars(state):
        return prepare_attn(state, input_batch, *args, **kwargs)
    by_request = dict(vars(state)[_SPANS].values())
    token = _step_spans.set({row: by_request.get(name, []) for row, name in enumerate(input_batch.req_ids)})
    try:
        return prepare_attn(state, input_batch, *args, **kwargs)
    finally:
        _step_spans.reset(token)


def _build(build_attn_metadata: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (spans := _step_spans.get()) is not None:
        kwargs["mm_req_doc_ranges"] = spans
    return build_attn_metadata(*args, **kwargs)


def edit_model_state(module: ModuleType) -> None:
    wrap(member(module, "DefaultModelState"), "add_request", _add, ["req_index", "new_req_data"])
    wrap(member(module, "DefaultModelState"), "prepare_attn", _prepare, ["input_batch"])
    wrap(module, "build_attn_metadata", _build)


PATCH = Patch(
    "prompt_spans",
    purpose="A model whose whole prompt is bidirectional, such as PaliGemma, gets it as one span",
    reason="vLLM makes spans only of images",
    scope="The V2 model runner, on every platform",
    exit="Once vLLM makes a span of a bidirectional prompt",
    edits={"vllm.v1.worker.gpu.model_states.default": edit_model_state},
    skippable=False,  # skip the mend `bidirectional_prompt` instead
)
