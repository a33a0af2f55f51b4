"""Spans longer than the window reach the backends that can run them."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from vllm_attn_plugin.engine.spans import keeps_long_spans
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

_keep = ContextVar("keep_long_spans", default=False)


def _needed(module: ModuleType) -> bool:
    compute = getattr(module, "compute_mm_prefix_ranges", None)  # 0.23's V2 runner knows no spans
    return compute is not None and "clamp_sliding_window" not in inspect.signature(compute).parameters


def _prepare(prepare_attn: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
    token = _keep.set(keeps_long_spans(state.model) or keeps_long_spans(state.model_config.hf_text_config))
    try:
        return prepare_attn(state, *args, **kwargs)
    finally:
        _keep.reset(token)


def _ranges(compute: Callable[..., Any], *args: Any, sliding_window: int | None = None, **kwargs: Any) -> Any:
    return compute(*args, sliding_window=None if _keep.get() else sliding_window, **kwargs)


def _edit(module: ModuleType) -> None:
    wrap(module, "compute_mm_prefix_ranges", _ranges, ["sliding_window"])
    wrap(member(module, "DefaultModelState"), "prepare_attn", _prepare)


PATCH = Patch(
    "long_spans",
    purpose="The V2 model runner keeps image spans longer than the window",
    reason="vLLM discards a span longer than the window unless the model, or its config, says that the "
    "backend will deal with it. The V2 model runner discards it even then, so Gemma 4's large images turn "
    "causal",
    scope="Where the V2 runner's `compute_mm_prefix_ranges` has no option to keep them (before vLLM 0.33), "
    "on every platform",
    exit="Once support for vLLM 0.32 is dropped",
    edits={"vllm.v1.worker.gpu.model_states.default": _edit},
    needed=_needed,
)
