"""vllm-ascend's V1 runner hands a step's spans to the builders, as `ascend_step_fields` makes V2 do."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from vllm_attn_plugin.engine.audit.deployed_reading import has_dense_layers
from vllm_attn_plugin.engine.state import forecast_of, state_of
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend import release, step_fields
from vllm_attn_plugin.platforms.ascend.span_steps import Ranges, prefills_span


def _has_only_spans(runner: Any) -> bool:
    model = runner.model_config
    return step_fields.needed_by(model) == [step_fields.SPANS] and has_dense_layers(model)


def _ranges(runner: Any, num_reqs: int) -> Ranges:
    requests = (runner.requests[name] for name in runner.input_batch.req_ids[:num_reqs])
    if forecast_of(runner.vllm_config).prompt_is_span:
        return {row: [(0, request.num_prompt_tokens - 1)] for row, request in enumerate(requests)}
    return {row: _images(request) for row, request in enumerate(requests)}


def _images(request: Any) -> list[tuple[int, int]]:
    """The spans of a request's images and videos. The runner's own list also has audio, which is causal."""
    places = (item.mm_position for item in request.mm_features if item.modality in ("image", "video"))
    return [span for place in places for span in place.extract_embeds_range()]


def _init(init: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    init(runner, *args, **kwargs)
    if _has_only_spans(runner):
        member(runner, "is_mm_prefix_lm")
        runner.is_mm_prefix_lm = False  # or it would overwrite `mm_prefix_range` on what the builders return
        state_of(runner.vllm_config).has_step_fields = True


def _build(
    build: Callable[..., Any], runner: Any, num_tokens: int, num_reqs: int, *args: Any, **kwargs: Any
) -> Any:
    if not _has_only_spans(runner):
        return build(runner, num_tokens, num_reqs, *args, **kwargs)
    is_dummy = kwargs.get("num_scheduled_tokens") is None  # its rows are not those of the input batch
    ranges = {} if is_dummy else _ranges(runner, num_reqs)
    token = step_fields.current_fields.set({step_fields.SPANS.field: ranges})
    try:
        return build(runner, num_tokens, num_reqs, *args, **kwargs)
    finally:
        step_fields.current_fields.reset(token)


def _choose_graph(
    choose: Callable[..., Any],
    runner: Any,
    num_tokens: int,
    num_reqs: int,
    num_scheduled_tokens_np: np.ndarray,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Keep a step that prefills a span out of decode graphs.

    Under speculation, the runner mistakes a prefill chunk that is as long as a draft for decoding.
    """
    if runner.speculative_config and kwargs.get("force_uniform_decode") is None and _has_only_spans(runner):
        key_lens = runner.input_batch.num_computed_tokens_cpu[:num_reqs] + num_scheduled_tokens_np[:num_reqs]
        if prefills_span(_ranges(runner, num_reqs), num_scheduled_tokens_np, key_lens):
            kwargs["force_uniform_decode"] = False
    return choose(runner, num_tokens, num_reqs, num_scheduled_tokens_np, *args, **kwargs)


def _edit(module: ModuleType) -> None:
    runner = member(module, "NPUModelRunner")
    wrap(runner, "__init__", _init)
    wrap(runner, "_build_attention_metadata", _build, ["num_tokens", "num_reqs", "num_scheduled_tokens"])
    parameters = ["num_scheduled_tokens_np", "force_uniform_decode"]
    wrap(runner, "_determine_batch_execution_and_padding", _choose_graph, parameters)


PATCH = Patch(
    "ascend_v1_spans",
    purpose="Image spans reach the builders under vllm-ascend's V1 runner, and never a full graph",
    reason="vllm-ascend's V1 runner lists the spans only after the builders have run, and counts audio among "
    "them",
    scope="Models with image spans, on releases that have the V1 runner (vllm-ascend 0.23 to 0.30)",
    exit="Once support for vllm-ascend 0.30 is dropped",
    # The package is listed first, so that a release without the V1 runner is not reported as having lost a
    # module.
    edits={"vllm_ascend": lambda package: None, "vllm_ascend.worker.model_runner_v1": _edit},
    needed=lambda package: release.has_file("worker/model_runner_v1.py"),
)
