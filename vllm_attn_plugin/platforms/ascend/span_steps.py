"""Runs the steps that prefill an image on the plugin's kernel, since vllm-ascend's backend has no spans.

The layer, its cache and every other step stay vllm-ascend's.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.backend.step import Step
from vllm_attn_plugin.engine.limits import scratch_limits
from vllm_attn_plugin.engine.state import state_of
from vllm_attn_plugin.kernels.ascend.contract import BLOCK_SIZE
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.route import Route
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule
from vllm_attn_plugin.platforms.ascend.stock import SPAN_STEPS

Ranges = dict[int, list[tuple[int, int]]]  # by batch row, with inclusive ends


def prefills_span(ranges: Ranges, query_lens: Any, key_lens: Any) -> bool:
    """Whether this step prefills part of a span. No chunk ends inside one, so a single row never does."""
    return any(
        query_lens[row] > 1 and start < key_lens[row] and end >= key_lens[row] - query_lens[row]
        for row, spans in ranges.items()
        for start, end in spans
    )


class SpanStep(NamedTuple):
    """A step that prefills a span, with the rule and route of each impl that must run it on our kernel."""

    step: Step
    layers: dict[Any, tuple[MaskRule, Route]]

    def run(self, impl: Any, query: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """Attend to the cache of `impl`, which has written this step's keys and values."""
        (mask, route), key, value = self.layers[impl], impl.key_cache, impl.value_cache
        if getattr(impl, "use_bnsd_kv_cache", False):
            key, value = key.transpose(1, 2), value.transpose(1, 2)
        scoring, rows = Scoring(impl.scale, sinks=impl.sinks), self.step.batch.num_rows
        lowering = self.step.lowering(mask, LayerShape.of(query, key, value, scoring), route)
        lowering.run(Operands(query[:rows], key, value, output[:rows], scoring))
        output[rows:].zero_()
        return output


def span_step(common: Any, ranges: Ranges, config: VllmConfig, names: list[str]) -> SpanStep | None:
    """The `SpanStep` for the layers `names`, from their builder's metadata. None if it prefills no span."""
    if common.max_query_len == 1 or not any(ranges.values()):
        return None
    starts, key_lens = common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
    if not prefills_span(ranges, starts.diff().tolist(), key_lens.tolist()):
        return None
    common = copy(common)  # other builders share it
    common.mm_req_doc_ranges = ranges
    # Drop the requests that vllm-ascend adds to own the padding tokens.
    common.num_reqs = int(starts.numpy()[: common.num_reqs].searchsorted(common.num_actual_tokens))
    state, modules = state_of(config), config.compilation_config.static_forward_context
    routes = ((name, state.span_routes[name]) for name in names if name in state.span_routes)
    layers = {modules[name].impl: (state.layers[name].spec.mask, route) for name, route in routes}
    return SpanStep(Step.of(common, bounds_are_exact=config.speculative_config is None), layers)


def route_span_steps(config: VllmConfig, names: Iterable[str], device: torch.device) -> None:
    """Self-check our kernel for each of these layers whose image steps it runs, and store the route."""
    state, modules = state_of(config), config.compilation_config.static_forward_context
    for name in names:
        built = state.layers.get(name)
        if built and SPAN_STEPS in built.selection.mends and name not in state.span_routes:
            state.span_routes[name] = _checked_route(config, built.spec, modules[name].impl, device)


def _checked_route(config: VllmConfig, spec: LayerSpec, impl: Any, device: torch.device) -> Route:
    state, spec = state_of(config), replace(spec, block_size=BLOCK_SIZE)  # the runner splits larger pages
    shape = spec.shape(KERNEL, device)

    def caches(blocks: int) -> tuple[torch.Tensor, torch.Tensor]:
        key, value = state.policy.scratch_cache(config, shape, blocks)
        return key, value

    served = (caches, scratch_limits(config, shape), Scoring(impl.scale, sinks=impl.sinks))
    return state.self_check.route(KERNEL, spec, device, settings.strict(), *served)
