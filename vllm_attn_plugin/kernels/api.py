"""The public `attention()` and `Plan`."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_attn_plugin.kernels.arguments import Options
from vllm_attn_plugin.kernels.custom_op import flat_plan, handle_of, traced_run
from vllm_attn_plugin.kernels.plan import EagerPlan
from vllm_attn_plugin.visibility.rule import Visibility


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
        query: `[tokens, heads, dim]`, the sequences' rows end to end.
        key: Packed `[tokens, kv_heads, dim]`, or paged `[blocks, block_size, kv_heads, dim]`.
        value: Like `key`, but its head size may differ. The result is `[tokens, heads]` of that size.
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
    options = Options(scale, softcap, sinks, alibi_slopes, k_scale, v_scale)
    if torch.compiler.is_compiling():
        return traced_run(flat_plan(batch, block_table, kernel, strict), query, key, value, None, options)
    return EagerPlan(batch, block_table, kernel, strict).run(query, key, value, None, options)


class Plan:
    """A batch that many layers run. It is lowered once for each shape of layer.

    The arguments and errors are those of `attention()`. The plan keeps its own copy of `block_table`.
    """

    def __init__(
        self,
        batch: Sequence[Visibility],
        *,
        block_table: torch.Tensor | None = None,
        kernel: str | None = None,
        strict: bool | None = None,
    ) -> None:
        if isinstance(block_table, torch.Tensor):
            block_table = block_table.clone()
        self._eager: EagerPlan | None = None
        if torch.compiler.is_compiling():
            self._traced = flat_plan(batch, block_table, kernel, strict)
        else:
            self._eager = EagerPlan(batch, block_table, kernel, strict)
            self._traced = {"handle": handle_of(self._eager)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copied or unpickled plan, and give it a handle of its own."""
        vars(self).update(state)
        if self._eager is not None:
            self._traced = {"handle": handle_of(self._eager)}

    def run(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: torch.Tensor | Sequence[float] | None = None,
        alibi_slopes: torch.Tensor | Sequence[float] | None = None,
        k_scale: torch.Tensor | float | None = None,
        v_scale: torch.Tensor | float | None = None,
    ) -> torch.Tensor:
        """One layer's attention. If `out` is given, the result is written there, and `out` is returned."""
        options = Options(scale, softcap, sinks, alibi_slopes, k_scale, v_scale)
        if torch.compiler.is_compiling() or self._eager is None:
            return traced_run(self._traced, query, key, value, out, options)
        return self._eager.run(query, key, value, out, options)
