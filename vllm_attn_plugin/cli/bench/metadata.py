"""The host's work in each step: from the engine's metadata to a plan that every layer can run."""

from functools import partial
from types import SimpleNamespace

import torch

from vllm_attn_plugin.cli.bench.contest import Contest, Workload
from vllm_attn_plugin.cli.bench.problem import spread
from vllm_attn_plugin.engine.backend.step import Step
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.route import choose_route
from vllm_attn_plugin.kernels.shape import LayerShape
from vllm_attn_plugin.models.spec import MaskRule
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.rule import Visibility


def common_metadata(rules: tuple[Visibility, ...], block_size: int, device: torch.device) -> SimpleNamespace:
    """The fields of vLLM's `CommonAttentionMetadata` that a step reads."""
    batch = HostBatch.of(rules)
    starts, key_lens = (torch.from_numpy(array).int() for array in (batch.query_starts, batch.key_lens))
    longest = int(key_lens.max())
    return SimpleNamespace(
        num_reqs=len(rules),
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=key_lens.to(device),
        seq_lens_cpu_upper_bound=key_lens,
        max_seq_len=longest,
        causal=True,
        block_table_tensor=torch.zeros(
            len(rules), -(-longest // block_size), dtype=torch.int32, device=device
        ),
        slot_mapping=None,
        mm_req_doc_ranges={
            row: [(start, end - 1) for start, end in rule.spans]
            for row, rule in enumerate(rules)
            if rule.spans
        },
    )


def _decodes(count: int) -> tuple[Visibility, ...]:
    return tuple(Visibility(1, keys) for keys in spread(count, 100, 4096))


def _contest(rules: tuple[Visibility, ...], kernel: Kernel, device: torch.device) -> Contest:
    layer = LayerShape(device, torch.bfloat16, torch.bfloat16, 32, 8, 128, 128, kernel.preferred_block_size)
    common = common_metadata(rules, kernel.preferred_block_size, device)
    mask = MaskRule()
    route = choose_route(kernel, layer, mask.features, strict=True)
    return Contest(lambda: Step.of(common).lowering(mask, layer, route), [])


def _workload(name: str, rules: tuple[Visibility, ...]) -> Workload:
    return Workload(f"metadata-{name}", partial(_contest, rules), "any", host_time=True)


def _prefill(spans: int) -> tuple[Visibility, ...]:
    return (
        Visibility(256 * spans, 256 * spans, spans=[(256 * n + 32, 256 * n + 224) for n in range(spans)]),
    )


WORKLOADS = (
    _workload("decode", _decodes(256)),
    _workload("decode-10x", _decodes(2560)),
    _workload("prefill", _prefill(64)),
    _workload("prefill-10x", _prefill(640)),
)
