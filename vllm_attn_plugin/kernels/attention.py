"""The public, one-shot form of a plan."""

from collections.abc import Sequence

import torch

from vllm_attn_plugin import settings
from vllm_attn_plugin.kernels.arguments import check_tensors, checked_batch, checked_scoring
from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.plan import Plan
from vllm_attn_plugin.kernels.selection import resolve
from vllm_attn_plugin.visibility.rule import Visibility, checked_flag


@torch.no_grad()
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    batch: Sequence[Visibility],
    *,
    block_table: torch.Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | Sequence[float] | None = None,
    alibi_slopes: torch.Tensor | Sequence[float] | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    kernel: str | None = None,
    strict: bool | None = None,
) -> torch.Tensor:
    """Attention in which each sequence's rows see the keys that its `Visibility` names.

    Args:
        query: `[tokens, heads, dim]`, the sequences' rows end to end. The result has its shape.
        key: Packed `[tokens, kv_heads, dim]`, or paged `[blocks, block_size, kv_heads, dim]`.
        value: Like `key`.
        batch: One `Visibility` per sequence.
        block_table: For paged keys, int32 `[sequences, blocks]`.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        softcap: Replaces a scaled score `s` with `softcap * tanh(s / softcap)`.
        sinks: One logit per head, which joins the softmax and has no value.
        alibi_slopes: One slope per head; adds `-slope * abs(p - k)` after the soft cap.
        k_scale: Multiplies fp8 keys.
        v_scale: Multiplies fp8 values.
        kernel: `auto` or a kernel's name. Overrides `VLLM_ATTN_PLUGIN_BACKEND`.
        strict: Whether a fallback is an error. Overrides `VLLM_ATTN_PLUGIN_STRICT`.

    Raises:
        ValueError: An argument is bad.
        RuntimeError: In strict mode, the kernel is unavailable or cannot run this call.
    """
    name = _kernel_name(kernel)
    strict = settings.strict() if strict is None else checked_flag("strict", strict)
    check_tensors(query, key, value, paged=block_table is not None)
    rules = checked_batch(batch, query, key, block_table)
    scoring = checked_scoring(
        query,
        key,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    plan = Plan(
        rules, Layer.of(query, key, scoring), block_table, resolve(name, query.device, strict), strict
    )
    out = query.new_empty(query.shape)
    with torch.autocast(query.device.type, enabled=False):  # it would round the float32 scores
        plan.run(query, key, value, out, scoring)
    return out


def _kernel_name(kernel: str | None) -> str:
    if kernel is not None:
        return settings.parse_choice(str(kernel), "kernel", (settings.AUTO, *settings.KERNEL_NAMES))
    # `off` concerns the engine: a direct call still needs a kernel.
    return settings.AUTO if (name := settings.backend()) == settings.OFF else name
