"""DeepSeek V4 Vision-Exp: vllm-ascend's sparse attention is given the image spans that it waits for."""

from collections.abc import Callable, Iterator
from copy import copy
from types import ModuleType
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.refusals import refusal, refuse
from vllm_attn_plugin.kernels.route import warn_once
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend import release, step_fields

_NAME, _MODEL_TYPE = "deepseek_v4_images", "deepseek_v4"
# An image's placeholder starts with padding, which is no part of its span.
_PADDING = "mm_prefix_span_leading_pad_modulus"
# The wheel for A2 and A3 ships its kernels' source. This one serves the layers that compress by 4.
_TOP_K_KERNEL = (
    "_cann_ops_custom/vendors/custom_transformer/op_impl/ai_core/tbe/custom_transformer_impl/ascendc/"
    "sparse_attn_sharedkv/arch32/sparse_attn_sharedkv_scfa_kernel.h"
)
_TEXT_ONLY = """pass --limit-mm-per-prompt '{"image": 0}'"""


def _has_images(model: ModelConfig | None) -> bool:
    return model is not None and model.hf_config.model_type == _MODEL_TYPE and model.is_mm_prefix_lm


def _check_config(check: Callable[..., None], platform: type, vllm_config: VllmConfig) -> None:
    if _has_images(vllm_config.model_config):
        refuse(refusal(_NAME, NotImplementedError(problem)) for problem in _problems(vllm_config))
    check(platform, vllm_config)


def _problems(config: VllmConfig) -> Iterator[str]:
    from vllm_ascend.device.device_config import is_950

    options, dtype = [], config.cache_config.cache_dtype
    # The FP8 adapter drops the spans, and may then let text see later tokens too.
    if dtype.startswith("turboquant") or (is_950() and dtype not in ("auto", "bfloat16")):
        options.append(f"kv_cache_dtype={dtype}")
    if (size := config.parallel_config.prefill_context_parallel_size) > 1:
        options.append(f"prefill_context_parallel_size={size}")
    for option in options:
        yield f"With {option}, an image's tokens would not see one another. Leave that out, or {_TEXT_ONLY}."
    if not is_950() and release.file_has(_TOP_K_KERNEL, "(void)oriSparseIndices;"):
        problem = (
            "In DeepSeek V4's layers that compress by 4, an image's tokens do not see one another, because "
            "vllm-ascend's kernel for this chip discards their spans. The other layers are mended. "
            f"Use an Ascend 950, or {_TEXT_ONLY}."
        )
        if settings.strict():
            yield problem
        else:
            warn_once(f"vllm-attn-plugin: {problem}")


def _make_state(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """vllm-ascend's model notes the padding on its config. vLLM looks for it on the model."""
    state = make(*args, **kwargs)
    if _has_images(state.model_config) and not hasattr(state.model, _PADDING):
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
    if is_v2 and _has_images(builder.model_config) and common.mm_req_doc_ranges is None:
        step_fields.require(builder.model_config)
        # A drafter's steps have none. Without any, the builder keeps its plain window, which is faster.
        if spans := _in_this_step(step_fields.current_fields.get({}).get(step_fields.SPANS.field), common):
            common = copy(common)  # other builders share it
            common.mm_req_doc_ranges = spans
    return build(builder, common_prefix_len, common, *args, **kwargs)


def _in_this_step(spans: dict[int, list[tuple[int, int]]] | None, common: Any) -> dict[int, list]:
    """Both ends of a span are included."""
    kept = {}
    for row, ranges in (spans or {}).items():
        if ranges:
            end = int(common.seq_lens_cpu_upper_bound[row])
            start = end - int(common.query_start_loc_cpu[row + 1] - common.query_start_loc_cpu[row])
            if found := [(first, last) for first, last in ranges if first < end and last >= start]:
                kept[row] = found
    return kept


def _edit_platform(platforms: ModuleType) -> None:
    wrap(type(platforms.current_platform), "check_and_update_config", _check_config, ["vllm_config"])


def _edit_states(states: ModuleType) -> None:
    if hasattr(states, step_fields.MAKE_STATE):  # otherwise `require` refuses the model
        wrap(states, step_fields.MAKE_STATE, _make_state)


def _edit_builder(attention: ModuleType) -> None:
    if hasattr(attention, "build_vision_bidirectional_swa_indices"):  # 0.23 does not have the model
        builder = member(attention, "AscendDSAMetadataBuilder")
        wrap(builder, "build", _build, ["common_prefix_len", "common_attn_metadata"])


PATCH = Patch(
    _NAME,
    purpose="DeepSeek V4 Vision-Exp's image tokens see one another, wherever the chip's kernel lets them",
    reason="vllm-ascend's builder widens the window for image spans, but its runner never passes any, so "
    "images get the causal window",
    scope="DeepSeek V4 with a vision tower, under vllm-ascend. V4.1's images are causal, and stay so",
    exit="Once the runner fills `mm_req_doc_ranges`, and every kernel reads the indices made from it",
    edits={
        "vllm.platforms": _edit_platform,
        step_fields.STATES_MODULE: _edit_states,
        "vllm_ascend.attention.dsa_v1": _edit_builder,
    },
    model_types=(_MODEL_TYPE,),
)
