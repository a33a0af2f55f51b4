"""The programs compile for real cards with the installed Triton, which needs no card to do so."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from vllm_attn_plugin import Visibility
from vllm_attn_plugin.checks.case import Case, Inputs
from vllm_attn_plugin.checks.latent_shape import LatentShape
from vllm_attn_plugin.kernels.route import get_kernel
from vllm_attn_plugin.kernels.triton import tuning
from vllm_attn_plugin.visibility.batch import HostBatch

EVERY_OPTION = {"softcap": 5.0, "sinks": True, "alibi": True, "fp8": torch.float8_e5m2, "block_size": 48}
# The target, the family of its tiles, the layer, and the card's shared memory in KiB.
CARDS = [
    (("cuda", 90, 32), "hopper", {"head_size": 128}, 227),
    (("cuda", 80, 32), "unmeasured", {"head_size": 512}, 64),
    (("hip", "gfx942", 64), "unmeasured", {"head_size": 80, **EVERY_OPTION}, 64),
]


def pretend_card(target, family):
    """Returns two lists, which gain each loaded program's shared memory, and each launch's grid."""
    import triton
    from triton.backends.compiler import GPUTarget

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target),
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    triton.knobs.runtime.jit_post_compile_hook = lambda **event: None  # as vLLM's monitor does
    tuning.card_of = lambda device: tuning.Card(family, 100)
    tuning.tiles_for.cache_clear()
    sizes = []
    launched = []
    triton.compiler.CompiledKernel.__getitem__ = lambda program, grid: (
        sizes.append(program.metadata.shared) or (lambda *arguments: launched.append(grid))
    )
    return sizes, launched


def shared_memory_of_programs(target, family, options):
    sizes, launched = pretend_card(target, family)
    case, cpu = Case("", (Visibility(9, 9, window=4, prefix=2),), **options), torch.device("cpu")
    inputs = Inputs.of(case, torch.bfloat16, cpu)
    lowering = get_kernel("triton").lower(
        HostBatch.of(case.batch), case.layer(torch.bfloat16, cpu), inputs.block_table
    )
    lowering.run(inputs.operands())
    # Intel's launcher would submit an empty grid, so compiling must not depend on one.
    assert [min(grid) for grid in launched] == [1]
    return sizes


def test_programs_compile_and_fit_in_shared_memory(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as compiler:
        for *card, kibibytes in CARDS:
            assert 0 < max(compiler.submit(shared_memory_of_programs, *card).result()) <= 1024 * kibibytes


def latent_programs(shape):
    """The most shared memory of any, and the programs that later steps of other sizes compiled."""
    import triton

    sizes, _ = pretend_card(("cuda", 90, 32), "hopper")
    triton.compiler.CompiledKernel.run = lambda *arguments: None
    triton.compiler.CompiledKernel.launch_metadata = lambda *arguments: None
    from vllm_attn_plugin.kernels.latent.list_launch import attend

    attend(shape.call(cpu := torch.device("cpu")))
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **event: compiled.append(event["repr"])
    for rows, keys in ((1, 2048), (3, 64), (16, 192), (33, 1024), (300, 64)):
        attend(replace(shape, rows=rows, keys=keys, sequence_rows=rows).call(cpu))
    return max(sizes), compiled


@pytest.mark.parametrize(
    "shape",
    [
        LatentShape("mla", 1, 64, heads=128),
        LatentShape("sparse", 1, 64, heads=32, context=2048),
        LatentShape("v4", 1, 64, heads=64, context=8192, packed=True),
    ],
    ids=lambda shape: shape.family,
)
def test_the_first_latent_step_compiles_all_that_later_ones_need(shape, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as compiler:
        shared_memory, compiled = compiler.submit(latent_programs, shape).result()
    assert 0 < shared_memory <= 1024 * 227
    assert compiled == []
