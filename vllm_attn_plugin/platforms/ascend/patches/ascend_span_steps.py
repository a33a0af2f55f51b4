"""On vllm-ascend's own backend, the steps that prefill an image run on the plugin's kernel."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend import release, step_fields, stock
from vllm_attn_plugin.platforms.ascend.span_steps import SpanStep, route_span_steps, span_step


def _make_builder(
    init: Callable[..., None],
    builder: Any,
    kv_cache_spec: Any,
    layer_names: list[str],
    vllm_config: VllmConfig,
    device: torch.device,
) -> None:
    init(builder, kv_cache_spec, layer_names, vllm_config, device)
    # The builder for memory profiling is made before `before_cache` runs.
    route_span_steps(vllm_config, layer_names, device)
    if _has_span_steps(builder):
        step_fields.require(vllm_config)


def _has_span_steps(builder: Any) -> bool:
    return not state_of(builder.vllm_config).span_routes.keys().isdisjoint(builder.layer_names)


def _build(
    build: Callable[..., Any],
    builder: Any,
    common_prefix_len: int,
    common_attn_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    metadata = build(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)
    # A drafter that shares this builder calls it while no ranges are held.
    ranges = step_fields.current_fields.get({}).get(step_fields.SPANS.field)
    if ranges and _has_span_steps(builder):
        # Store the step as `mm_prefix_range`, because Gemma 4 clears that attribute for its full layers.
        metadata.mm_prefix_range = span_step(
            common_attn_metadata, ranges, builder.vllm_config, builder.layer_names
        )
    return metadata


def _attend(
    attend: Callable[..., torch.Tensor],
    impl: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_metadata: Any,
    output: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    step = getattr(attn_metadata, "mm_prefix_range", None)
    if isinstance(step, SpanStep) and impl in step.layers:
        return step.run(impl, query, output)
    return attend(impl, query, key, value, attn_metadata, output, *args, **kwargs)


def _edit(module: ModuleType) -> None:
    if not release.has_decoder_method(module):  # then the policy replaces these layers
        return
    builder = member(module, "AscendAttentionMetadataBuilder")
    wrap(builder, "__init__", _make_builder, ["kv_cache_spec", "layer_names", "vllm_config", "device"])
    wrap(builder, "build", _build, ["common_prefix_len", "common_attn_metadata"])
    wrap(member(module, release.IMPL), release.DECODER_METHOD, _attend, ["attn_metadata", "output"])


PATCH = Patch(
    stock.SPAN_STEPS,
    purpose="An image's tokens see one another on vllm-ascend's own backend: the steps that prefill one run "
    "on the plugin's kernel, and never in a full graph",
    reason="vllm-ascend runs an image as causal",
    scope="Models with image spans. Decoding and drafters stay as they are",
    exit="Once vllm-ascend's backend supports spans",
    edits={release.ATTENTION_MODULE: _edit},
)
