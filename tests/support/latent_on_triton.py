"""Runs vLLM's portable DeepSeek V3.2 on a device that has Triton, but none of vLLM's compiled operators.

`patch` is a `MonkeyPatch`. The indexer is in torch, and waits for nothing, so that graphs can hold it.
"""

from pkgutil import resolve_name

import torch
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.plugins import load_general_plugins

from vllm_attn_plugin.engine.layers import Selection
from vllm_attn_plugin.engine.policy import host_policy
from vllm_attn_plugin.kernels.latent.call import slots_of
from vllm_attn_plugin.kernels.latent.choice import best
from vllm_attn_plugin.kernels.latent.formats import read_vectors, write_vectors
from vllm_attn_plugin.platforms.cpu.patches import cpu_indexer

XPU_BACKEND = "vllm.v1.attention.backends.mla.xpu_mla_sparse:XPUMLASparseBackend"


def _step(operator):
    steps = get_forward_context().attn_metadata
    return steps[operator.k_cache.prefix] if isinstance(steps, dict) else None


def scoring(operator, states, query, keys, weights):
    """It reads each row's whole table, so keep `max_model_len` small."""
    if step := _step(operator):
        cache, count, longest = operator.k_cache.kv_cache, len(step.lengths), operator.max_model_len
        write_vectors(cache, step.slot_mapping, keys)
        positions = torch.arange(longest, device=cache.device).expand(count, -1)
        cached = read_vectors(cache, slots_of(positions, step.block_table[step.sequences], cache.shape[1]))
        scores = ((query[:count].float() @ cached.mT).relu() * weights[:count, :, None]).sum(1)
        scores.masked_fill_(positions >= step.lengths[:, None], -torch.inf)
        operator.topk_indices_buffer[:count] = best(scores, operator.topk_tokens)


def spreading(operator, states, query, keys, weights):
    """For a benchmark: evenly spread keys, at next to no cost."""
    if step := _step(operator):
        places, lengths = torch.arange(operator.topk_tokens, device=states.device), step.lengths[:, None]
        spread = places * lengths.clamp(min=len(places)) // len(places)
        operator.topk_indices_buffer[: len(lengths)] = spread.where(places < lengths, -1)


def portable_model(patch, choose=scoring):
    load_general_plugins()
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.models import deepseek_v2

    from vllm_attn_plugin.engine.backend.latent import TritonLatentBackend

    ModelRegistry.register_model("DeepseekV32ForCausalLM", deepseek_v2.DeepseekV3ForCausalLM)
    cpu_indexer.PATCH.install()
    patch.setattr(sparse_attn_indexer, "has_deep_gemm", lambda: True)
    patch.setattr(sparse_attn_indexer.SparseAttnIndexer, "forward", choose)
    patch.setattr(deepseek_v2.DeepseekV32IndexerCache, "get_attn_backend", lambda cache: TritonLatentBackend)
    patch.setattr(cpu_indexer.PATCH, "install", lambda: None)
    never = property(lambda self: False, lambda self, value: None)
    patch.setattr(deepseek_v2.Indexer, "use_fused_indexer_q", never, raising=False)
    patch.setattr(deepseek_v2.DeepSeekV2FusedQkvAProjLinear, "_use_min_latency_gemm", never, raising=False)


def on_our_backend(patch):
    patch.setattr(
        type(host_policy()), "select_latent", lambda *arguments: Selection("triton", "a test says so")
    )


def on_xpus_backend(patch):
    """The layers get the backend that they would have on an XPU."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.attention import mla_attention

    def write(latents, rotated, cache, slots, **options):
        write_vectors(cache, slots, torch.cat([latents, rotated], 1))

    patch.setattr(type(host_policy()), "select_latent", lambda *arguments: Selection(None, "a test says so"))
    patch.setattr(mla_attention, "get_attn_backend", lambda *arguments, **options: resolve_name(XPU_BACKEND))
    patch.setattr(_custom_ops, "concat_and_cache_mla", write)
