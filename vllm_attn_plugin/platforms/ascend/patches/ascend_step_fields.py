"""While a model state prepares a step, its spans, flags and prompt lengths are held for our builders."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.layers import RoutedImpl
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend.step_fields import (
    MAKE_STATE,
    SPANS,
    STATES_MODULE,
    current_fields,
    needed_by,
)


def _edit(states: ModuleType) -> None:
    if hasattr(states, MAKE_STATE):  # otherwise `require` refuses the models that need it, and no others
        wrap(states, MAKE_STATE, _make_state)


def _make_state(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state = make(*args, **kwargs)
    layers = state.vllm_config.compilation_config.static_forward_context.values()
    is_ours = any(isinstance(getattr(layer, "impl", None), RoutedImpl) for layer in layers)
    needed = needed_by(state.model_config)
    # Stock layers need the spans too, through other patches. If the model state keeps no spans, those patches
    # refuse the model in `require`.
    if needed and (is_ours or (SPANS in needed and hasattr(state, SPANS.source))):
        for each in needed:
            member(state, each.source)
        wrap(type(state), "prepare_attn", _prepare, ["input_batch"])
        state_of(state.vllm_config).has_step_fields = True
    return state


def _prepare(
    prepare_attn: Callable[..., Any], state: Any, input_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    needed = needed_by(state.model_config)
    token = current_fields.set(
        {each.field: each.read(getattr(state, each.source), input_batch) for each in needed}
    )
    try:
        return prepare_attn(state, input_batch, *args, **kwargs)
    finally:
        current_fields.reset(token)


PATCH = Patch(
    "ascend_step_fields",
    purpose="Image spans, causal flags and prompt lengths reach the metadata builders",
    reason="vllm-ascend's runner knows a step's spans, causal flags and prompt lengths, but leaves them out "
    "of the metadata that it gives a builder",
    scope="Under vllm-ascend: spans on any backend; flags and prompt lengths only on the plugin's backends",
    exit="Once the runner fills those fields",
    edits={STATES_MODULE: _edit},
)
