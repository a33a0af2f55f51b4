"""Compiles the `triton` kernel for Battlemage and Max, and prints what Intel's compiler made of it.

Usage: python -m tools.intel.compile TOOLCHAIN [PATTERN...]. It fails if a program misses its target.
"""

import sys
from fnmatch import fnmatch
from typing import NamedTuple

import torch

from tools.intel import front_end
from tools.intel.toolchain import Toolchain
from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, Inputs
from vllm_attn_plugin.checks.latent_shape import LatentShape
from vllm_attn_plugin.kernels.cache import CacheWrite
from vllm_attn_plugin.kernels.latent.kernels import latent_kernel
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.triton.cache_write import write_cache
from vllm_attn_plugin.visibility.batch import HostBatch

CPU = torch.device("cpu")
CARDS = {"Battlemage": "bmg", "Max": "pvc"}
LOCAL_BYTES = 128 * 1024


class Layer(NamedTuple):
    shape: dict
    most_spilled: int | None = None  # bytes for each thread
    dtype: torch.dtype = torch.bfloat16
    rule: Visibility = Visibility(9, 9)
    block_loads: bool = True
    latent: LatentShape | None = None


# Windows, spans and causal flags are arguments, so one program serves them all.
LAYERS = {
    "64": Layer({"head_size": 64}, 0),
    "128": Layer({"head_size": 128}, 0),
    "256, soft cap": Layer({"head_size": 256, "softcap": 50.0, "heads": 16}, 4095),
    "128, float16": Layer({"head_size": 128}, 0, torch.float16),
    "128, soft cap": Layer({"head_size": 128, "softcap": 50.0, "heads": 16}, 0),
    "64, ALiBi": Layer({"head_size": 64, "alibi": True, "heads": 8}, 0),
    "128, ALiBi": Layer({"head_size": 128, "alibi": True, "heads": 8}, 0),
    "128, prefix": Layer({"head_size": 128}, 0, rule=Visibility(9, 9, window=4, prefix=2)),
    "64, sinks": Layer({"head_size": 64, "sinks": True, "heads": 64}, 0),
    "64, packed": Layer({"head_size": 64, "layout": "packed", "heads": 8}, 0),
    "128, float32": Layer({"head_size": 128}, 0, torch.float32),
    "64, fp8": Layer({"head_size": 64, "fp8": torch.float8_e4m3fn}),
    "128, fp8": Layer({"head_size": 128, "fp8": torch.float8_e4m3fn}),
    "128, blocks of 16": Layer({"head_size": 128, "block_size": 16}, 0),
    "80": Layer({"head_size": 80}),
    "100": Layer({"head_size": 100}, block_loads=False),  # its rows are no multiple of 16 bytes
    "192, values of 128": Layer({"head_size": 192, "value_size": 128}),
    "256": Layer({"head_size": 256}, 4095),
    "512": Layer({"head_size": 512}),
    # Gathered vectors get no block loads.
    **{
        f"latent, {family}{', fp8' * packed}": Layer(
            {}, 2047, block_loads=False, latent=LatentShape(family, 1, 64, 16, packed=packed, context=256)
        )
        for family, packed in (
            ("mla", False),
            ("sparse", False),
            ("sparse", True),
            ("v4", False),
            ("v4", True),
        )
    },
}


def launch_all(layer):
    """A layer builds all of its programs as it first runs."""
    if layer.latent:
        latent_kernel("triton")(layer.latent.call(CPU))
        return
    case = Case(
        "",
        (layer.rule,),
        **{"layout": "interleaved", "block_size": 64, "heads": 32, "kv_heads": 8} | layer.shape,
    )
    inputs = Inputs.of(case, layer.dtype, CPU)
    lowering = get_kernel("triton").lower(
        HostBatch.of(case.batch), case.layer(layer.dtype, CPU), inputs.block_table
    )
    lowering.run(inputs.operands())
    if inputs.block_table is not None:
        rows = [each[:1].to(layer.dtype) for each in inputs.packed]
        slots = torch.zeros(1, dtype=torch.int64)
        write_cache(CacheWrite(*rows, inputs.key, inputs.value, slots, inputs.scoring))


def report(toolchain, name, source):
    """Prints one row, and returns whether the program is as good as it must be."""
    layer, program = LAYERS[name], toolchain.compile(source, "gpu")
    spills = [toolchain.spilled_bytes(program, card, source.large_registers) for card in CARDS.values()]
    dpas, block_loads = program.calls("matrix_mad"), program.calls("2d_block_read|2DBlockRead")
    tile = source.tile()
    needs_dpas = tile and layer.dtype != torch.float32
    missed = {
        "spills": layer.most_spilled is not None and max(spills) > layer.most_spilled,
        "no DPAS": needs_dpas and not dpas,
        "no block loads": needs_dpas and layer.block_loads and not block_loads,
        "too much local memory": program.local_bytes > LOCAL_BYTES,
    }
    misses = [miss for miss, is_missed in missed.items() if is_missed]
    print_row(
        name,
        tile or source.function.__name__[:19],
        *spills,
        dpas,
        block_loads,
        program.local_bytes // 1024,
        ", ".join(misses),
    )
    return not misses


def print_row(layer, program, *figures):
    print(f"{layer:20}{program:20}", *(f"{figure:>12}" for figure in figures), flush=True)


def main(folder, *patterns):
    toolchain, sources, good = Toolchain(folder), [], True
    names = [name for name in LAYERS if any(fnmatch(name, pattern) for pattern in patterns or "*")]
    if not names:
        sys.exit(f"No such layer. They are: {'; '.join(LAYERS)}")
    front_end.intercept(lambda source: sources.append(source) or (lambda grid, arguments: None))
    print(
        f"{toolchain.versions()}. No card ran these.\nEach card's column is spilled bytes for each thread.\n"
    )
    print_row("heads of", "rows x keys, warps", *CARDS, "DPAS", "block loads", "local KiB")
    for name in names:
        launch_all(LAYERS[name])
        while sources:
            good &= report(toolchain, name, sources.pop(0))
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
