"""Gated DeltaNet (Qwen3.5's linear layers) in torch: the engine's forms need Triton or C++ operators."""

from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context

from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, wrap

CHUNK = 64


def _edit(module: ModuleType) -> None:
    layer = member(module, "QwenGatedDeltaNetAttention")
    wrap(layer, "_forward_core", _forward_core, ["mixed_qkv", "b", "a", "core_attn_out"])


def _forward_core(
    stock: Callable[..., None], layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
) -> None:
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    core_attn_out.zero_()
    step = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if step is None:  # a profiling run
        return
    tails, states = layer.kv_cache[:2]
    if not is_conv_state_dim_first():
        tails = tails.transpose(1, 2)
    beta = b.float().sigmoid() * layer.beta_scale
    log_decay = -layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias.float())
    slots = step.non_spec_state_indices_tensor.tolist()
    for request, (start, end) in enumerate(pairwise(step.non_spec_query_start_loc.tolist())):
        if start == end:
            continue
        rows, tail, state = slice(start, end), tails[slots[request]], states[slots[request]]
        if step.has_initial_state is not None and not step.has_initial_state[request]:
            tail.zero_()
            state.zero_()
        query, key, value = _heads(layer, _convolve(layer.conv1d, mixed_qkv[rows], tail))
        out = delta_rule(query, key, value, log_decay[rows].T, beta[rows].T, state)
        core_attn_out[rows] = out.transpose(0, 1)


def _convolve(convolution: Any, tokens: Tensor, tail: Tensor) -> Tensor:
    """Apply the causal depthwise convolution after the tokens in `tail`, and update `tail` in place."""
    weight = convolution.weight.flatten(1).float()
    history = torch.cat([tail.float(), tokens.T.float()], 1)
    tail.copy_(history[:, -tail.shape[1] :])
    out = (history.unfold(1, weight.shape[1], 1)[:, : len(tokens)] * weight[:, None]).sum(-1).T
    return functional.silu(out if convolution.bias is None else out + convolution.bias)


def _heads(layer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each `[value heads, tokens, size]`."""
    width = layer.key_dim // layer.tp_size
    query_key = mixed[:, : 2 * width].unflatten(1, (-1, layer.head_k_dim)).transpose(0, 1)
    query_key = query_key * (query_key.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    query, key = query_key.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 0).chunk(2)
    value = mixed[:, 2 * width :].unflatten(1, (-1, layer.head_v_dim)).transpose(0, 1)
    return query * layer.head_k_dim**-0.5, key, value


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """For each token: decay `state`, `[heads, value, key]`, update it towards the value, and read it.

    A chunk's updates depend on one another linearly, so one triangular solve finds them all.
    """
    memory, outs = state.float(), []
    chunks = (tensor.split(CHUNK, 1) for tensor in (query, key, value, log_decay[..., None], beta[..., None]))
    for q, k, v, steps, rate in zip(*chunks, strict=True):
        total = steps.cumsum(1)
        between = (total - total.mT).tril().exp().tril()  # the decay from each token to each later one
        since_start = total.exp()
        errors = rate * (v - since_start * (k @ memory.mT))
        updates = torch.linalg.solve_triangular(
            rate * (k @ k.mT) * between, errors, upper=False, unitriangular=True
        )
        outs.append(since_start * (q @ memory.mT) + (q @ k.mT * between) @ updates)
        memory = since_start[:, -1:] * memory + (updates * between[:, -1, :, None]).mT @ k
    state.copy_(memory)
    return torch.cat(outs, 1)


PATCH = Patch(
    "cpu_gated_delta_net",
    purpose="Gated DeltaNet layers run in torch",
    reason="vLLM's implementations need Triton or C++ operators",
    scope="The CPU platform",
    exit="Once vLLM's PyPI wheel has CPU kernels",
    edits={"vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn": _edit},
    skippable=False,
)
