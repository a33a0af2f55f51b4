"""`python -m tools.start_up_time` times the self-check on this machine's accelerator.

It needs only torch and the kernel's own package. The second round has nothing left to compile.
"""

import time
from functools import partial

import torch

from vllm_attn_plugin.checks.limits import Limits
from vllm_attn_plugin.checks.self_check import SelfCheck
from vllm_attn_plugin.cli.machine import chosen_device, device_name
from vllm_attn_plugin.kernels.route import default_kernel
from vllm_attn_plugin.models.spec import LayerSpec, MaskRule

LIMITS = Limits(sequences=256, rows=8192, keys=131_072, blocks=8000)
SIZES = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128, "value_size": 128, "block_size": 64}


def caches(device, blocks):
    return torch.zeros(blocks, 64, 8, 256, dtype=torch.bfloat16, device=device).split(128, -1)


if __name__ == "__main__":
    torch.set_num_threads(1)  # as in vLLM's workers
    device = chosen_device(None)
    kernel = default_kernel(device)
    for attempt in ("first", "second"):
        check, started = SelfCheck(), time.perf_counter()
        for window in (None, 4096):
            mask = MaskRule(window=window, spans=True, longest_span=256)
            spec = LayerSpec(mask=mask, dtype=torch.bfloat16, kv_dtype=torch.bfloat16, **SIZES)
            check.route(kernel, spec, device, True, partial(caches, device), LIMITS)
        seconds = time.perf_counter() - started
        print(
            f"{kernel.name} on {device_name(device)}, {attempt}: {len(check.passed)} cases, {seconds:.2f} s"
        )
