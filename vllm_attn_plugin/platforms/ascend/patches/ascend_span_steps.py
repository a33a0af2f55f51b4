"""On vllm-ascend's own backend, the steps that prefill an image run on the plugin's kernel."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.model_rules import layer_kinds
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.engine.report import SPAN_ROUTE
from vllm_attn_plugin.engine.selection import treat
from vllm_attn_plugin.engine.step import Step
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap
from vllm_attn_plugin.platforms.ascend import release, step_fields, stock
from vllm_attn_plugin.platforms.ascend.span_steps import SpanRoute, span_step

_HAS_SPANS = "_vllm_attn_plugin_has_spans"


def _make_builder(
    init: Callable[..., None],
    builder: Any,
    kv_cache_spec: Any,
    layer_names: list[str],
    vllm_config: VllmConfig,
    device: torch.device,
) -> None:
    init(builder, kv_cache_spec, layer_names, vllm_config, device)
    built, layers = record_of(vllm_config).layers, vllm_config.compilation_config.static_forward_context
    for name in layer_names:
        if name in built and stock.SPAN_STEPS in built[name].treatment.corrections:
            step_fields.require(vllm_config.model_config)
            if not hasattr(impl := layers[name].impl, SPAN_ROUTE):  # a builder for memory profiling
                setattr(impl, SPAN_ROUTE, SpanRoute.checked(vllm_config, built[name].spec, impl, device))
            setattr(builder, _HAS_SPANS, True)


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
    if ranges and hasattr(builder, _HAS_SPANS):
        # Under this name, Gemma 4 clears it for its full layers.
        metadata.mm_prefix_range = span_step(common_attn_metadata, ranges, builder.vllm_config)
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
    if isinstance(step, Step) and (route := getattr(impl, SPAN_ROUTE, None)):
        return route.run(impl, step, query, output)
    return attend(impl, query, key, value, attn_metadata, output, *args, **kwargs)


def _check_config(check: Callable[..., None], platform: type, vllm_config: VllmConfig) -> None:
    """Of all modes, only FULL replays a step that prefills."""
    compilation = vllm_config.compilation_config
    if compilation.cudagraph_mode == CUDAGraphMode.FULL and any(
        stock.SPAN_STEPS in treat(vllm_config, kind.spec).corrections for kind in layer_kinds(vllm_config)
    ):
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        logger.warning(
            "vllm-attn-plugin: changing cudagraph_mode from FULL to FULL_DECODE_ONLY, because a graph would "
            "replay an image as causal."
        )
    check(platform, vllm_config)


def _edit_backend(module: ModuleType) -> None:
    if not release.has_decoder_method(module):  # then the policy takes these layers
        return
    builder = member(module, "AscendAttentionMetadataBuilder")
    wrap(builder, "__init__", _make_builder, ["kv_cache_spec", "layer_names", "vllm_config", "device"])
    wrap(builder, "build", _build, ["common_prefix_len", "common_attn_metadata"])
    wrap(member(module, release.IMPL), release.DECODER_METHOD, _attend, ["attn_metadata", "output"])


def _edit_platform(platforms: ModuleType) -> None:
    wrap(type(platforms.current_platform), "check_and_update_config", _check_config, ["vllm_config"])


PATCH = Patch(
    stock.SPAN_STEPS,
    purpose="An image's tokens see one another on vllm-ascend's own backend: the steps that prefill one run "
    "on the plugin's kernel, and never in a full graph",
    reason="It runs an image as causal",
    scope="Models with image spans. Decoding and drafters stay as they are",
    exit="Once it takes spans",
    edits={release.ATTENTION_MODULE: _edit_backend, "vllm.platforms": _edit_platform},
)
