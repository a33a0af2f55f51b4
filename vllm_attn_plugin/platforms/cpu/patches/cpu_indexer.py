"""DeepSeek V3.2's indexer runs in torch. Its queries and keys keep the model's dtype, as in transformers."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from vllm_attn_plugin.kernels.latent.choice import choose
from vllm_attn_plugin.kernels.latent.formats import read_sequence, write_vectors
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap


def _choose(
    stock: Callable[..., Any], operator: Any, states: Any, query: Any, keys: Any, weights: torch.Tensor
) -> torch.Tensor:
    steps, chosen = get_forward_context().attn_metadata, operator.topk_indices_buffer
    if not isinstance(steps, dict):  # a run that measures memory has no cache
        return chosen
    step, cache = steps[operator.k_cache.prefix], operator.k_cache.kv_cache
    write_vectors(cache, step.slot_mapping, keys)
    for sequence in step.sequences.unique().tolist():
        rows = (step.sequences == sequence).nonzero()[:, 0]
        cached = read_sequence(cache, step.block_table[sequence], max(int(step.lengths[rows].max()), 1))
        best = choose(query[rows], weights[rows], cached, step.lengths[rows], operator.topk_tokens)
        chosen[rows, : operator.topk_tokens] = best
    return chosen


def _unrounded(stock: Callable[..., Any], rows: torch.Tensor, *args: Any, **kwargs: Any) -> tuple:
    return rows, rows.new_ones(len(rows), 1)


def _plain_cache(init: Callable[..., None], indexer: Any, *args: Any, **kwargs: Any) -> None:
    init(indexer, *args, **kwargs)
    indexer.k_cache.head_dim, indexer.k_cache.dtype = indexer.head_dim, torch.get_default_dtype()


def _backend(stock: Callable[..., type], cache: Any) -> type:
    from vllm_attn_plugin.engine.backend.latent import TorchLatentBackend

    return TorchLatentBackend


def _edit_operator(module: ModuleType) -> None:
    wrap(member(module, "SparseAttnIndexer"), "forward_native", _choose, ["q_quant", "k", "weights"])


def _edit_model(module: ModuleType) -> None:
    wrap(module, "per_token_group_quant_fp8", _unrounded)
    wrap(member(module, "Indexer"), "__init__", _plain_cache)
    wrap(member(module, "DeepseekV32IndexerCache"), "get_attn_backend", _backend)


PATCH = Patch(
    "cpu_indexer",
    purpose="The indexer of DeepSeek V3.2 and GLM-5 runs in torch",
    reason="vLLM's indexer raises on an out-of-tree platform, and rounds to fp8 with a CUDA operator",
    scope="The CPU platform",
    exit="Once vLLM's PyPI wheel has CPU kernels",
    skippable=False,
    edits={
        "vllm.model_executor.layers.sparse_attn_indexer": _edit_operator,
        "vllm.model_executor.models.deepseek_v2": _edit_model,
    },
)
