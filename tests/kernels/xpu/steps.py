"""A case as an engine holds it: lengths and flags in tensors, and a plan made from those."""

from dataclasses import replace

import torch

from vllm_attn_plugin.kernels.layer import Layer
from vllm_attn_plugin.kernels.plan import Plan
from vllm_attn_plugin.kernels.selection import get_kernel
from vllm_attn_plugin.visibility.batch import Batch, Live

CPU, HALF = torch.device("cpu"), torch.float16


def live_batch(rules, flags=None, device=CPU):
    """With `flags`, a dtype, only a tensor knows which sequences are causal."""
    batch = Batch.of(rules)
    starts, key_lens = (
        torch.tensor(a, dtype=torch.int32).to(device) for a in (batch.query_starts, batch.key_lens)
    )
    if flags is None:
        return replace(batch, live=Live(starts, key_lens))
    live = Live(starts, key_lens, torch.tensor(batch.causal).to(device, flags), host_key_lens_exact=False)
    return replace(batch, causal=batch.causal | True, live=live)


def run_step(batch, inputs):
    """Plan and run, strictly, as a layer's `forward` does."""
    layer = Layer.of(inputs.query, inputs.key, inputs.scoring)
    out = torch.full_like(inputs.query, torch.nan)
    plan = Plan(batch, layer, inputs.block_table, get_kernel("xpu"), strict=True)
    plan.run(inputs.query, inputs.key, inputs.value, out, inputs.scoring)
    return out
