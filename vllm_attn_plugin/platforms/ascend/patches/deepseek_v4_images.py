"""DeepSeek V4 Vision-Exp: vllm-ascend's sparse attention gets the image spans that its builder expects."""

from collections.abc import Callable
from copy import copy
from types import ModuleType
from typing import Any

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend import deepseek_v4, step_fields

# An image's placeholder starts with padding, which is no part of its span.
_PADDING = "mm_prefix_span_leading_pad_modulus"


def _make_state(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Copy the padding from the config, where vllm-ascend notes it, to the model, where vLLM looks for it."""
    state = make(*args, **kwargs)
    if deepseek_v4.has_images(state.model_config) and not hasattr(state.model, _PADDING):
        setattr(state.model, _PADDING, member(state.model_config.hf_config, _PADDING))
    return state


def _build(
    build: Callable[..., Any],
    builder: Any,
    common_prefix_len: int,
    common_attn_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    common = common_attn_metadata
    # The V1 runner, in the releases that have both it and this model, passes the spans itself.
    is_v2 = getattr(builder.vllm_config, "use_v2_model_runner", True)
    if is_v2 and deepseek_v4.has_images(builder.model_config) and common.mm_req_doc_ranges is None:
        step_fields.require(builder.vllm_config)
        # A drafter's steps have no spans. Without any, the builder keeps its plain window, which is faster.
        if spans := _in_this_step(step_fields.current_fields.get({}).get(step_fields.SPANS.field), common):
            common = copy(common)  # other builders share it
            common.mm_req_doc_ranges = spans
    return build(builder, common_prefix_len, common, *args, **kwargs)


def _in_this_step(spans: dict[int, list[tuple[int, int]]] | None, common: Any) -> dict[int, list]:
    """The spans that overlap this step's tokens, by batch row. Both ends of a span are included."""
    kept = {}
    for row, ranges in (spans or {}).items():
        if ranges:
            end = int(common.seq_lens_cpu_upper_bound[row])
            start = end - int(common.query_start_loc_cpu[row + 1] - common.query_start_loc_cpu[row])
            if found := [(first, last) for first, last in ranges if first < end and last >= start]:
                kept[row] = found
    return kept


def _edit_states(states: ModuleType) -> None:
    if hasattr(states, step_fields.MAKE_STATE):  # otherwise `require` refuses the model
        wrap(states, step_fields.MAKE_STATE, _make_state)


def _edit_builder(attention: ModuleType) -> None:
    if hasattr(attention, "build_vision_bidirectional_swa_indices"):  # 0.23 does not have the model
        builder = member(attention, "AscendDSAMetadataBuilder")
        wrap(builder, "build", _build, ["common_prefix_len", "common_attn_metadata"])


PATCH = Patch(
    deepseek_v4.PATCH_NAME,
    purpose="DeepSeek V4 Vision-Exp's image tokens see one another, wherever the chip's kernel lets them",
    reason="vllm-ascend's builder widens the window for image spans, but its runner never passes any, so "
    "images get the causal window",
    scope="DeepSeek V4 with a vision tower, under vllm-ascend. V4.1's images are causal, and stay so",
    exit="Once the runner fills `mm_req_doc_ranges`, and every kernel reads the indices made from it",
    edits={
        step_fields.STATES_MODULE: _edit_states,
        "vllm_ascend.attention.dsa_v1": _edit_builder,
    },
    model_types=(deepseek_v4.MODEL_TYPE,),
)
