"""Other libraries' kernels on our problems. Whatever a step's layers could share is prepared untimed."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from vllm_attn_plugin.cli.bench.contest import TimedCall
from vllm_attn_plugin.cli.bench.problem import Problem
from vllm_attn_plugin.visibility.reference import dense_mask


def _head_major(problem: Problem) -> list[torch.Tensor]:
    """Queries, keys and values as contiguous `[sequences, heads, tokens, head_size]`, for equal lengths."""
    tensors, sequences = (problem.query, *problem.packed), len(problem.batch)
    return [tensor.unflatten(0, (sequences, -1)).transpose(1, 2).contiguous() for tensor in tensors]


def _on_nvidia(problem: Problem, *backends: SDPBackend) -> AbstractContextManager:
    """A context that limits SDPA to `backends` on an NVIDIA GPU, and does nothing elsewhere."""
    is_nvidia = problem.device.type == "cuda" and not torch.version.hip
    return sdpa_kernel(list(backends)) if is_nvidia else nullcontext()


def flex(problem: Problem) -> TimedCall:
    """Compiled FlexAttention. Building the block mask is not counted."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    (rule,) = problem.shape.batch
    span_of = torch.full((rule.key_len,), -1, dtype=torch.int32, device=problem.device)
    for number, (start, end) in enumerate(rule.spans):
        span_of[start:end] = number

    def visible(batch: Any, head: Any, p: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        base = k <= p if rule.window is None else (k <= p) & (p - k < rule.window)
        return base | ((span_of[p] == span_of[k]) & (span_of[p] >= 0)) if rule.spans else base

    mask = create_block_mask(visible, None, None, rule.query_len, rule.key_len, problem.device)
    torch.compiler.reset()
    compiled, (q, k, v) = torch.compile(flex_attention, dynamic=False), _head_major(problem)
    return lambda: compiled(q, k, v, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)


def dense_mask_sdpa(problem: Problem) -> TimedCall:
    (rule,) = problem.shape.batch
    (q, k, v), mask = _head_major(problem), dense_mask(rule, problem.device)

    def call() -> torch.Tensor:
        # Importing vLLM turns cuDNN off, which would leave grouped heads to the unfused backend.
        with _on_nvidia(problem, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
            return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)

    return call


def plain_sdpa(problem: Problem) -> TimedCall:
    """SDPA with no window, span or cap. On an NVIDIA GPU it is cuDNN, or FlashAttention for decoding."""
    q, k, v = _head_major(problem)
    decodes = q.shape[2] == 1
    backend = SDPBackend.FLASH_ATTENTION if decodes else SDPBackend.CUDNN_ATTENTION
    is_causal = problem.shape.batch[0].causal and not decodes

    def call() -> torch.Tensor:
        with _on_nvidia(problem, backend):
            return scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True).transpose(1, 2)

    return call


def vllm_triton(problem: Problem) -> TimedCall:
    """vLLM's Triton kernel, with the buffers and settings that its own backend gives it."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    batch, shape, device = problem.batch, problem.shape, problem.device
    window, flags = shape.batch[0].window, batch.causal.tolist()

    def ints(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    split_below, splits = 128 // shape.kv_heads, 16
    totals = torch.empty(2, split_below, shape.heads, splits, device=device)
    out = torch.empty_like(problem.query)
    arguments = {
        "cu_seqlens_q": ints(batch.query_starts),
        "max_seqlen_q": int(batch.query_lens.max()),
        "seqused_k": ints(batch.key_lens),
        "max_seqlen_k": int(batch.key_lens.max()),
        "softmax_scale": problem.scoring.scale,
        "causal": all(flags) or ints(flags),
        "window_size": (window - 1, 0) if window else (-1, -1),
        "block_table": problem.block_table,
        "softcap": 0,
        "mm_prefix_range": ints(batch.spans[None, :, 1:] - [0, 1]) if len(batch.spans) else None,
        "seq_threshold_3D": split_below,
        "num_par_softmax_segments": splits,
        "softmax_segm_output": torch.empty(*totals.shape[1:], shape.head_size, device=device),
        "softmax_segm_max": totals[0],
        "softmax_segm_expsum": totals[1],
    } | dict.fromkeys(("q_descale", "k_descale", "v_descale"))

    def call() -> torch.Tensor:
        unified_attention(problem.query, problem.key, problem.value, out, **arguments)
        return out

    return call


def device_copy(problem: Problem) -> TimedCall:
    """A copy that moves as many bytes, reading and writing, as attention must read from the cache."""
    source = problem.packed[0].to(problem.key.dtype)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)
