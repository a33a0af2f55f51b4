"""A case as an engine holds it: lengths and flags in tensors, and a plan made from those."""

from dataclasses import replace

import torch

from tests.support.lowering import lowered, result_of
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.device_batch import DeviceBatch

CPU, HALF = torch.device("cpu"), torch.float16


def device_batch(rules, flags=None, device=CPU):
    """With `flags`, a dtype, only a tensor knows which sequences are causal."""
    batch = DeviceBatch.of(on_host := HostBatch.of(rules), device)
    if flags is None:
        return batch
    return replace(batch, causal=torch.tensor(on_host.causal).to(device, flags), bounds_are_exact=False)


def run_step(batch, inputs):
    return result_of(lowered(get_kernel("xpu"), batch, inputs), inputs)
