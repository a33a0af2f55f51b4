"""The steps that prefill an image, which vllm-ascend's backend cannot express, run on the plugin's kernel.

The layer, its cache and every other step stay vllm-ascend's.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.limits import scratch_limits
from vllm_attn_plugin.engine.policy import current_policy
from vllm_attn_plugin.engine.record import record_of
from vllm_attn_plugin.engine.step import Step
from vllm_attn_plugin.kernels.ascend.kernel import KERNEL
from vllm_attn_plugin.kernels.ascend.limits import BLOCK_SIZE
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.route import Route
from vllm_attn_plugin.kernels.shape import LayerShape, Scoring
from vllm_attn_plugin.models.spec import LayerSpec

Ranges = dict[int, list[tuple[int, int]]]  # by batch row, with inclusive ends


def prefills_span(ranges: Ranges, query_lens: Any, key_lens: Any) -> bool:
    """Whether a row of this step lies in a span. No chunk ends inside one, so a lone row never does."""
    return any(
        query_lens[row] > 1 and start < key_lens[row] and end >= key_lens[row] - query_lens[row]
        for row, spans in ranges.items()
        for start, end in spans
    )


def span_step(common: Any, ranges: Ranges, config: VllmConfig) -> Step | None:
    """From the metadata that vllm-ascend's builder gets. None for a step that is right without us."""
    if common.max_query_len == 1 or not any(ranges.values()):
        return None
    starts, key_lens = common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
    if not prefills_span(ranges, starts.diff().tolist(), key_lens.tolist()):
        return None
    common = copy(common)  # other builders share it
    common.mm_req_doc_ranges = ranges
    # The requests after these own only padding.
    common.num_reqs = int(starts.numpy()[: common.num_reqs].searchsorted(common.num_actual_tokens))
    return Step.of(common, bounds_are_exact=config.speculative_config is None)


@dataclass(frozen=True)
class SpanRoute:
    """What one of vllm-ascend's layers needs to run such a step."""

    spec: LayerSpec
    route: Route

    @classmethod
    def checked(cls, config: VllmConfig, spec: LayerSpec, impl: Any, device: torch.device) -> "SpanRoute":
        """Self-checked up to the deployment's limits, with the scoring of `impl`."""
        spec = replace(spec, block_size=BLOCK_SIZE)  # the runner splits larger pages
        shape = spec.shape(KERNEL, device)

        def caches(blocks: int) -> tuple[torch.Tensor, torch.Tensor]:
            key, value = current_policy().scratch_cache(config, shape, blocks)
            return key, value

        served = (caches, scratch_limits(config, shape), Scoring(impl.scale, sinks=impl.sinks))
        return cls(spec, record_of(config).self_check.route(KERNEL, spec, device, settings.strict(), *served))

    def run(self, impl: Any, step: Step, query: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """`impl` has written this step's keys and values to its cache."""
        key, value = impl.key_cache, impl.value_cache
        if getattr(impl, "use_bnsd_kv_cache", False):
            key, value = key.transpose(1, 2), value.transpose(1, 2)
        scoring, rows = Scoring(impl.scale, sinks=impl.sinks), step.batch.num_rows
        lowering = step.lowering(self.spec.mask, LayerShape.of(query, key, value, scoring), self.route)
        lowering.run(Operands(query[:rows], key, value, output[:rows], scoring))
        output[rows:].zero_()
        return output
