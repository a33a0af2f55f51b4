"""Runs conformance cases on the `triton` kernel, as Intel's back end compiles it, on Intel's CPU device.

Usage: python -m tools.intel.conformance TOOLCHAIN [PATTERN...], with the toolchain's libstdc++ preloaded.
The programs have Intel's tiles and register layouts. Software stands in for DPAS and for block loads.
"""

import sys
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache, partial

import torch

from tools.intel import front_end
from tools.intel.opencl import CpuDevice
from tools.intel.toolchain import Toolchain
from vllm_attn_plugin.checks.case import Case, Inputs, mismatch
from vllm_attn_plugin.checks.catalogue import CASES
from vllm_attn_plugin.checks.latent_cases import LATENT_CASES
from vllm_attn_plugin.kernels.cache import CacheWrite, quantise
from vllm_attn_plugin.kernels.latent.kernels import latent_kernel
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.triton.cache_write import write_cache
from vllm_attn_plugin.visibility.batch import HostBatch

CPU = torch.device("cpu")
# A program takes a minute to build, so the catalogue's batches run on a few layers.
LAYERS = {
    "bfloat16": (torch.bfloat16, {}),
    "float16, soft cap, sinks": (torch.float16, {"softcap": 2.0, "sinks": True}),
    "bfloat16, heads of 128, ALiBi, packed": (
        torch.bfloat16,
        {"head_size": 128, "alibi": True, "layout": "packed"},
    ),
    "bfloat16, heads of 256, soft cap": (torch.bfloat16, {"head_size": 256, "softcap": 2.0}),
    "float16, fp8": (torch.float16, {"fp8": torch.float8_e4m3fn}),
    "float32, blocks of 16": (torch.float32, {"block_size": 16}),
    "latent": (torch.bfloat16, {}),
}
LATENT = ("a range", "a list", "a packed list", "chosen groups", "packed groups")
MOST_WORK = 3e8  # multiply-adds in a case's dense scores


def cases_for(options):
    batches = {case.batch: case.topic for case in CASES if any(rule.query_len for rule in case.batch)}
    layer = {"layout": "interleaved", "block_size": 64} | options
    cases = [Case(topic, batch, **layer) for batch, topic in batches.items()]
    # A prefix has programs of its own, which one layer is enough to try.
    return [
        case
        for case in cases
        if case.size <= MOST_WORK and not (options and any(rule.prefix for rule in case.batch))
    ]


def wrong_attention(case, dtype):
    inputs = Inputs.of(case, dtype, CPU)
    lowering = get_kernel("triton").lower(
        HostBatch.of(case.batch), case.layer(dtype, CPU), inputs.block_table
    )
    lowering.run(operands := inputs.operands())
    return mismatch(operands.out, inputs.reference())


def wrong_latent(case, dtype):
    return case.fault(latent_kernel("triton"), dtype, CPU)


def wrong_write(case, dtype):
    inputs, slots = Inputs.of(case, dtype, CPU), torch.tensor([case.block_size + 6, -1, 3])
    rows = torch.randn(2, 3, case.kv_heads, case.head_size, generator=torch.Generator().manual_seed(0)).to(
        dtype
    )
    caches = torch.zeros(2, 2, *inputs.key.shape[1:], dtype=inputs.key.dtype)
    write_cache(CacheWrite(*rows, *caches, slots, inputs.scoring))
    expected = torch.zeros(caches.shape).flatten(1, 2)
    for target, written, scale in zip(
        expected, rows, (inputs.scoring.k_scale, inputs.scoring.v_scale), strict=True
    ):
        target[slots[::2]] = quantise(written[::2], caches.dtype, scale).float()
    return None if caches.float().flatten(1, 2).equal(expected) else "the cache differs"


def main(folder, *patterns):
    toolchain = Toolchain(folder)
    names = [name for name in LAYERS if any(fnmatch(name, pattern) for pattern in patterns or "*")]
    if not names:
        sys.exit(f"No such layer. They are: {'; '.join(LAYERS)}")
    device = CpuDevice(toolchain.folder / "opencl")

    def build(source):
        compiled = toolchain.compile(source, "cpu")
        kernel = cache(partial(device.load, compiled))
        return lambda grid, arguments: device.launch(kernel(), compiled, grid, arguments)

    front_end.intercept(build)
    print(f"{toolchain.versions()}. No card ran these.")
    failures = 0
    for name in names:
        dtype, options = LAYERS[name]
        cases = cases_for(options)
        checks = [(case, wrong_attention) for case in cases]
        checks += [(replace(cases[0], topic="cache write"), wrong_write)] * (cases[0].layout != "packed")
        if name == "latent":
            checks = [(case, wrong_latent) for case in LATENT_CASES if case.name in LATENT]
        faults = [f"{case}: {fault}" for case, check in checks if (fault := check(case, dtype))]
        print(f"{name}: {len(checks) - len(faults)} of {len(checks)} passed", *faults, sep="\n  ", flush=True)
        failures += len(faults)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
