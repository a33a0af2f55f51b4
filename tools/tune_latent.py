"""Times the latent kernel on Hopper under each of many tiles: python -m tools.tune_latent 'sparse-*'"""

import multiprocessing
import os
import sys
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from itertools import product

import torch
from triton.testing import do_bench

from vllm_attn_plugin.cli.bench.latent import SHAPES
from vllm_attn_plugin.kernels.latent import list_launch
from vllm_attn_plugin.kernels.latent.list_tiles import list_tiles

DEVICE = torch.device("cuda", 0)


def tiles_of(shape):
    """Hopper's tiles for this many heads or half as many, and each with one thing changed."""
    counts = (shape.heads, shape.heads // 2)
    usual = {tile for heads in counts for tile in list_tiles("hopper", heads, shape.dtype, shape.packed)}
    return usual | {
        tile._replace(**change)
        for tile in list_tiles("hopper", shape.heads, shape.dtype, shape.packed)
        for change in (
            {"steady": not tile.steady},
            {"fetches_first": not tile.fetches_first},
            {"stages": tile.stages + 1},
            {"part_width": tile.part_width * 2},
        )
    }


def compile_ahead(shape, tile):
    """Triton's cache on disk hands the program to the process that times it."""
    try:
        list_launch.attend(shape.call(DEVICE), tile).cpu()
    except Exception as error:
        return repr(error)[:80]
    return None


def microseconds(call, tile):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        list_launch.attend(call, tile)
    return 1000 * do_bench(graph.replay, warmup=1, rep=3, return_mode="median")


def main(*patterns):
    shapes = {name: shape for name, shape in SHAPES.items() if any(map(partial(fnmatch, name), patterns))}
    kinds = {
        name: replace(shape, rows=1, sequence_rows=1, keys=2048, filled=1) for name, shape in shapes.items()
    }
    wanted = list({(kinds[name], tile) for name, shape in shapes.items() for tile in tiles_of(shape)})
    # A process for each, since a program that faults takes its process's device with it.
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        errors = dict(zip(wanted, pool.starmap(compile_ahead, wanted, 1), strict=True))
    print(*(f"{kind} {tuple(tile)}: {error}" for (kind, tile), error in errors.items() if error), sep="\n")
    for name, shape in shapes.items():
        call, times = shape.call(DEVICE), {}
        expected = list_launch.attend(call)
        splitting = (
            [(1, 64)] if shape.rows > 256 else product((1, 2), (32, 64, 128) if shape.rows == 1 else (64,))
        )
        for tile, (programs, keys) in product(tiles_of(shape), splitting):
            if not errors[kinds[name], tile]:
                tile = tile._replace(programs_per_unit=programs, split_keys=keys)
                is_right = (list_launch.attend(call, tile) - expected).abs().max() < 0.03
                times[" ".join(str(int(each)) for each in tile[:-1]) + " WRONG" * (not is_right)] = (
                    microseconds(call, tile)
                )
        print(name, *(f"[{tile}] {times[tile]:.1f}" for tile in sorted(times, key=times.get)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
